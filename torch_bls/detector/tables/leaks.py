"""Columns that were filled in after the fact, and stop a fit."""

import math
from collections.abc import Collection, Iterable

import numpy as np
import polars as pl

from .schema import Columns
from .spans import DAY
from .summaries import Feature
from .table import Table

_MIN_FRAUD_SHARE = 0.98  # of the rows where a column is set; a few labels are wrong
_CHANCE = 1e-6  # below which so many frauds in a row are no coincidence
_MIN_FRAUDS = 3


def refuse_fraud_only(
    features: Iterable[Feature], y: np.ndarray, trusted: Collection[str]
) -> None:
    """Raises for the columns that have one value, or none, on all benign rows."""
    is_fraud = y == 1
    is_benign = y == 0 if (y == 0).any() else y < 0
    frauds, benign = int(is_fraud.sum()), int(is_benign.sum())
    needed = max(math.log(_CHANCE, frauds / (frauds + benign)), _MIN_FRAUDS)
    needed = min(needed, frauds)
    found: dict[str, int] = {}
    for feature in features:
        if feature.source and feature.source not in trusted:
            values = np.nan_to_num(feature.values, nan=np.inf)
            # A value that nearly all benign rows share is their median.
            is_set = values != np.partition(values[is_benign], benign // 2)[benign // 2]
            hits, others = (int(is_set[rows].sum()) for rows in (is_fraud, is_benign))
            if hits >= max(needed, _MIN_FRAUD_SHARE * (hits + others)):
                found.setdefault(feature.source, hits)
    if found:
        said = ", and ".join(
            f"{name!r} is set only for frauds ({hits:,} of {frauds:,})"
            for name, hits in found.items()
        )
        raise ValueError(f"The column {said}. {_remedy(','.join(found))}")


def refuse_later_dates(
    table: Table,
    columns: Columns,
    values: Iterable[tuple[str, np.ndarray]],
    time: np.ndarray,
    trusted: Collection[str],
) -> None:
    """Raises for a column with a date after the time of its own row."""
    if columns.time is None or columns.parsers[columns.time].kind != "date":
        return
    # A day without a clock time lasts until midnight.
    end = time if np.nansum(time % DAY) else time + DAY - 1
    for name, dates in values:
        if (
            name not in (columns.time, *trusted)
            and columns.parsers[name].kind == "date"
        ):
            later = pl.Series(dates > end)
            if later.any():
                table.fail(
                    name,
                    f"{later.sum():,} of its dates lie after their rows' "
                    f"{columns.time!r}. {_remedy(name)}",
                )


def _remedy(names: str) -> str:
    return (
        "What is filled in later gives the label away, so leave it out with --ignore "
        f"{names}. If it is known when a row is scored, give --trust {names}."
    )
