"""Columns, or an order of rows, that predict the label suspiciously well."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...data.split import stratified_split
from ...metrics import auc
from ..tables.summaries import Feature

LEAK_AUC = 0.9
_BINS = 64


def single_column_aucs(
    columns: Iterable[Feature], y: Tensor
) -> list[tuple[str, str, float]]:
    """How well each column predicts the label alone, best first.

    Each comes with its name and source. The fraud rate of each category or
    quantile is learned on half of the labels and scored on the other half, so
    that neither a curved relation nor a column of ids misleads.
    """
    known = y >= 0
    y = y[known]
    learn, _, check = stratified_split(y, 0.5, 0)
    found = []
    for name, values, is_category, source in columns:
        bins = _bins(torch.tensor(values[known.numpy()]).double(), is_category)
        size = int(bins.max()) + 1
        frauds = bins[learn].bincount(y[learn].double(), size)
        rate = (frauds + y.double().mean()) / (bins[learn].bincount(minlength=size) + 1)
        found.append((name, source, auc(y[check], rate[bins[check]])))
    return sorted(found, key=lambda each: -each[2])


def _bins(column: Tensor, is_category: bool) -> Tensor:
    values, bins, counts = column.nan_to_num(torch.inf).unique(
        return_inverse=True, return_counts=True
    )
    if is_category or len(values) <= _BINS:
        return bins
    number = min(_BINS, max(len(column) // 20, 2))
    quantile = (counts.cumsum(0) - counts // 2) * number // len(column)
    return quantile[bins].masked_fill(column.isnan(), number + 1)
