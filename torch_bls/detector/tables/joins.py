"""Further tables: a parent is looked up, and a child is summarised."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from . import cells
from .columns import choose_columns, choose_levels, read_columns
from .schema import Columns, Join
from .sheet import normalise
from .sources import Source
from .summaries import Feature, Keyed, summarise
from .table import Table

JoinSource = tuple[Source, str]  # a table, and "THEIRS=OURS" or a name that both use


def join_keys(joins: Sequence[JoinSource]) -> list[tuple[str, str, Source]]:
    """Their column, our column and the table, in an order of their own."""
    found = []
    for join in joins:
        if not (
            isinstance(join, tuple | list)
            and len(join) == 2
            and isinstance(join[1], str)
        ):
            raise TypeError("'join' must be a list of pairs (table, 'THEIRS=OURS')")
        theirs, _, ours = map(normalise, join[1].partition("="))
        found.append((theirs, ours or theirs, join[0]))
    return sorted(found, key=lambda join: join[:2])


def fit_join(
    table: Table,
    theirs: str,
    ours: str,
    nodes: Columns,
    label: str,
    ignore: Collection[str],
    categorical: Collection[str],
) -> Join:
    is_parent = not cells.link_values(table, theirs).drop_nulls().is_duplicated().any()
    time = next((name for name in (nodes.time, "time") if name in table), None)
    columns = choose_columns(
        table,
        roles=[theirs],
        time=time if nodes.time else None,
        ignore=ignore,
        categorical=categorical,
        label=label,
    )
    if not is_parent:
        choose_levels(table, columns)
    date_rows(table, columns, nodes)
    return Join(theirs, ours, is_parent, columns)


def date_rows(table: Table, columns: Columns, nodes: Columns) -> None:
    """Where the nodes have times, finds the column that tells which rows came later."""
    if nodes.time is None:
        return
    kind = nodes.parsers[nodes.time].kind
    dates = [name for name, p in columns.parsers.items() if p.kind == kind == "date"]
    if columns.time is None and len(dates) > 1:
        raise ValueError(
            f"{table.name} has the dates {', '.join(map(repr, dates))}. Name the one "
            "that says when a row became known 'time', or ignore the others, so that "
            "no score reads later rows."
        )
    columns.time = columns.time or next(iter(dates), None)
    if columns.time is not None and columns.parsers[columns.time].kind != kind:
        table.fail(
            columns.time,
            f"it must hold a {kind}, like the nodes' times, to compare with them",
        )


def read_join(
    table: Table, join: Join, keys: pl.Series, fitting: bool
) -> tuple[pl.Series, np.ndarray, dict[str, np.ndarray]]:
    """The table's keys, the places of our ``keys`` among them, and its columns."""
    given = cells.link_values(table, join.theirs)
    ours = key_numbers(given, keys)
    if fitting and (ours < 0).all():
        table.fail(join.theirs, f"none of its values is among the nodes' {join.ours!r}")
    if join.is_parent:
        table.refuse(
            join.theirs,
            given.is_not_null() & ~given.is_first_distinct(),
            "is the key of an earlier row too. At fitting, the table had one for each.",
        )
    table.release(join.theirs)
    return given, ours, dict(read_columns(table, join.columns, fitting))


def key_numbers(given: pl.Series, keys: pl.Series) -> np.ndarray:
    """A number for each of the keys that is among the given ones, and else -1."""
    distinct = given.drop_nulls().unique(maintain_order=True)
    return cells.finder(distinct)(keys).cast(pl.Int64).to_numpy()


def joined_features(
    join: Join, values: dict[str, np.ndarray], theirs: Keyed, ours: Keyed
) -> list[Feature]:
    """The features of our rows. Keys count from 0."""
    if not join.is_parent:
        found = summarise(values, join.columns, theirs, ours)
        return [each._replace(name=f"{each.name} by {join.ours}") for each in found]
    row_of = np.full(len(theirs.key) + 1, -1)
    row_of[theirs.key[theirs.key >= 0]] = np.flatnonzero(theirs.key >= 0)
    rows, found = row_of[ours.key], []
    if theirs.time is not None and ours.time is not None:
        rows = np.where(np.r_[theirs.time, np.nan][rows] <= ours.time, rows, -1)
    for name, parser in sorted(join.columns.parsers.items()):
        column, title = np.r_[values[name], np.nan][rows], f"{name} of {join.ours}"
        if ours.time is not None and (
            parser.kind == "date" or name == join.columns.time
        ):
            column, title = ours.time - column, f"age of {title}"
        found.append(Feature(title, column, parser.kind == "category", name))
    return found
