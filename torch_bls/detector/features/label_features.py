"""Other nodes' labels as a node's input, with no path for its own.

Nodes fall into folds, and hear only labels from other folds, over however many
hops. Leaving out just the node itself would not do: within a clique, the others'
rate gives its label away. Given times, the folds are periods, and a node hears
only earlier ones.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops.aggregate import spread
from ...ops.graph import Neighbors
from .relations import neighbor_mean

_FOLDS = 16
_MIN_VALUES = 20  # With fewer, the models learn the rate of each value themselves.
_VALUE_PRIOR = 5  # labels that a value needs to count half


class Evidence:
    """How far the labels that a node hears exceed the fraud rate; 0 if it hears none.

    Args:
        y: The labels that may be heard.
        rate: The share of frauds in training.
        key: An integer for each node, which fixes its fold.
        time: The time of each node, if known.
    """

    def __init__(
        self, y: Tensor, rate: float, key: Tensor, time: Tensor | None
    ) -> None:
        known, folds = y >= 0, torch.arange(_FOLDS + 1)
        self.rate, self.votes = rate, torch.stack([y == 1, known], dim=1).float()
        if time is None or not known.any():
            self.fold, self.hears = _scramble(key) % _FOLDS, folds[:, None] != folds
        else:
            times = time[known].sort().values
            ends = times[(folds[1:] * len(times) - 1) // _FOLDS]
            self.fold = torch.searchsorted(ends, time.contiguous())
            self.hears = folds[:, None] > folds

    def of_neighbors(self, channel: Neighbors) -> Iterator[Tensor]:
        """Three columns: the rate at one hop, its significance, the rate at two."""
        nodes = torch.arange(len(self.fold))
        audible = self.hears.t()[self.fold, :, None] * self.votes[:, None]
        near = spread(channel, audible.flatten(1))
        # A hub's many labels count as one.
        far = spread(channel, neighbor_mean(channel, audible.flatten(1)))
        near, far = (s.view_as(audible)[nodes, self.fold] for s in (near, far))
        yield self._excess(near) / (near[:, 1] + 1)
        yield self._excess(near) / (near[:, 1] + 1).sqrt()
        yield self._excess(far) / (far[:, 1] + 1)

    def of_equals(self, column: Tensor) -> Tensor:
        """The rate among the nodes that have the same value in a column."""
        values, value = column.nan_to_num(torch.inf).unique(return_inverse=True)
        slot = value * len(self.hears) + self.fold
        counts = self.votes.new_zeros(len(values) * len(self.hears), 2)
        counts = counts.index_add_(0, slot, self.votes).view(len(values), -1, 2)
        heard = torch.einsum("ij,vjc->vic", self.hears.float(), counts)[
            value, self.fold
        ]
        return self._excess(heard) / (heard[:, 1] + _VALUE_PRIOR)

    def _excess(self, counts: Tensor) -> Tensor:
        return counts[:, 0] - self.rate * counts[:, 1]


def repeating_columns(x: Tensor) -> list[int]:
    """The columns with many values, of which enough recur to have a fraud rate."""
    distinct = [len(column[~column.isnan()].unique()) for column in x.t()]
    return [i for i, n in enumerate(distinct) if _MIN_VALUES <= n <= 0.9 * len(x)]


def _scramble(key: Tensor) -> Tensor:
    """A hash, so that no pattern in the numbering puts neighbours in one fold."""
    for _ in range(2):
        key = (key ^ (key >> 16)) % 2**31 * 0x45D9F3B
    return key >> 24
