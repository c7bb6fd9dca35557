"""Building the graph that a schema describes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..hashing import hash_texts, mix
from . import cells
from .columns import read_columns, unused_notes
from .edges import edge_features, edge_types, endpoints
from .joins import joined_features
from .links import link_earlier_rows, link_rows, link_transfers
from .schema import Schema
from .summaries import Feature, Keyed, against_group
from .table import Table


class TableData(Data):
    """A graph whose ``ids`` follow its nodes through ``subgraph`` and loaders."""

    @property
    def ids(self) -> pl.Series:
        return self._ids.gather(self.row.cpu().numpy())


class Tables(NamedTuple):
    nodes: Table
    edges: Table | None
    joins: list[Table]


def build_graph(schema: Schema, tables: Tables, fitting: bool) -> TableData:
    """Reads the tables, and empties them. Fitting completes the schema on the way."""
    nodes, edges, _ = tables
    notes = list(_unused(schema, tables))
    ids, listed = _ids(schema, nodes), len(nodes)
    data = TableData(schema=schema)
    y = np.full(listed, -1)
    if has_labels := schema.label in nodes:
        y = cells.labels(nodes, schema.label, schema.label_values).to_numpy()
    keys = {n: cells.link_values(nodes, n) for n in _key_columns(schema) - {schema.id}}

    ends, names = np.zeros((2, 0), np.int64), []
    if schema.scores_edges:
        ends, accounts = endpoints(schema, nodes, ids[:0], nodes.name, fitting)
        names = list(hash_texts(accounts)[ends])
    elif edges is not None:
        types = edge_types(schema, edges)
        ends, unlisted = endpoints(schema, edges, ids, nodes.name, fitting)
        ids = pl.concat([ids, unlisted])
    size = len(ids)
    keys = {n: key.extend_constant(None, size - listed) for n, key in keys.items()}
    if schema.id is not None and schema.id in _key_columns(schema):
        keys[schema.id] = cells.whole(cells.present(ids))
    own, time = _own_features(schema, nodes, size, fitting)
    if size > listed:
        # Without the columns that the others have, their scores would mean nothing.
        data.background_mask = (torch.arange(size) >= listed) & bool(own)
        fate = "get no score" if own else "are scored as unlabelled rows"
        notes.append(f"{size - listed:,} accounts appear only in the edges, and {fate}")

    y = np.r_[y, np.full(size - listed, -1)]
    key = (
        hash_texts(cells.whole(ids)) if schema.id else _content_key(own, time, names, y)
    )
    order = torch.from_numpy(np.lexsort([key] if time is None else [key, time]))
    groups = {name: _groups(keys[name]) for name in schema.link}
    link = link_earlier_rows if schema.links_forward else link_rows
    parts = [link(torch.from_numpy(group), order) for group in groups.values()]
    numbers = {f.name: f.values for f in own if f.name in schema.nodes.amounts}
    features, own = own, []

    for join, table in zip(schema.joins, tables.joins, strict=True):
        found, unmatched = joined_features(table, join, keys[join.ours], time, fitting)
        features += found
        how = "looked up" if join.is_parent else "summarised"
        notes.append(
            f"{table.name} is {how}; {unmatched:,} rows match none of its rows"
        )
    for name, group in groups.items() if schema.derives else ():
        found = against_group(numbers, Keyed(group, time))
        features += [f._replace(name=f"{f.name} of same {name}") for f in found]
    if schema.scores_edges:
        features += _transfer_features(schema, numbers, ends, time)
        parts[:0] = link_transfers(torch.from_numpy(ends), order, schema.links_forward)
    del numbers
    first = len(schema.relations) - len(parts)
    kinds = [torch.full_like(part[0], kind) for kind, part in enumerate(parts, first)]
    if edges is not None and schema.edges is not None:
        parts.insert(0, torch.from_numpy(ends))
        kinds.insert(0, torch.from_numpy(np.require(types, requirements="W")))
        values = dict(read_columns(edges, schema.edges, fitting))
        if values and schema.derives:
            every = Keyed(np.arange(size), time)
            features += edge_features(values, schema.edges, ends, every)
        if schema.edges.time is not None:
            undated = np.full(sum(map(len, kinds[1:])), np.nan)
            data.edge_time = torch.from_numpy(np.r_[values[schema.edges.time], undated])

    if fitting:
        schema.features = [feature.name for feature in features]
    data.categorical = torch.tensor([f.is_category for f in features], dtype=torch.bool)
    data.x = _matrix(features, size)
    data.edge_index, data.edge_type = _joined(parts, (2, 0)), _joined(kinds, (0,))
    data.key, data.row, data._ids = torch.from_numpy(key), torch.arange(size), ids
    data.y = torch.from_numpy(y) if has_labels else None
    data.node_time = None if time is None else torch.from_numpy(time)
    data.notes = "\n".join(notes)
    return data


def _unused(schema: Schema, tables: Tables) -> Iterator[str]:
    ends = [schema.src, schema.dst]
    roles = [
        schema.id,
        schema.label,
        *_key_columns(schema),
        *ends * schema.scores_edges,
    ]
    if schema.id is None:
        yield (
            f"{tables.nodes.name} has no column 'id', so its rows are numbered from 1. "
            "Name another with --id."
        )
    yield from unused_notes(tables.nodes, schema.nodes, roles)
    if tables.edges is not None and schema.edges is not None:
        yield from unused_notes(tables.edges, schema.edges, [*ends, schema.relation])
    for join, table in zip(schema.joins, tables.joins, strict=True):
        yield from unused_notes(table, join.columns, [join.theirs])


def _key_columns(schema: Schema) -> set[str]:
    return {*schema.link, *(join.ours for join in schema.joins)}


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
            features.append(Feature(name, column, schema.kinds[name] == "category"))
        nodes.release(name)
    return sorted(features, key=lambda feature: feature.name), time


def _content_key(
    own: list[Feature], time: np.ndarray | None, ends: list[np.ndarray], y: np.ndarray
) -> np.ndarray:
    """The number of a row identifies nothing, so its values take the id's place."""
    key = np.zeros(len(y), np.int64)
    for column in (*(feature.values for feature in own), time, *ends):
        if column is not None:  # One pattern of bits for both zeros, and for NaN.
            key = mix(
                key, np.where(np.isnan(column), np.pi, column + 0.0).view(np.int64)
            )
    # Copies of a row are told apart by a count, in an order that no file changes.
    order = np.lexsort([y, key])
    copy = np.arange(len(key)) - key[order].searchsorted(key[order])
    key[order] = mix(key[order], copy)
    return key


def _groups(values: pl.Series) -> np.ndarray:
    ranks = values.rank("dense").cast(pl.Int64) - 1
    return ranks.fill_null(-1).to_numpy(writable=True)


def _transfer_features(
    schema: Schema,
    amounts: dict[str, np.ndarray],
    ends: np.ndarray,
    time: np.ndarray | None,
) -> list[Feature]:
    """What the sender and the receiver of each transfer have sent and received."""
    columns = schema.nodes
    values = amounts if time is None else amounts | {columns.time or "": time}
    found = []
    for end, name in zip(ends, (schema.src, schema.dst), strict=True):
        parts = edge_features(values, columns, ends, Keyed(end, time))
        parts += against_group(amounts, Keyed(end, time))[1:]
        found += [part._replace(name=f"{part.name} by {name}") for part in parts]
    return found


def _matrix(features: list[Feature], size: int) -> Tensor:
    """Takes the columns out of the list one by one, so that none is held twice."""
    x = np.empty((len(features), size))
    while features:
        column = features.pop().values
        x[len(features)] = column
    return torch.from_numpy(x).t()


def _joined(parts: list[Tensor], empty: tuple[int, ...]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([torch.zeros(empty, dtype=torch.long), *parts], dim=-1)
