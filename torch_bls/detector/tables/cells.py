"""Cells as text: missing values, categories, identifiers and labels."""

import itertools
from collections.abc import Callable

import numpy as np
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
    _check_readable(table, name)
    return as_text(table.column(name))


def map_text(
    table: Table, name: str, read: Callable[[pl.Series], pl.Series]
) -> pl.Series:
    _check_readable(table, name)
    return table.map(name, lambda part: read(as_text(part)))


def _check_readable(table: Table, name: str) -> None:
    if not table.is_text(name) and not is_readable(column := table.column(name)):
        table.fail(name, f"values of the type {column.dtype} cannot be read")


def by_value(cells: pl.Series, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Applies a costly function to each distinct text once. Nulls stay null."""
    distinct = cells.drop_nulls().unique()
    found = read(distinct)
    return cells.replace_strict(distinct, found, default=None, return_dtype=found.dtype)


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


def identifiers(
    table: Table, name: str, read: Callable[[pl.Series], pl.Series] = lambda ids: ids
) -> pl.Series:
    """The text of ids, which must have all their digits, or ``read`` of it."""

    def is_rounded(part: pl.Series) -> pl.Series:
        if part.dtype.is_float():
            return part.abs() > (2**53 if part.dtype == pl.Float64 else 2**24)
        return as_text(part).str.contains(_ROUNDED)

    _check_readable(table, name)
    problem = "is an id that has lost digits. Save ids as text."
    table.refuse(name, table.map(name, is_rounded), problem)
    return map_text(table, name, read)


def link_values(table: Table, name: str) -> pl.Series:
    return identifiers(table, name, lambda ids: whole(present(ids)))


def link_codes(values: pl.Series) -> np.ndarray:
    """A hash of each link value as float64, and NaN for a missing one."""
    return by_value(
        values, lambda distinct: pl.Series(hash_texts(distinct), dtype=pl.Float64)
    ).to_numpy()


def codes(cells: pl.Series) -> pl.Series:
    """A hash of each category, as float64."""

    def hashes(distinct: pl.Series) -> pl.Series:
        names = levels(distinct)
        found = pl.Series(hash_texts(names.fill_null("")), dtype=pl.Float64)
        return found.set(names.is_null(), None)

    return by_value(cells, hashes)


def finder(among: pl.Series) -> Callable[[pl.Series], pl.Series]:
    """A function from texts to their places among distinct ones, or to -1."""
    # Unlike a join, a search in sorted hashes is prepared once for all slices.
    seed = next(n for n in itertools.count() if among.hash(n).n_unique() == len(among))
    hashes = among.hash(seed).to_numpy()
    order = hashes.argsort().astype(np.int32)
    hashes = hashes[order]

    def find(cells: pl.Series) -> pl.Series:
        if not len(among):
            return pl.repeat(-1, len(cells), dtype=pl.Int32, eager=True)
        nearest = hashes.searchsorted(cells.hash(seed).to_numpy())
        place = pl.Series(order[nearest.clip(max=len(order) - 1)])
        return place.set(among.gather(place).ne_missing(cells), -1)

    return find


def label_spelling(cells: pl.Series) -> pl.Series:
    """One spelling for ``1``, ``1.0``, ``+1``, ``TRUE`` and ``yes``."""
    words = cells.str.normalize("NFKC").str.to_lowercase().str.replace("\u2212", "-")
    return words.replace(TRUTHS).str.replace(r"^\+?(-?\d+)([.,]0*)?$", "$1")


def labels(table: Table, name: str, given: LabelValues) -> pl.Series:
    """1 for fraud, 0 for benign and -1 for unknown."""
    meaning = dict.fromkeys(["", *MISSING, *_USUAL_LABELS["unknown"]], -1)
    for role, label in (("fraud", 1), ("benign", 0)):
        if not getattr(given, role):
            meaning |= dict.fromkeys(_USUAL_LABELS[role], label)
    for values, label in ((given.fraud, 1), (given.benign, 0), (given.unknown, -1)):
        meaning |= dict.fromkeys(values, label)

    def read(words: pl.Series) -> pl.Series:
        return label_spelling(words).replace_strict(
            meaning, default=None, return_dtype=pl.Int8
        )

    y = map_text(table, name, lambda part: by_value(part.fill_null(""), read))
    table.refuse(
        name,
        y.is_null(),
        "is no label. Write 1 for fraud, 0 for benign and nothing for unknown, or "
        "name your own values when fitting, with --fraud, --benign and --unknown.",
    )
    return y
