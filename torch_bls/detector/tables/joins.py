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


def joined_features(
    table: Table, join: Join, keys: pl.Series, time: np.ndarray | None, fitting: bool
) -> tuple[list[Feature], int]:
    """The features of our rows, given their ``keys``, and how many matched no row."""
    given = cells.link_values(table, join.theirs)
    distinct = given.drop_nulls().unique(maintain_order=True)
    their_key, our_key = (
        cells.finder(distinct)(side).cast(pl.Int64).to_numpy() for side in (given, keys)
    )
    if fitting and (our_key < 0).all():
        table.fail(join.theirs, f"none of its values is among the nodes' {join.ours!r}")
    if join.is_parent:
        table.refuse(
            join.theirs,
            given.is_not_null() & ~given.is_first_distinct(),
            "is the key of an earlier row too. At fitting, the table had one for each.",
        )
    del given, distinct
    table.release(join.theirs)
    values = dict(read_columns(table, join.columns, fitting))
    their_time = values.get(join.columns.time or "")
    if join.is_parent:
        rows = np.r_[np.flatnonzero(their_key >= 0), -1][our_key]
        if their_time is not None and time is not None:
            rows = np.where(np.r_[their_time, np.nan][rows] <= time, rows, -1)
        found = [
            Feature(
                f"{name} of", np.r_[values[name], np.nan][rows], p.kind == "category"
            )
            for name, p in sorted(join.columns.parsers.items())
        ]
    else:
        sides = Keyed(their_key, their_time), Keyed(our_key, time)
        found = summarise(values, join.columns, *sides)
        found = [each._replace(name=f"{each.name} by") for each in found]
    found = [each._replace(name=f"{each.name} {join.ours}") for each in found]
    return found, int((our_key < 0).sum())
