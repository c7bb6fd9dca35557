"""Cells as text: missing values, categories, identifiers and labels."""

import polars as pl

from ..hashing import hash_texts
from .schema import LabelValues
from .sheet import MISSING
from .table import Table, as_text

TRUTHS = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
_USUAL_LABELS = {"fraud": ["1", "fraud"], "benign": ["0", "benign"], "unknown": ["-1"]}
_ROUNDED = r"^\d(\.\d+)?[eE]\+\d+$|^\d\.\d+[eE]\d\d$"  # as in 4.11111E+17


def is_readable(column: pl.Series) -> bool:
    return not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object))


def text(table: Table, name: str) -> pl.Series:
    column = table.column(name)
    if not is_readable(column):
        table.fail(name, f"values of the type {column.dtype} cannot be read")
    return as_text(column)


def present(cells: pl.Series) -> pl.Series:
    """The text, or null where it says that the value is missing."""
    cells = cells.str.normalize("NFKC")
    return cells.set(cells.str.to_lowercase().is_in(MISSING), None)


def levels(cells: pl.Series) -> pl.Series:
    """Categories, whose letter case does not count."""
    return whole(present(cells).str.to_lowercase())


def whole(cells: pl.Series) -> pl.Series:
    """pandas saves the code 7 as 7.0 whenever its column has a blank."""
    if not cells.str.ends_with(".0").any():
        return cells
    return cells.str.replace(r"^(-?\d+)\.0$", "$1")


def identifiers(table: Table, name: str) -> pl.Series:
    """The text of ids, which must have all their digits."""
    cells, column = text(table, name), table.column(name)
    rounded = cells.str.contains(_ROUNDED)
    if column.dtype.is_float():
        rounded = column.abs() > (2**53 if column.dtype == pl.Float64 else 2**24)
    table.refuse(name, rounded, "is an id that has lost digits. Save ids as text.")
    return cells


def link_values(table: Table, name: str) -> pl.Series:
    return whole(present(identifiers(table, name)))


def codes(cells: pl.Series) -> pl.Series:
    """A hash of each text, which a float64 holds exactly."""
    distinct = cells.drop_nulls().unique()
    return cells.replace_strict(
        distinct, hash_texts(distinct), default=None, return_dtype=pl.Int64
    )


def positions(cells: pl.Series, among: pl.Series) -> pl.Series:
    """Where each text stands among distinct ones; null if it does not."""
    numbers = pl.int_range(len(among), eager=True)
    return cells.replace_strict(among, numbers, default=None, return_dtype=pl.Int64)


def label_spelling(cells: pl.Series) -> pl.Series:
    """One spelling for ``1``, ``1.0``, ``+1``, ``TRUE`` and ``yes``."""
    words = cells.str.normalize("NFKC").str.to_lowercase().str.replace("\u2212", "-")
    return words.replace(TRUTHS).str.replace(r"^\+?(-?\d+)([.,]0*)?$", "$1")


def labels(table: Table, name: str, given: LabelValues) -> pl.Series:
    """1 for fraud, 0 for benign and -1 for unknown."""
    meaning = dict.fromkeys([*MISSING, *_USUAL_LABELS["unknown"]], -1)
    for role, label in (("fraud", 1), ("benign", 0)):
        if not getattr(given, role):
            meaning |= dict.fromkeys(_USUAL_LABELS[role], label)
    for values, label in ((given.fraud, 1), (given.benign, 0), (given.unknown, -1)):
        meaning |= dict.fromkeys(values, label)
    cells = text(table, name)
    distinct = cells.drop_nulls().unique()
    found = label_spelling(distinct).replace_strict(
        meaning, default=None, return_dtype=pl.Int64
    )
    y = cells.replace_strict(distinct, found, default=None, return_dtype=pl.Int64)
    table.refuse(
        name,
        cells.is_not_null() & y.is_null(),
        "is no label. Write 1 for fraud, 0 for benign and nothing for unknown, or "
        "name your own values when fitting, with --fraud, --benign and --unknown.",
    )
    return y.fill_null(-1)
