"""The nodes of a graph: their ids, labels, times and own columns."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ..hashing import hash_rows, hash_texts, number_copies
from . import cells
from .columns import read_columns
from .copies import copy_groups
from .edges import endpoints
from .schema import Schema
from .spans import DAY
from .summaries import Feature
from .table import Table
from .times import seconds_of_day


class Nodes(NamedTuple):
    """The rows of the node table, and then the accounts that only the edges name."""

    ids: pl.Series
    key: np.ndarray  # a hash that does not depend on the order of the rows
    group: np.ndarray  # the same, but shared by the copies of a row
    y: np.ndarray
    time: np.ndarray | None
    features: list[Feature]
    links: dict[str, pl.Series]  # the values by which rows are linked or joined
    words: dict[str, pl.Series]  # the distinct values of the other categories
    ends: np.ndarray  # [2, E] nodes; if the nodes are edges, [2, N] accounts


def read_nodes(
    schema: Schema, table: Table, edges: Table | None, fitting: bool
) -> Nodes:
    ids, ends, accounts = _ids(schema, table), np.zeros((2, 0), np.int64), None
    if schema.scores_edges:
        ends, accounts = endpoints(schema, table, ids[:0], table.name, fitting)
    elif edges is not None:
        ends, unlisted = endpoints(schema, edges, ids, table.name, fitting)
        ids = pl.concat([ids, unlisted])

    y = np.full(len(ids), -1)
    if schema.label in table:
        y[: len(table)] = cells.labels(
            table, schema.label, schema.label_values
        ).to_numpy()
    links = {
        name: cells.whole(cells.present(ids))
        if name == schema.id
        else cells.link_values(table, name).extend_constant(None, len(ids) - len(table))
        for name in schema.key_columns
    }
    words = _words(schema, table)
    features, time = _own_features(schema, table, len(ids), fitting)
    content = [each.values for each in features] + ([] if time is None else [time])
    if accounts is not None:
        content += list(hash_texts(accounts)[ends].astype(float))
    if schema.id is not None:
        key = hash_texts(cells.whole(ids))
    else:  # The number of a row identifies nothing, so its values take the id's place.
        codes = [cells.codes(values).to_numpy() for values in links.values()]
        key = number_copies(hash_rows([*content, *codes], len(y)), y)
    if accounts is not None:
        links |= {schema.src: accounts[ends[0]], schema.dst: accounts[ends[1]]}
    # Copies in time share their moment, and so their side of any split.
    group = (
        key if schema.nodes.time or not schema.derives else copy_groups(content, key)
    )
    return Nodes(ids, key, group, y, time, features, links, words, ends)


def _ids(schema: Schema, nodes: Table) -> pl.Series:
    if schema.id is None:
        return pl.int_range(1, len(nodes) + 1, eager=True).cast(pl.String).alias("id")
    ids = cells.identifiers(nodes, schema.id)
    nodes.refuse(schema.id, ids.is_null(), "is no id")
    if ids.n_unique() < len(ids):
        nodes.refuse(
            schema.id, ~ids.is_first_distinct(), "is the id of an earlier row too"
        )
    nodes.release(schema.id)
    return ids.alias("id")


def _own_features(
    schema: Schema, nodes: Table, size: int, fitting: bool
) -> tuple[list[Feature], np.ndarray | None]:
    """The nodes' columns by name, and their times. Unlisted accounts have no values."""
    columns, features, parts = schema.nodes, [], []
    for name, values in read_columns(nodes, columns, fitting):
        kind = columns.parsers[name].kind
        if name in (columns.time, columns.clock):
            problem = "is no time, and every row needs one"
            nodes.refuse(name, pl.Series(~np.isfinite(values)), problem)
            if name == columns.clock:
                values = seconds_of_day(nodes, name, kind, values)
            elif columns.clock:
                problem = "has a time of day already, so name this column alone"
                nodes.refuse(name, pl.Series(values % DAY != 0), problem)
            parts.append(values)
        else:
            column = np.full(size, np.nan)
            column[: len(values)] = values
            features.append(Feature(name, column, kind == "category", name))
    time = None
    if parts:
        time = np.sum(parts, axis=0)
        time = np.r_[time, np.full(size - len(time), time.min())]
    return sorted(features, key=lambda feature: feature.name), time


def _words(schema: Schema, table: Table) -> dict[str, pl.Series]:
    """The distinct cells of the categories, to name them in reasons."""
    return {
        name: cells.map_text(table, name, pl.Series.unique).unique()
        for name, kind in schema.kinds.items()
        if kind == "category" and name in table and name not in schema.entities
    }
