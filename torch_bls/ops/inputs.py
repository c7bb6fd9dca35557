"""Node sets and labels, from the forms in which users give them."""

import torch
from torch import Tensor

from .checks import check_index_type, check_range
from .graph import MAX_SIZE


def check_set(name: str, nodes: Tensor, num_nodes: int) -> None:
    """Checks the type and the shape of a mask or of indices."""
    if isinstance(nodes, Tensor) and nodes.dtype == torch.bool:
        if nodes.shape != (num_nodes,):
            raise ValueError(
                f"As a mask, '{name}' must have the shape [{num_nodes}] "
                f"(got {list(nodes.shape)})"
            )
        return
    check_index_type(name, nodes)
    if nodes.dim() != 1:
        raise ValueError(f"'{name}' must have one dimension (got {nodes.dim()})")


def as_index(
    name: str, nodes: Tensor, num_nodes: int, limit: int | None = None
) -> Tensor:
    """The nodes of a mask or of indices; given a ``limit``, only those below it."""
    check_set(name, nodes, num_nodes)
    if nodes.dtype == torch.bool:
        return nodes[:limit].nonzero().squeeze(1)
    check_range(name, nodes, num_nodes)
    return (nodes if limit is None else nodes[nodes < limit]).long()


def as_global_ids(name: str, nodes: Tensor) -> Tensor:
    """As :func:`as_index`, where the number of nodes is unknown."""
    is_mask = isinstance(nodes, Tensor) and nodes.dtype == torch.bool
    return as_index(name, nodes, len(nodes) if is_mask else MAX_SIZE)


def as_labels(y: Tensor, check_values: bool = True) -> Tensor:
    """``[N]`` int64 labels from any dtype; NaN is unknown."""
    if y.dim() == 2 and y.size(1) == 1:
        y = y.squeeze(1)
    if y.dim() != 1:
        raise ValueError(f"'y' must hold one label for each node (got {list(y.shape)})")
    if y.is_floating_point():
        y = y.nan_to_num(-1)
        if check_values and (y != y.round()).any():
            raise ValueError(
                "'y' must hold whole numbers: 0 benign, 1 fraud, -1 unknown"
            )
    return y.long()
