"""Node sets, given as masks or indices, with their labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.cache import derive
from ..ops.checks import check_index_type, check_range
from ..ops.graph import MAX_SIZE


class Nodes(NamedTuple):
    """The labelled nodes of a set."""

    ids: Tensor
    y: Tensor
    position: Tensor  # of each in the set as it was given
    size: int  # of that set
    num_rows: int  # that a per-node tensor needs to cover them
    num_classes: int
    has_benign: bool
    num_nodes: int  # that `y` covered


def as_index(name: str, nodes: Tensor, num_nodes: int) -> Tensor:
    if isinstance(nodes, Tensor) and nodes.dtype == torch.bool:
        if nodes.shape != (num_nodes,):
            raise ValueError(
                f"As a mask, '{name}' must have the shape [{num_nodes}] "
                f"(got {list(nodes.shape)})"
            )
        return nodes.nonzero().squeeze(1)
    check_index_type(name, nodes)
    if nodes.dim() != 1:
        raise ValueError(f"'{name}' must have one dimension (got {nodes.dim()})")
    check_range(name, nodes, num_nodes)
    return nodes.long()


def as_global_ids(name: str, nodes: Tensor) -> Tensor:
    """As :func:`as_index`, where the number of nodes is unknown."""
    is_mask = isinstance(nodes, Tensor) and nodes.dtype == torch.bool
    return as_index(name, nodes, len(nodes) if is_mask else MAX_SIZE)


def as_labels(y: Tensor) -> Tensor:
    """``[N]`` int64 labels from any dtype; NaN is unknown."""
    if y.dim() == 2 and y.size(1) == 1:
        y = y.squeeze(1)
    if y.dim() != 1:
        raise ValueError(f"'y' must hold one label for each node (got {list(y.shape)})")
    if y.is_floating_point():
        y = y.nan_to_num(-1)
        if (y != y.round()).any():
            raise ValueError(
                "'y' must hold whole numbers: 0 benign, 1 fraud, -1 unknown"
            )
    return y.long()


def labelled(name: str, nodes: Tensor, y: Tensor, limit: int | None = None) -> Nodes:
    """The nodes of a set, below ``limit``, that have a label. Cached."""
    if not isinstance(nodes, Tensor):
        raise TypeError(f"'{name}' must be a tensor (got {type(nodes).__name__})")

    def compute() -> Nodes:
        index = as_index(name, nodes.to(y.device), len(y))
        if limit is not None:
            index = index[index < limit]
        labels = as_labels(y[index])
        position = (labels >= 0).nonzero().squeeze(1)
        ids, labels = index[position], labels[position]
        last, low, high = -1, -1, -1
        if len(ids):
            last, low, high = torch.stack([ids.max(), *labels.aminmax()]).tolist()
        return Nodes(
            ids, labels, position, len(index), last + 1, high + 1, low == 0, len(y)
        )

    return derive(("labelled", limit), (nodes, y), compute)


def locate(meta: Tensor, n_id: Tensor) -> Tensor:
    """Where in a mini-batch each meta node first appears."""
    meta = as_global_ids("meta", meta).to(n_id.device, n_id.dtype)
    meta, inverse = meta.unique(return_inverse=True)
    if len(meta) == 0:
        return inverse
    # A search in the small meta set avoids sorting the batch.
    slot = torch.searchsorted(meta, n_id).clamp_(max=len(meta) - 1)
    found = (meta[slot] == n_id).nonzero().squeeze(1)
    first = torch.full_like(meta, len(n_id), dtype=torch.long)
    first.scatter_reduce_(0, slot[found], found, "amin")
    if missing := int((first == len(n_id)).sum()):
        raise ValueError(
            f"{missing} of the {len(meta)} meta nodes are not in this batch. "
            "Pass the loader and the meta set to torch_bls.data.add_meta_seeds."
        )
    return first[inverse]
