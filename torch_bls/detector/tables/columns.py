"""Choosing which columns of a table are features, and reading them."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from . import cells
from .parsers import is_compact_date, is_free_text, kind_of, parse, time_kind
from .schema import Columns, Parser
from .table import Table

_MAX_LEVELS, _MIN_LEVEL_SHARE = 8, 0.02
_MAX_AMOUNTS = 12
_ID = re.compile(r"(.*_)?id")
_LABEL = re.compile(r"labels?|(is_?)?(fraud|laundering)(_?flag)?")


def choose_columns(
    table: Table,
    *,
    roles: Collection[str | None],
    time: str | None,
    ignore: Collection[str],
    categorical: Collection[str],
    label: str | None = None,
) -> Columns:
    """A kind for every column without a role, or the reason to leave it out.

    ``label`` is given for the tables that do not hold the labels.
    """
    parsers, unused = {}, {}
    for name in (name for name in table.names if name not in roles):
        if name in ignore:
            unused[name] = "ignored"
        elif name == time:
            is_day = is_compact_date(table, name)
            parsers[name] = Parser("date" if is_day else time_kind(table, name))
        elif name in categorical:
            parsers[name] = Parser("category")
        elif reason := _why_not(table, name, label):
            unused[name] = reason
        elif (kind := kind_of(table, name)) == "category" and is_free_text(table, name):
            unused[name] = "free text is not read"
        else:
            parsers[name] = Parser(kind)
    numbers = [n for n in parsers if parsers[n].kind == "number" and n != time]
    numbers.sort(key=lambda name: -table.map(name, pl.Series.hash).n_unique())
    time = time if time in parsers else None
    return Columns(parsers, time, unused=unused, amounts=numbers[:_MAX_AMOUNTS])


def _why_not(table: Table, name: str, label: str | None) -> str | None:
    if not table.is_text(name) and not cells.is_readable(table.column(name)):
        return "lists and other objects are not read"
    if table.map(name, pl.Series.is_null).all():
        return "it is empty"
    if label is not None and (name == label or _LABEL.fullmatch(name)):
        return "it is named like a label, and would give the labels away"
    if _ID.fullmatch(name) and table.column(name).n_unique() == len(table):
        return "it only identifies the rows"
    return None


def choose_levels(table: Table, columns: Columns) -> None:
    """Stores the commonest values of each category."""
    for name, parser in columns.parsers.items():
        if parser.kind == "category":
            levels = (
                cells.map_text(table, name, cells.levels).drop_nulls().alias("level")
            )
            counts = levels.value_counts().sort("count", "level", descending=True)
            common = counts.filter(pl.col("count") >= _MIN_LEVEL_SHARE * len(table))
            columns.levels[name] = common["level"].head(_MAX_LEVELS).to_list()


def read_columns(
    table: Table, columns: Columns, fitting: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """The values of each column, with NaN for missing. Fitting stores the styles."""
    for name in columns.parsers:
        if name not in table:
            table.fail(name, "the detector was fitted with it, but it is missing")
    for name, values, parser in parse(table, dict(columns.parsers)):
        if fitting:
            columns.parsers[name] = parser
        yield name, values.to_numpy()
        table.release(name)


def unused_notes(
    table: Table, columns: Columns, roles: Collection[str | None]
) -> list[str]:
    """A line for everything in a table that is not read."""
    found = [
        f"column {name!r}: {columns.unused.get(name, 'it was not used at fitting')}"
        for name in table.names
        if name not in columns.parsers and name not in roles
    ]
    return [f"Not used in {table.name}, {item}" for item in [*found, *table.skipped]]
