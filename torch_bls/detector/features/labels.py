"""Which labels may be read, and how they are split for training."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from ...data import fields
from ...ops.inputs import as_index
from ..hashing import mix

MASKS = "train_mask", "val_mask", "test_mask", "background_mask"
_VALIDATION_SHARE = 0.2
_MIN_TRAIN, _MIN_HELD_OUT = 8, 2  # of each class


class TooFewLabels(ValueError):
    """The labels allow no split into parts that each have both classes."""


def known_labels(data: Data) -> Tensor:
    """``y``, with -1 at test nodes and at nodes that the masks leave out.

    This is the only place where the detector reads ``y``.
    """
    if "y" not in data:
        return torch.full((data.num_nodes,), -1)
    y = fields.labels(data).masked_fill(_hidden(data), -1).clamp(min=-1)
    if (y > 1).any():
        raise ValueError(
            f"'y' holds the label {int(y.max())}. Labels are 0 for benign, 1 for "
            "fraud and negative for unknown."
        )
    return y


def unlabelled(data: Data) -> Tensor:
    """The nodes that could be alerts."""
    return (known_labels(data) < 0) & ~node_mask(data, "background_mask")


def usable_labels(data: Data, presume_benign: bool) -> Tensor:
    """The known labels. Where only frauds are known, the rest stand in as benign."""
    y = known_labels(data)
    return y.masked_fill(unlabelled(data) & ~_hidden(data), 0) if presume_benign else y


def node_key(data: Data) -> Tensor:
    """What identifies each node wherever it stands: ``key``, or else its index."""
    size = data.num_nodes
    return (
        fields.field(data, "key", size).long() if "key" in data else torch.arange(size)
    )


def node_time(data: Data) -> Tensor | None:
    # PyG's ``time`` may belong to the edges.
    of_nodes = "time" in data and len(fields.field(data, "time")) == data.num_nodes
    key = "time" if of_nodes and "node_time" not in data else "node_time"
    return fields.times(data, key, data.num_nodes).double() if key in data else None


def node_group(data: Data) -> Tensor:
    """The key, but shared by the rows of a table that are copies of each other."""
    return data.group if "schema" in data and "group" in data else node_key(data)


def required_time(data: Data) -> Tensor:
    if (time := node_time(data)) is None:
        raise ValueError("The detector was fitted with times, so it needs 'node_time'")
    return time


def matured(time: Tensor, delay: float) -> Tensor:
    """The nodes whose labels have arrived by the time of the latest node."""
    return time + delay < time.max()


def training_labels(data: Data, delay: float) -> tuple[Tensor, bool]:
    """The labels to learn from, and whether unlabelled nodes stand in as benign."""
    y, time = known_labels(data), node_time(data)
    is_old = (
        torch.ones(len(y), dtype=torch.bool) if time is None else matured(time, delay)
    )
    presumes_benign = bool((y[is_old] == 1).any() and not (y[is_old] == 0).any())
    return usable_labels(data, presumes_benign).where(is_old, -1), presumes_benign


def training_split(data: Data, y: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The training and validation masks, given the labels to learn from."""
    fields.field(data, "y")
    if "val_mask" not in data:
        val = hold_out(data, y, _VALIDATION_SHARE, seed)
    else:
        val = node_mask(data, "val_mask") & (y >= 0)
        if (val & node_mask(data, "train_mask")).any():
            raise ValueError("'train_mask' and 'val_mask' share some nodes")
    train = (y >= 0) & ~val
    _check_classes(data, y[train], _MIN_TRAIN, "training nodes")
    _check_classes(data, y[val], _MIN_HELD_OUT, "validation nodes")
    return train, val


def hold_out(data: Data, y: Tensor, share: float, seed: int) -> Tensor:
    """A share of each class: the latest, or drawn by key. Copies stay together."""
    _check_classes(data, y, _MIN_TRAIN + _MIN_HELD_OUT, "labelled nodes")
    if (time := node_time(data)) is None:
        group = node_group(data)
        order = torch.from_numpy(mix(group.numpy(), seed)).argsort(stable=True)
        classes = [order[y[order] == label] for label in (0, 1)]
        drawn = torch.cat([nodes[: round(share * len(nodes))] for nodes in classes])
        return (y >= 0) & torch.isin(group, group[drawn])
    # The latest labels may hold hardly a fraud. Then the part begins earlier.
    start = min(
        latest_start(time[y >= 0], share),
        *(latest_start(time[y == label], share / 2, _MIN_HELD_OUT) for label in (0, 1)),
    )
    if start == time[y >= 0].min():
        raise TooFewLabels(
            "The labelled nodes have too few different times to split by"
        )
    return (y >= 0) & (time >= start)


def latest_start(times: Tensor, share: float, least: int = 1) -> float:
    """The time at which the latest share begins. Equal times stay together."""
    times = times.sort().values
    start = times[-max(round(share * len(times)), least)]
    later = times[times > times[0]]
    return float(later[0] if start == times[0] and len(later) else start)


def node_mask(data: Data, key: str) -> Tensor:
    nodes = fields.field(data, key) if key in data else torch.zeros(0, dtype=torch.long)
    return index_to_mask(as_index(key, nodes, data.num_nodes), data.num_nodes)


def _hidden(data: Data) -> Tensor:
    hidden = node_mask(data, "test_mask")
    if "train_mask" in data:
        hidden |= ~(node_mask(data, "train_mask") | node_mask(data, "val_mask"))
    return hidden


def _check_classes(data: Data, y: Tensor, least: int, nodes: str) -> None:
    frauds, benign = int((y == 1).sum()), int((y == 0).sum())
    if min(frauds, benign) < least:
        young = ". Labels that are younger than the label delay do not count."
        raise TooFewLabels(
            f"The {nodes} include {frauds} frauds and {benign} benign nodes, but at "
            f"least {least} of each are needed{young * (node_time(data) is not None)}"
        )
