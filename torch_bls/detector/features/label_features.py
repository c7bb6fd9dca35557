"""Other nodes' labels as a node's features, with no path for its own.

Nodes fall into folds, and read only the labels of other folds, over however many
hops. Leaving out just the node itself would not do: within a clique, the others'
rate gives its label away.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from .relations import neighbor_mean, neighbor_sum

PER_RELATION = 3
_FOLDS = 16
_MIN_VALUES = 20  # With fewer, the models learn the rate of each value themselves.
_VALUE_PRIOR = 5  # labels that a value needs to count half
_MAX_COUNTS = 2**25  # that are aggregated at a time


class Rates:
    """How far the labels that a node reads exceed the fraud rate; 0 without any.

    Args:
        y: The labels that may be read.
        rate: The share of frauds in training.
    """

    def __init__(self, y: Tensor, rate: float) -> None:
        self.rate, self.votes = rate, torch.stack([y == 1, y >= 0], dim=1).float()

    def columns(self, near: Tensor, far: Tensor) -> Tensor:
        """The rate at one hop, its significance, and the rate at two hops."""
        columns = [
            self._excess(near) / (near[:, 1] + 1),
            self._excess(near) / (near[:, 1] + 1).sqrt(),
            self._excess(far) / (far[:, 1] + 1),
        ]
        return torch.stack(columns, dim=1)

    def of_value(self, counts: Tensor) -> Tensor:
        return self._excess(counts) / (counts[:, 1] + _VALUE_PRIOR)

    def _excess(self, counts: Tensor) -> Tensor:
        return counts[:, 0] - self.rate * counts[:, 1]


class LabelFeatures(Rates):
    """``group`` is an integer for each node, which fixes its fold."""

    def __init__(self, y: Tensor, rate: float, group: Tensor) -> None:
        super().__init__(y, rate)
        self.fold, self.reads = _scramble(group) % _FOLDS, 1 - torch.eye(_FOLDS)

    def of_neighbors(self, relations: list[csr_array], out: Tensor) -> None:
        """Fills the :meth:`columns` of each relation."""
        step = max(_MAX_COUNTS // (2 * len(self.fold)), 1)
        for first in range(0, len(self.reads) if relations else 0, step):
            reads = self.reads[first : first + step]
            visible = (reads.t()[self.fold, :, None] * self.votes[:, None]).flatten(1)
            place = self.fold - first
            nodes = ((place >= 0) & (place < step)).nonzero().squeeze(1)
            own_fold = torch.arange(len(nodes)), place[nodes]
            for number, relation in enumerate(relations):
                rows = relation[nodes.numpy()]
                # At two hops, a hub's many labels count as one.
                near, far = (
                    neighbor_sum(rows, votes).unflatten(1, (-1, 2))[own_fold]
                    for votes in (visible, neighbor_mean(relation, visible))
                )
                start = PER_RELATION * number
                out[nodes, start : start + PER_RELATION] = self.columns(near, far)

    def of_equals(self, column: Tensor) -> Tensor:
        """The rate among the nodes that have the same value in a column."""
        values, value = column.nan_to_num(torch.inf).unique(return_inverse=True)
        slot = value * _FOLDS + self.fold
        counts = self.votes.new_zeros(len(values) * _FOLDS, 2)
        counts = counts.index_add_(0, slot, self.votes).view(len(values), -1, 2)
        return self.of_value(counts.sum(1)[value] - counts[value, self.fold])


def repeating_columns(x: Tensor) -> list[int]:
    """The columns with many values, of which enough recur to have a fraud rate."""

    def repeats(column: np.ndarray) -> bool:
        counts = np.unique(column[~np.isnan(column)], return_counts=True)[1]
        # The commonest value is often a marker for "missing", which proves nothing.
        others = counts.sum() - counts.max(initial=0)
        return bool(_MIN_VALUES <= len(counts) <= 0.9 * others)

    return [i for i, column in enumerate(x.t()) if repeats(column.double().numpy())]


def _scramble(key: Tensor) -> Tensor:
    """A hash, so that no pattern in the numbering puts neighbours in one fold."""
    for _ in range(2):
        key = (key ^ (key >> 16)) % 2**31 * 0x45D9F3B
    return key >> 24
