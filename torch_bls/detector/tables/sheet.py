"""One grid of cells with its header, whatever format it came in."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import polars as pl

MAX_TITLE_LINES = 50
MISSING = ["na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-", "?"]


class Packed(NamedTuple):
    """A column of text in no more room than its file gave it.

    A Polars series takes 16 bytes for each cell, several times a short number.
    """

    blocks: list[bytes]  # cells in UTF-8, separated by NUL

    def unpack(self) -> pl.Series:
        blocks = pl.Series(self.blocks, dtype=pl.Binary).cast(pl.String)
        return blocks.str.split("\0").explode() if self.blocks else blocks


class Sheet(NamedTuple):
    name: str  # for messages
    header: list[str]
    columns: Sequence[pl.Series | Packed]
    size: int  # rows
    first_row: int = 1  # as a spreadsheet numbers it
    separator: str = ","
    skipped: Sequence[str] = ()  # what came with it and was not read


def normalise(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def count_wanted(cells: Iterable[str], wanted: Collection[str]) -> int:
    """How many of the expected columns a row names. The header names the most."""
    return len(set(map(normalise, cells)).intersection(wanted))


def no_header(name: str, wanted: Sequence[str], start: str | None) -> ValueError:
    begins = "It is empty" if start is None else f"It begins with {start[:200]!r}"
    return ValueError(f"{name} has no column {wanted[0]!r}. {begins}.")


def series_of(values: Sequence[Any]) -> pl.Series:
    """Python objects in their own type, or as text if the types are mixed."""
    types = set(map(type, values)) - {type(None)}
    if str in types and len(types) > 1:
        words = {value for value in values if isinstance(value, str)}
        if all(word.strip().lower() in ("", *MISSING) for word in words):
            return series_of([None if isinstance(v, str) else v for v in values])
    if types == {int, float} and max(abs(v or 0) for v in values) <= 2**53:
        return pl.Series(values, dtype=pl.Float64, strict=False)
    if len(types) > 1 or (types == {int} and max(abs(v or 0) for v in values) >> 63):
        values = [None if value is None else str(value) for value in values]
    elif types & {list, tuple, dict, set}:
        return pl.Series(values, dtype=pl.Object)
    return pl.Series(values)


def tidy(column: pl.Series | Packed) -> pl.Series:
    """Blanks become null, and text loses the spaces around it."""
    # Polars would read a name such as ^...$ as a pattern.
    column = column.unpack() if isinstance(column, Packed) else column.alias("")
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        column = column.cast(pl.String)
        if column.str.contains(r"^\s|\s$|^$").any():
            return column.str.strip_chars().replace("", None)
    return column
