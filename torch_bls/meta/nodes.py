"""Sets of rows, given as masks or indices, with their labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.inputs import as_global_ids, as_index, as_labels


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


def labelled(name: str, nodes: Tensor, y: Tensor, limit: int | None = None) -> Nodes:
    """The rows of a set, below ``limit``, that have a label."""
    if not isinstance(nodes, Tensor):
        raise TypeError(f"'{name}' must be a tensor (got {type(nodes).__name__})")
    index = as_index(name, nodes.to(y.device), len(y), limit)
    labels = as_labels(y.index_select(0, index))
    position = (labels >= 0).nonzero().squeeze(1)
    ids, labels = index.index_select(0, position), labels.index_select(0, position)
    last, low, high = -1, -1, -1
    if len(ids):
        last, low, high = torch.stack([ids.max(), *labels.aminmax()]).tolist()
    return Nodes(
        ids, labels, position, len(index), last + 1, high + 1, low == 0, len(y)
    )


def check_weights(name: str, weight: Tensor) -> Tensor:
    if not ((weight >= 0) & weight.isfinite()).all():
        raise ValueError(f"{name} must be finite and not negative at the training rows")
    return weight


def locate(meta: Tensor, n_id: Tensor, batch_size: int | None) -> Tensor:
    """Where in a mini-batch each meta node first appears."""
    meta = as_global_ids("meta", meta).to(n_id.device, n_id.dtype)
    meta, inverse = meta.unique(return_inverse=True)
    if len(meta) == 0:
        return inverse
    # They usually follow the seeds. A search in the meta set avoids sorting the batch.
    for ids in (n_id[: (batch_size or 0) + len(meta)], n_id):
        slot = torch.searchsorted(meta, ids).clamp_(max=len(meta) - 1)
        found = (meta.index_select(0, slot) == ids).nonzero().squeeze(1)
        first = torch.full_like(meta, len(n_id), dtype=torch.long)
        first.scatter_reduce_(0, slot.index_select(0, found), found, "amin")
        if int(first.max()) < len(n_id):
            return first.index_select(0, inverse)
    raise ValueError(
        f"{int((first == len(n_id)).sum())} of the {len(meta)} meta nodes are not in "
        "this batch. Pass the loader and the meta set to torch_bls.data.add_meta_seeds."
    )
