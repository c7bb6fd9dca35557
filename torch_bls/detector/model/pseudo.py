"""Pseudo labels of timed rows (Eq. 4), from the features that read no label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .trees import QUICK, Trees, boost

_TREES, _PERIODS = 60, 3


class PseudoClassifiers(NamedTuple):
    """One for each period of the training rows, and one for all later rows.

    Each is trained without its own period, so a training row's pseudo label is as
    uncertain as a new row's.
    """

    ends: list[float]  # the last time of each period
    trees: list[Trees]

    @classmethod
    def fit(
        cls, x: Tensor, y: Tensor, time: np.ndarray, train: np.ndarray, seed: int
    ) -> "PseudoClassifiers | None":
        """The ``train`` times make three periods, and any later rows a fourth."""
        shares = np.arange(1, _PERIODS + 1) / _PERIODS
        ends = sorted(
            {*np.quantile(train, shares, method="lower").tolist(), float(time.max())}
        )
        if len(np.unique(np.searchsorted(ends, time))) < 2:
            return None
        period, trees = torch.from_numpy(np.searchsorted(ends, time)), []
        for number in range(len(ends) + 1):
            others = period != number
            trees.append(Trees.of(boost((x[others], y[others]), _TREES, seed, **QUICK)))
        return cls(ends, trees)

    def __call__(self, x: Tensor, time: np.ndarray) -> Tensor:
        period, prob = (
            torch.from_numpy(np.searchsorted(self.ends, time)),
            torch.empty(len(x)),
        )
        for number in period.unique().tolist():
            prob[period == number] = self.trees[number].logits(x[period == number])
        return prob.double().sigmoid()
