"""Building the graph that a schema describes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from .columns import read_columns, unused_notes
from .edges import edge_features, edge_types
from .joins import joined_features
from .links import link_earlier_rows, link_rows, link_transfers
from .nodes import Nodes, read_nodes
from .schema import Columns, Schema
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
    notes, data = list(_notes(schema, tables)), TableData(schema=schema)
    nodes = read_nodes(schema, tables.nodes, tables.edges, fitting)
    size, listed, features = len(nodes.ids), len(tables.nodes), nodes.features
    if size > listed:
        # Without the columns that the others have, their scores would mean nothing.
        data.background_mask = (torch.arange(size) >= listed) & bool(features)
        fate = "get no score" if features else "are scored as unlabelled rows"
        notes.append(f"{size - listed:,} accounts appear only in the edges, and {fate}")
    data.edge_index, data.edge_type = _edges(schema, nodes, tables.edges)

    features += _group_features(schema, nodes) if schema.derives else []
    for join, table in zip(schema.joins, tables.joins, strict=True):
        keys = nodes.links[join.ours]
        found, alone = joined_features(table, join, keys, nodes.time, fitting)
        features += found
        how = "looked up" if join.is_parent else "summarised"
        notes.append(f"{table.name} is {how}; {alone:,} rows match none of its rows")
    if tables.edges is not None and (columns := schema.edges) is not None:
        values = dict(read_columns(tables.edges, columns, fitting))
        if values and schema.derives:
            every = Keyed(np.arange(size), nodes.time)
            features += edge_features(values, columns, nodes.ends, every)
        if columns.time is not None:  # Links have none.
            undated = np.full(data.num_edges - len(tables.edges), np.nan)
            data.edge_time = torch.from_numpy(np.r_[values[columns.time], undated])
        del values

    names = [feature.name for feature in features]
    if fitting:
        schema.features = names
    elif schema.features != names:
        raise ValueError("The schema is damaged: its columns do not give its features")
    data.categorical = torch.tensor([f.is_category for f in features], dtype=torch.bool)
    data.x, data.key = _matrix(features, size), torch.from_numpy(nodes.key)
    data.y = torch.from_numpy(nodes.y) if schema.label in tables.nodes else None
    data.node_time = None if nodes.time is None else torch.from_numpy(nodes.time)
    data.row, data._ids, data.notes = torch.arange(size), nodes.ids, "\n".join(notes)
    return data


def _edges(schema: Schema, nodes: Nodes, table: Table | None) -> tuple[Tensor, Tensor]:
    """The ends and the types of the table's edges, and then of the links."""
    by = [nodes.key] if nodes.time is None else [nodes.key, nodes.time]
    order, ends = torch.from_numpy(np.lexsort(by)), torch.from_numpy(nodes.ends)
    link = link_earlier_rows if schema.links_forward else link_rows
    parts = [link(torch.from_numpy(_groups(nodes, n)), order) for n in schema.link]
    if schema.scores_edges:
        parts[:0] = link_transfers(ends, order, schema.links_forward)
    first = len(schema.relations) - len(parts)
    types = [torch.full_like(part[0], kind) for kind, part in enumerate(parts, first)]
    if table is not None:
        parts.insert(0, ends)
        types.insert(0, torch.from_numpy(edge_types(schema, table)))
    if len(parts) == 1:
        return parts[0], types[0]
    return torch.cat([ends[:, :0], *parts], dim=1), torch.cat([ends[0, :0], *types])


def _groups(nodes: Nodes, name: str) -> np.ndarray:
    ranks = nodes.links[name].rank("dense").cast(pl.Int64) - 1
    return ranks.fill_null(-1).to_numpy(writable=True)


def _group_features(schema: Schema, nodes: Nodes) -> list[Feature]:
    """Each row against its links' groups, and a transfer against its two accounts."""
    columns, time, found = schema.nodes, nodes.time, []
    amounts = {f.name: f.values for f in nodes.features if f.name in columns.amounts}
    for name in schema.link:
        parts = against_group(amounts, Keyed(_groups(nodes, name), time))
        found += [part._replace(name=f"{part.name} of same {name}") for part in parts]
    if schema.scores_edges:
        values = amounts if time is None else amounts | {columns.time or "": time}
        for end, name in zip(nodes.ends, (schema.src, schema.dst), strict=True):
            parts = edge_features(values, columns, nodes.ends, Keyed(end, time))
            parts += against_group(amounts, Keyed(end, time))[1:]
            found += [part._replace(name=f"{part.name} by {name}") for part in parts]
    return found


def _notes(schema: Schema, tables: Tables) -> Iterator[str]:
    ends = [schema.src, schema.dst]
    roles = [
        schema.id,
        schema.label,
        *schema.key_columns,
        *ends * schema.scores_edges,
    ]
    if schema.id is None:
        yield (
            f"{tables.nodes.name} has no column 'id', so its rows are numbered from 1. "
            "Name another with --id."
        )
    yield from unused_notes(tables.nodes, schema.nodes, roles)
    others: list[tuple[Table, Columns, list[str | None]]] = [
        (table, join.columns, [join.theirs])
        for join, table in zip(schema.joins, tables.joins, strict=True)
    ]
    if tables.edges is not None and schema.edges is not None:
        others.insert(0, (tables.edges, schema.edges, [*ends, schema.relation]))
    for table, columns, roles in others:
        yield from unused_notes(table, columns, roles)
        if schema.nodes.time and columns.parsers and schema.derives:
            yield (
                f"A row of {table.name} counts from its {columns.time!r} onwards"
                if columns.time
                else f"{table.name} has no times, so all its rows count from the start"
            )


def _matrix(features: list[Feature], size: int) -> Tensor:
    """Takes the columns out of the list one by one, so that none is held twice."""
    x = np.empty((len(features), size))
    while features:
        column = features.pop().values
        x[len(features)] = column
    return torch.from_numpy(x).t()
