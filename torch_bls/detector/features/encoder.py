"""Raw feature columns as numbers between 0 and 1, whatever their scale."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_KNOTS = 1024  # a power of two
_MAX_LEVELS = 12  # of a category that get a column of their own
_MIN_LEVEL_SHARE = 0.01


class Encoder(NamedTuple):
    """Gives a number its quantile, and a category its frequency.

    Further columns flag missing values and the most common levels of a category.
    """

    knots: Tensor  # [F, _KNOTS]: the quantiles of each column
    categorical: Tensor  # [F], bool
    flagged: Tensor  # the columns that had missing values
    level_column: Tensor
    level_value: Tensor

    @classmethod
    def fit(cls, x: Tensor, categorical: Tensor) -> "Encoder":
        knots = torch.zeros(x.size(1), _KNOTS, dtype=torch.float64)
        levels: list[tuple[int, float]] = []
        for number, column in enumerate(x.t()):
            values = torch.from_numpy(np.sort(column[~column.isnan()].double().numpy()))
            if len(values):
                middles = (2 * torch.arange(_KNOTS) + 1) * len(values) // (2 * _KNOTS)
                knots[number] = values[middles]
            if categorical[number]:
                levels += [(number, value) for value in _common(values, len(x))]
        columns, common = torch.tensor(levels, dtype=torch.float64).view(-1, 2).t()
        flagged = x.isnan().any(dim=0).nonzero().squeeze(1)
        return cls(knots, categorical, flagged, columns.long(), common)

    def check(self) -> None:
        """Raises unless the tensors are such as :meth:`fit` makes."""
        size, levels = len(self.knots), len(self.level_column)
        shapes = (size, _KNOTS), (size,), (len(self.flagged),), (levels,), (levels,)
        dtypes = torch.float64, torch.bool, torch.int64, torch.int64, torch.float64
        for name, part, *form in zip(self._fields, self, shapes, dtypes, strict=True):
            if [part.shape, part.dtype] != form or part.isnan().any():
                raise ValueError(f"{name!r} has the wrong shape, type or values")
        columns = torch.cat([self.flagged, self.level_column])
        if ((columns < 0) | (columns >= size)).any():
            raise ValueError("a flag belongs to no feature")
        if (self.knots[:, 1:] < self.knots[:, :-1]).any():
            raise ValueError("the quantiles are not sorted")

    @property
    def width(self) -> int:
        return len(self.knots) + len(self.flagged) + len(self.level_column)

    def sources(self) -> list[int]:
        """For each encoded column, the raw one that it comes from."""
        return [
            *range(len(self.knots)),
            *self.flagged.tolist(),
            *self.level_column.tolist(),
        ]

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.t().shape, dtype=torch.float32)
        for number, knots in enumerate(self.knots):
            column = x[:, number].double().contiguous()
            below, up_to = map(torch.from_numpy, _ranks(knots.numpy(), column.numpy()))
            if self.categorical[number]:
                # Any rare level may happen to be one knot, so one counts as none.
                value = (up_to - below).clamp(min=1).log2() / _KNOTS.bit_length()
            else:
                value = (below + up_to) / (2 * _KNOTS)
            out[number] = value.masked_fill(column.isnan(), 0.5)
        levels = x[:, self.level_column] == self.level_value
        return torch.cat([out.t(), x[:, self.flagged].isnan(), levels], dim=1)


def _ranks(knots: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many knots lie below each value, and how many up to it."""
    # Bisecting for all values at once has no branch to mispredict, unlike searchsorted.
    below, step = np.zeros(len(values), np.int64), _KNOTS
    while step := step // 2:
        below += step * (knots[step - 1 :].take(below) < values)
    knot = knots.take(below)
    up_to = knots.searchsorted(knots, "right").take(below)
    return below + (knot < values), np.where(knot <= values, up_to, below)


def _common(values: Tensor, num_rows: int) -> list[float]:
    levels, counts = values.unique_consecutive(return_counts=True)
    top = counts.argsort(descending=True, stable=True)[:_MAX_LEVELS]
    return levels[top[counts[top] > max(1, _MIN_LEVEL_SHARE * num_rows)]].tolist()


def piecewise_linear(x: Tensor, bins: int) -> Tensor:
    """How far each value in [0, 1] fills each of some equal bins, centred on 0.

    On quantiles this is the encoding of Gorishniy et al. (2022). It lets a linear
    layer learn any curve of a feature, as a tree does.
    """
    starts = torch.arange(bins, device=x.device) + 0.5
    return (bins * x[:, :, None] - starts).clamp_(-0.5, 0.5).flatten(1)
