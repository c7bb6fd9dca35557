"""The nodes of a graph: their ids, labels, times and own columns."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ..hashing import hash_texts, mix
from . import cells
from .columns import read_columns
from .edges import endpoints
from .schema import Schema
from .summaries import Feature
from .table import Table


class Nodes(NamedTuple):
    """The rows of the node table, and then the accounts that only the edges name."""

    ids: pl.Series
    key: np.ndarray  # a hash that does not depend on the order of the rows
    y: np.ndarray
    time: np.ndarray | None
    features: list[Feature]
    links: dict[str, pl.Series]  # the values by which rows are linked or joined
    ends: np.ndarray  # [2, E] nodes; if the nodes are edges, [2, N] accounts


def read_nodes(
    schema: Schema, table: Table, edges: Table | None, fitting: bool
) -> Nodes:
    ids, ends, identity = _ids(schema, table), np.zeros((2, 0), np.int64), []
    if schema.scores_edges:
        ends, accounts = endpoints(schema, table, ids[:0], table.name, fitting)
        identity = list(hash_texts(accounts)[ends])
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
    features, time = _own_features(schema, table, len(ids), fitting)
    if schema.id is not None:
        key = hash_texts(cells.whole(ids))
    else:
        identity += [cells.codes(values).to_numpy() for values in links.values()]
        key = _content_key([*(each.values for each in features), time, *identity], y)
    return Nodes(ids, key, y, time, features, links, ends)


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
    features, time = [], None
    for name, values in read_columns(nodes, schema.nodes, fitting):
        column = np.full(size, np.nan)
        column[: len(values)] = values
        if name == schema.nodes.time:
            problem = "is no time, and every row needs one"
            nodes.refuse(name, pl.Series(~np.isfinite(values)), problem)
            time = np.nan_to_num(column, nan=values.min())
        else:
            is_category = schema.nodes.parsers[name].kind == "category"
            features.append(Feature(name, column, is_category))
    return sorted(features, key=lambda feature: feature.name), time


def _content_key(columns: list[np.ndarray | None], y: np.ndarray) -> np.ndarray:
    """The number of a row identifies nothing, so its values take the id's place."""
    key = np.zeros(len(y), np.int64)
    for column in columns:
        if column is not None:  # One pattern of bits for both zeros, and for NaN.
            key = mix(
                key, np.where(np.isnan(column), np.pi, column + 0.0).view(np.int64)
            )
    # Copies of a row are told apart by a count, in an order that no file changes.
    order = np.lexsort([y, key])
    copy = np.arange(len(key)) - key[order].searchsorted(key[order])
    key[order] = mix(key[order], copy)
    return key
