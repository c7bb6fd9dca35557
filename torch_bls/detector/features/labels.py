"""Which labels may be read, and how they are split for training."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from ...data import fields
from ...data.split import stratified_split
from ...ops.inputs import as_index

_VALIDATION_SHARE = 0.2
_MIN_TRAIN, _MIN_HELD_OUT = 8, 2  # of each class


def known_labels(data: Data) -> Tensor:
    """``y``, with -1 at test nodes and at nodes that the masks leave out.

    This is the only place where the detector reads ``y``.
    """
    if "y" not in data:
        return torch.full((data.num_nodes,), -1)
    hidden = _mask(data, "test_mask")
    if "train_mask" in data:
        hidden |= ~(_mask(data, "train_mask") | _mask(data, "val_mask"))
    y = fields.labels(data).masked_fill(hidden, -1).clamp(min=-1)
    if (y > 1).any():
        raise ValueError(
            f"'y' holds the label {int(y.max())}. Labels are 0 for benign, 1 for "
            "fraud and negative for unknown."
        )
    return y


def unlabelled(data: Data) -> Tensor:
    """The nodes that could be alerts."""
    return (known_labels(data) < 0) & ~_mask(data, "background_mask")


def node_time(data: Data) -> Tensor | None:
    # PyG's ``time`` may belong to the edges.
    of_nodes = "time" in data and len(fields.field(data, "time")) == data.num_nodes
    key = "time" if of_nodes and "node_time" not in data else "node_time"
    return fields.times(data, key, data.num_nodes).double() if key in data else None


def training_split(data: Data, y: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The training and validation masks, given the known labels."""
    fields.field(data, "y")
    if "val_mask" not in data:
        val = hold_out(y, node_time(data), _VALIDATION_SHARE, seed)
    else:
        val = _mask(data, "val_mask") & (y >= 0)
        if (val & _mask(data, "train_mask")).any():
            raise ValueError("'train_mask' and 'val_mask' share some nodes")
    train = (y >= 0) & ~val
    _check_classes(y[train], _MIN_TRAIN, "training nodes")
    _check_classes(y[val], _MIN_HELD_OUT, "validation nodes")
    return train, val


def hold_out(y: Tensor, time: Tensor | None, share: float, seed: int) -> Tensor:
    """A share of the labelled nodes: the latest, or else a stratified sample."""
    _check_classes(y, _MIN_TRAIN + _MIN_HELD_OUT, "labelled nodes")
    if time is None:
        return stratified_split(y, 1 - share, 0, seed)[2]
    times = time[y >= 0].sort().values
    cut = times[round((1 - share) * len(times)) - 1]
    # Equal times stay together, on whichever side leaves both some nodes.
    late = (y >= 0) & (time > cut if cut < times[-1] else time >= cut)
    if cut == times[0] == times[-1]:
        raise ValueError("The labelled nodes have too few different times to split by")
    _check_classes(y[late], _MIN_HELD_OUT, "latest labelled nodes, which are held out,")
    return late


def _mask(data: Data, key: str) -> Tensor:
    nodes = fields.field(data, key) if key in data else torch.zeros(0, dtype=torch.long)
    return index_to_mask(as_index(key, nodes, data.num_nodes), data.num_nodes)


def _check_classes(y: Tensor, least: int, nodes: str) -> None:
    frauds, benign = int((y == 1).sum()), int((y == 0).sum())
    if min(frauds, benign) < least:
        raise ValueError(
            f"The {nodes} include {frauds} frauds and {benign} benign nodes, but at "
            f"least {least} of each are needed"
        )
