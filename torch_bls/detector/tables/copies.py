"""Rows that repeat another under a new id. A model could look their labels up."""

import numpy as np
import polars as pl

from ..hashing import hash_rows

_MAX_EXPECTED = 0.1  # equal rows, if the columns were drawn independently
_MAX_COPIES = 100  # More are a common kind of row, such as a best seller.


def copy_groups(columns: list[np.ndarray], key: np.ndarray) -> np.ndarray:
    """One number for all copies of a row, and its ``key`` for any other row.

    Rows with few columns or values are equal by chance, and are no copies.
    """
    content = hash_rows(columns, len(key))
    copies = _frequency(content)
    rows = np.flatnonzero((copies > 1) & (copies <= _MAX_COPIES))
    expected = np.full(len(rows), float(len(key)))
    for column in columns if len(rows) else ():
        expected *= _frequency(column)[rows] / len(key)
    rows, group = rows[expected < _MAX_EXPECTED], key.copy()
    group[rows] = content[rows]
    return group


def _frequency(column: np.ndarray) -> np.ndarray:
    counts = pl.DataFrame({"value": column}).select(pl.len().over("value"))
    return counts.to_series().to_numpy()
