"""The moment at which each row is scored. It is never guessed."""

import re
from collections.abc import Collection

import numpy as np
import polars as pl

from . import cells
from .parsers import is_compact_date, kind_of
from .schema import Columns, Parser
from .sheet import normalise
from .spans import DAY, HOUR, MINUTE
from .table import Table

_NO_TIME = "none"
_HHMMSS = r"^([01]?\d|2[0-3])[0-5]\d[0-5]\d$|^[0-5]?\d[0-5]\d$|^[0-5]?\d$"
_DATE_NAME = re.compile(r"date|day$|time|_at$")
# A spreadsheet's days since 1900, or seconds or milliseconds since 1970
_COUNTED = r"^([34]\d{4}|1\d{9}|1\d{12})([.,]\d+)?$"
_MIN_CLOCKS = 50  # distinct numbers, which by chance would not all read as clocks


def time_names(given: str | None) -> list[str]:
    """The columns in ``COLUMN``, ``DAY,CLOCK`` or ``none``."""
    names = [normalise(name) for name in given.split(",")] if given else []
    if len(names) > 2:
        raise ValueError(f"The time {given!r} must be one column, or DAY,CLOCK")
    return [] if names == [_NO_TIME] else names


def default_time(table: Table, ignore: Collection[str]) -> str | None:
    """The column ``time``, unless it holds only the time of day."""
    is_given = "time" in table and "time" not in ignore
    return "time" if is_given and not _is_clock(table, "time") else None


def refuse_unnamed_time(table: Table, columns: Columns) -> None:
    """Raises if another column than the default may be what dates the rows."""
    if columns.time and columns.parsers[columns.time].kind == "date":
        return
    dates = [
        name
        for name, parser in columns.parsers.items()
        if parser.kind == "date"
        or (parser.kind == "number" and name != "time" and _counts_time(table, name))
    ]
    is_clock = "time" in columns.parsers and columns.time is None
    if not dates and not is_clock:
        return
    found = [f"the dates {', '.join(map(repr, dates))}"] * bool(dates)
    choices = [f"--time {dates[0]}"] if dates else []
    if "time" in columns.parsers:
        found.append(f"a column 'time' of {'clock times' if is_clock else 'numbers'}")
        choices.insert(0, f"--time {dates[0] if dates else 'DAY'},time")
        choices += ["--time time"] * (columns.parsers["time"].kind == "number")
    raise ValueError(
        f"{table.name} has {' and '.join(found)}. Say at which moment a row is to be "
        f"scored, with {' or '.join(choices)}, so that no score reads later rows. If "
        f"the rows have no such moment, give --time {_NO_TIME}."
    )


def add_clock(table: Table, columns: Columns, name: str) -> None:
    """Makes a column the time of day that belongs to the column of days."""
    assert columns.time is not None
    if columns.parsers[columns.time].kind != "date":
        table.fail(columns.time, "the first column of --time DAY,CLOCK must hold dates")
    kind = kind_of(table, name, codes=False)
    if kind != "clock" and not _is_hhmmss(table, name, 1):
        table.fail(name, "a clock is written like 16:05, 16:05:30 or 160530")
    columns.clock, columns.parsers[name] = name, Parser(kind)
    columns.amounts = [each for each in columns.amounts if each != name]


def seconds_of_day(table: Table, name: str, kind: str, clock: np.ndarray) -> np.ndarray:
    if kind == "clock":
        return clock
    hours, minutes, seconds = clock // 10_000, clock // 100 % 100, clock % 100
    is_valid = (clock >= 0) & (hours < DAY / HOUR) & (minutes < 60) & (seconds < 60)
    table.refuse(name, pl.Series(~is_valid), "is no clock time like 160530")
    return hours * HOUR + minutes * MINUTE + seconds


def _counts_time(table: Table, name: str) -> bool:
    """Whether numbers are dates in disguise, by their column's name and their size."""
    if not _DATE_NAME.search(name):
        return False
    found = cells.map_text(table, name, lambda part: part.str.contains(_COUNTED))
    return found.all() or is_compact_date(table, name)


def _is_clock(table: Table, name: str) -> bool:
    kind = kind_of(table, name, codes=False)
    return kind == "clock" or (kind == "number" and _is_hhmmss(table, name))


def _is_hhmmss(table: Table, name: str, least: int = _MIN_CLOCKS) -> bool:
    if not cells.map_text(table, name, lambda part: part.str.contains(_HHMMSS)).all():
        return False
    # Below 10000, the digits could as well be hours and minutes.
    numbers = cells.text(table, name).cast(pl.Int32)
    return numbers.filter(numbers >= 10_000).n_unique() >= least
