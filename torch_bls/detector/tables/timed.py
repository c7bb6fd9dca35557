"""Timed tables. Their rows are not linked by edges, but described by their history."""

from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from ..hashing import hash_texts
from . import cells
from .columns import read_columns
from .edges import DIRECTIONS, edge_types, endpoints
from .history import History, among, further_frame, joined, link, value
from .joins import joined_features, read_join
from .leaks import refuse_later_dates
from .nodes import Nodes
from .schema import Columns, Join, Schema
from .summaries import Feature, Keyed, summarise
from .table import Table

Trusted = Collection[str] | None  # the columns that the user vouches for, at fitting


def edge_frame(
    schema: Schema, table: Table, nodes: Nodes, name: str, trusted: Trusted
) -> pl.DataFrame:
    """``name`` is that of the node table."""
    assert schema.edges is not None
    ends, unlisted = endpoints(schema, table, nodes.ids, name, trusted is not None)
    source, target = np.r_[nodes.key, hash_texts(unlisted)][ends].astype(float)
    kind = edge_types(schema, table).astype(float)
    values = dict(read_columns(table, schema.edges, trusted is not None))
    _check_dates(table, schema.edges, values, trusted)
    return further_frame({"src": source, "dst": target, "type": kind}, values, None)


def join_frame(
    join: Join, table: Table, nodes: Nodes, trusted: Trusted
) -> tuple[pl.DataFrame, int]:
    """Also returns how many of our rows match none of the table's."""
    fitting = trusted is not None
    given, ours, values = read_join(table, join, nodes.links[join.ours], fitting)
    _check_dates(table, join.columns, values, trusted)
    codes = cells.link_codes(given)
    # The rows of one key are replaced together, unless they are events in time.
    is_event = join.columns.time and not join.is_parent
    key = None if is_event else np.nan_to_num(codes, nan=-1).astype(np.int64)
    return further_frame({"ours": codes}, values, key), int((ours < 0).sum())


def _check_dates(
    table: Table, columns: Columns, values: dict[str, np.ndarray], trusted: Trusted
) -> None:
    if trusted is not None and columns.time is not None:
        time = values[columns.time]
        refuse_later_dates(table, columns, values.items(), time, trusted)


def derived_columns(history: History, rows: pl.DataFrame) -> Iterator[Feature]:
    """What the joined tables and the edges said about some rows, at their times."""
    schema, now = history.schema, rows["time"].to_numpy()
    for number, join in enumerate(schema.joins):
        keys = rows[link(join.ours)].to_numpy()
        theirs = history.frames[joined(number)].filter(among("ours", keys))
        values = _values(theirs, join.columns)
        time = values.get(join.columns.time or "")
        sides = _numbered(theirs["ours"].to_numpy(), time, keys, now)
        yield from joined_features(join, values, *sides)
    if schema.edges is None or not schema.edges.parsers:
        return
    keys = rows["key"].cast(float).to_numpy()
    for end, direction in DIRECTIONS.items():
        edges = history.edges_of(end, keys)
        sides = _numbered(edges[end].to_numpy(), edges["time"].to_numpy(), keys, now)
        values, peer = _values(edges, schema.edges), edges["peer"].to_numpy()
        for each in summarise(values, schema.edges, *sides, peer):
            yield each._replace(name=f"{each.name} {direction}")


def _values(frame: pl.DataFrame, columns: Columns) -> dict[str, np.ndarray]:
    return {name: frame[value(name)].to_numpy() for name in columns.parsers}


def _numbered(
    theirs: np.ndarray, time: np.ndarray | None, ours: np.ndarray, now: np.ndarray
) -> tuple[Keyed, Keyed]:
    keys, their_key = np.unique(theirs, return_inverse=True)
    our_key = np.where(np.isin(ours, keys), keys.searchsorted(ours), -1)
    return Keyed(their_key, time), Keyed(our_key, now)
