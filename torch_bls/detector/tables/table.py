"""The named columns of one or more files or frames, with errors that say where."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import polars as pl

from .files import check_width
from .sheet import Packed, Sheet, normalise, tidy
from .sources import Source, sheets_of

_SLICE = 2**16  # rows, at most or roughly
_UNNAMED = re.compile(r"(unnamed:_\d+|__index_level_\d+__)?")  # a saved row index


class Table:
    """The named columns and the non-empty rows of a source.

    Args:
        source: A path or a data frame, or several with the same columns.
        role: What to call a data frame in messages.
        wanted: Columns that it may have, which show where the header is. The
            first is named if it has none of them.
    """

    def __init__(self, source: Source, role: str, wanted: Sequence[str]) -> None:
        sheets = list(sheets_of(source, role, wanted))
        if not sheets:
            raise ValueError(f"{source} holds no file for the {role} table")
        more = f" (and {len(sheets) - 1} more)" * (len(sheets) > 1)
        self.name, self.separator = sheets[0].name + more, sheets[0].separator
        self.skipped = sorted({item for sheet in sheets for item in _skipped(sheet)})
        parts = list(map(_named_columns, sheets))
        for sheet, part in zip(sheets, parts, strict=True):
            if odd := sorted(part.keys() ^ parts[0].keys()):
                raise ValueError(
                    f"{sheets[0].name} and {sheet.name} are read as one table, but "
                    f"only one of them has the column {odd[0]!r}"
                )
        self._columns = {name: [part[name] for part in parts] for name in parts[0]}
        self._starts = [0, *itertools.accumulate(sheet.size for sheet in sheets)]
        self._origins = [(sheet.name, sheet.first_row) for sheet in sheets]
        self._last: dict[str, pl.Series] = {}  # A column is asked for several times.
        self._filled = pl.repeat(False, self._starts[-1], eager=True)
        for column in self._columns.values():
            if not self._filled.all():
                self._filled |= pl.concat([s.is_not_null() for s in _slices(column)])

    def __len__(self) -> int:
        return int(self._filled.sum())

    def __contains__(self, name: str | None) -> bool:
        return name in self._columns

    @property
    def names(self) -> list[str]:
        return sorted(self._columns)

    def require(self, name: str, remedy: str = "") -> None:
        if name not in self:
            shown = ", ".join(map(repr, itertools.islice(self._columns, 50)))
            raise ValueError(
                f"{self.name} has no column {name!r}. Its columns are {shown}.{remedy}"
            )

    def column(self, name: str) -> pl.Series:
        self.require(name)
        if name not in self._last:
            self._last.clear()
            column = _stack(self._columns[name])
            self._last[name] = (
                column if self._filled.all() else column.filter(self._filled)
            )
        return self._last[name]

    def is_text(self, name: str) -> bool:
        self.require(name)
        is_packed = all(isinstance(part, Packed) for part in self._columns[name])
        return is_packed or self.column(name).dtype == pl.String

    def map(self, name: str, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
        """Applies a function to a column in slices, so that it is never whole."""
        self.require(name)
        parts, start = [], 0
        for part in _slices(self._columns[name]):
            parts.append(read(part.filter(self._filled.slice(start, len(part)))))
            start += len(part)
        return pl.concat(parts, rechunk=False)

    def release(self, name: str) -> None:
        """Frees a column that has been read."""
        del self._columns[name]
        self._last.clear()

    def refuse(self, name: str, bad: pl.Series, problem: str) -> None:
        """Raises at the first bad row of a column, if there is one."""
        if len(found := bad.arg_true()):
            value = self.column(name)[found[0]]
            shown = "a blank" if value is None else repr(str(value)[:80])
            index = self._filled.arg_true()[found[0]]
            part = bisect.bisect_right(self._starts, index) - 1
            file, row = self._origins[part]
            row += index - self._starts[part]
            raise ValueError(f"{file}, column {name!r}, row {row}: {shown} {problem}")

    def fail(self, name: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.name}, column {name!r}: {problem}")


def _named_columns(sheet: Sheet) -> dict[str, pl.Series | Packed]:
    check_width(sheet.name, len(sheet.header))
    columns = {}
    places: dict[str, int] = {}
    for place, name in enumerate(map(normalise, sheet.header)):
        if name in places:
            raise ValueError(
                f"{sheet.name} has two columns named {name!r} (numbers "
                f"{places[name] + 1} and {place + 1}). Rename or delete one of them."
            )
        if not _UNNAMED.fullmatch(name):
            columns[name], places[name] = sheet.columns[place], place
    return columns


def _skipped(sheet: Sheet) -> list[str]:
    unnamed = [
        f"column {place + 1}, which has no name"
        for place, name in enumerate(sheet.header)
        if _UNNAMED.fullmatch(normalise(name)) and tidy(sheet.columns[place]).count()
    ]
    return [*sheet.skipped, *unnamed]


def _slices(columns: list[pl.Series | Packed]) -> Iterator[pl.Series]:
    """At least one."""
    packed = [column for column in columns if isinstance(column, Packed)]
    if len(packed) < len(columns):
        whole = _stack(columns)
        yield from (whole.slice(n, _SLICE) for n in range(0, len(whole) + 1, _SLICE))
        return
    blocks, size = [], 0
    for block in (block for column in packed for block in column.blocks):
        blocks.append(block)
        size += len(block)
        if size > 4 * _SLICE:
            yield tidy(Packed(blocks))
            blocks, size = [], 0
    yield tidy(Packed(blocks))


def _stack(columns: list[pl.Series | Packed]) -> pl.Series:
    parts = list(map(tidy, columns))
    if len(parts) == 1:
        return parts[0]
    dtypes = {part.dtype for part in parts if part.count()} or {parts[0].dtype}
    if len(dtypes) > 1:
        is_exact = all(
            p.dtype.is_numeric() and (p.cast(float).abs() < 2**53).all() for p in parts
        )
        # Text holds every type, and loses no digit of a long id.
        parts = [p.cast(pl.Float64) if is_exact else as_text(p) for p in parts]
    else:
        parts = [part.cast(*dtypes) for part in parts]
    return pl.concat(parts, rechunk=False)


def as_text(column: pl.Series) -> pl.Series:
    """In this, the number 7.0 of a data frame is ``"7"``."""
    if column.dtype == pl.Duration:
        column = column.dt.total_seconds(fractional=True)
    text = column.cast(pl.String)
    return text.str.strip_suffix(".0") if column.dtype.is_float() else text
