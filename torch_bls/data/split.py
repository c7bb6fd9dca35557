"""The evaluation protocol: stratified splits, and frauds labelled benign."""

import torch
from torch import Tensor

from ..ops.inputs import as_index, as_labels


def stratified_split(
    y: Tensor, train: float = 0.4, val: float = 0.2, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the labelled nodes so that each part has the same share of frauds.

    Args:
        y: ``[N]`` labels. A node with a negative label is in no part.
        train: The share of training nodes.
        val: The share of validation nodes. The rest are test nodes.
        seed: The random seed. It gives the same split on every device.

    Returns:
        The training, validation and test masks, each an ``[N]`` bool tensor.

    Example:
        >>> import torch
        >>> from torch_bls.data import stratified_split
        >>> y = torch.tensor([0] * 90 + [1] * 10)
        >>> [y[mask].bincount().tolist() for mask in stratified_split(y)]
        [[36, 4], [18, 2], [36, 4]]
    """
    if not (train > 0 and val >= 0 and train + val <= 1):
        raise ValueError(
            f"'train' and 'val' must be shares of 1 (got {train} and {val})"
        )
    labels = as_labels(y).cpu()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    part = torch.full_like(labels, -1)
    for label in labels[labels >= 0].unique():
        nodes = order[labels[order] == label]
        cuts = [round(train * len(nodes)), round((train + val) * len(nodes))]
        for number, members in enumerate(nodes.tensor_split(cuts)):
            part[members] = number
    part = part.to(y.device)
    return part == 0, part == 1, part == 2


def hide_frauds(y: Tensor, index: Tensor, share: float, seed: int = 0) -> Tensor:
    """Relabels some frauds as benign, to simulate the frauds that a team has missed.

    Args:
        y: ``[N]`` labels.
        index: The nodes whose labels may change, as a mask or indices. Pass the
            training and validation nodes, and never the test nodes.
        share: The share of those nodes' frauds to relabel.
        seed: The random seed that decides which ones.

    Returns:
        A changed copy of ``y``.

    Example:
        >>> import torch
        >>> from torch_bls.data import hide_frauds
        >>> y = torch.tensor([0] * 90 + [1] * 10)
        >>> hide_frauds(y, torch.arange(100), share=0.4).bincount()
        tensor([94,  6])
    """
    if not 0 <= share <= 1:
        raise ValueError(f"'share' must lie in [0, 1] (got {share})")
    nodes = as_index("index", index, len(y)).unique().to(y.device)
    frauds = nodes[as_labels(y)[nodes] > 0]
    order = torch.randperm(len(frauds), generator=torch.Generator().manual_seed(seed))
    return y.index_fill(0, frauds[order[: round(share * len(frauds))]], 0)
