"""Building the graph that a schema describes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from .columns import read_columns, unused_notes
from .data import TableData
from .edges import edge_features, edge_types
from .history import EDGES, joined
from .joins import joined_features, key_numbers, read_join
from .leaks import refuse_later_dates
from .links import link_earlier_rows, link_rows, link_transfers
from .nodes import Nodes, read_nodes
from .schema import Columns, Join, Schema
from .summaries import Feature, Keyed, against_group
from .table import Table
from .timed import Trusted, edge_frame, join_frame


class Tables(NamedTuple):
    nodes: Table
    edges: Table | None
    joins: list[Table]


def build_graph(schema: Schema, tables: Tables, trusted: Trusted) -> TableData:
    """Reads the tables, and empties them.

    ``trusted`` is given only at fitting, which completes the schema on the way.
    """
    fitting, data = trusted is not None, TableData(schema=schema)
    notes, edges = list(_notes(schema, tables)), tables.edges
    nodes = read_nodes(
        schema, tables.nodes, None if schema.has_history else edges, fitting
    )
    if schema.has_history:
        notes += _keep_tables(data, nodes, tables, trusted)
    else:
        notes += _link_and_derive(data, nodes, tables, fitting)

    features, size = nodes.features, len(nodes.ids)
    names = [feature.name for feature in features]
    if fitting:
        schema.features = names
    elif schema.features != names:
        raise ValueError("The schema is damaged: its columns do not give its features")
    data.categorical = torch.tensor([f.is_category for f in features], dtype=torch.bool)
    data._sources = [feature.source for feature in features]
    data.x, data.key = _matrix(features, size), torch.from_numpy(nodes.key)
    if (nodes.group != nodes.key).any():
        data.group = torch.from_numpy(nodes.group)
    data.y = torch.from_numpy(nodes.y) if schema.label in tables.nodes else None
    data.node_time = None if nodes.time is None else torch.from_numpy(nodes.time)
    data.row, data.notes = torch.arange(size), "\n".join(notes)
    data._ids, data._links, data._words = nodes.ids, nodes.links, nodes.words
    return data


def _keep_tables(
    data: TableData, nodes: Nodes, tables: Tables, trusted: Trusted
) -> Iterator[str]:
    """Timed rows get their derived columns later, from the whole history."""
    schema, further = data.schema, {}
    if trusted is not None and nodes.time is not None:
        values = [(feature.name, feature.values) for feature in nodes.features]
        refuse_later_dates(tables.nodes, schema.nodes, values, nodes.time, trusted)
    for number, (join, table) in enumerate(
        zip(schema.joins, tables.joins, strict=True)
    ):
        further[joined(number)], alone = join_frame(join, table, nodes, trusted)
        yield _join_note(table, join, alone)
    if tables.edges is not None:
        name = tables.nodes.name
        further[EDGES] = edge_frame(schema, tables.edges, nodes, name, trusted)
    data.edge_index, data._further = torch.zeros(2, 0, dtype=torch.long), further


def _link_and_derive(
    data: TableData, nodes: Nodes, tables: Tables, fitting: bool
) -> Iterator[str]:
    """Gives the graph its edges, and adds the derived columns to the nodes' own."""
    schema, features = data.schema, nodes.features
    size, listed = len(nodes.ids), len(tables.nodes)
    if size > listed:
        # Without the columns that the others have, their scores would mean nothing.
        data.background_mask = (torch.arange(size) >= listed) & bool(features)
        fate = "get no score" if features else "are scored as unlabelled rows"
        yield f"{size - listed:,} accounts appear only in the edges, and {fate}"
    data.edge_index, data.edge_type = _edges(schema, nodes, tables.edges)

    features += _group_features(schema, nodes) if schema.derives else []
    for join, table in zip(schema.joins, tables.joins, strict=True):
        given, ours, values = read_join(table, join, nodes.links[join.ours], fitting)
        theirs = Keyed(key_numbers(given, given), None)
        del given
        features += joined_features(join, values, theirs, Keyed(ours, None))
        yield _join_note(table, join, int((ours < 0).sum()))
    if tables.edges is not None and (columns := schema.edges) is not None:
        values = dict(read_columns(tables.edges, columns, fitting))
        if values and schema.derives:
            features += edge_features(values, columns, nodes.ends, np.arange(size))
        if columns.time is not None:  # Links have none.
            undated = np.full(data.num_edges - len(tables.edges), np.nan)
            data.edge_time = torch.from_numpy(np.r_[values[columns.time], undated])


def _join_note(table: Table, join: Join, alone: int) -> str:
    how = "looked up" if join.is_parent else "summarised"
    return f"{table.name} is {how}; {alone:,} rows match none of its rows"


def _edges(schema: Schema, nodes: Nodes, table: Table | None) -> tuple[Tensor, Tensor]:
    """The ends and the types of the table's edges, and then of the links."""
    by = [nodes.key] if nodes.time is None else [nodes.key, nodes.time]
    order, ends = torch.from_numpy(np.lexsort(by)), torch.from_numpy(nodes.ends)
    link = link_rows if nodes.time is None else link_earlier_rows
    parts = [link(torch.from_numpy(_groups(nodes, n)), order) for n in schema.link]
    if schema.scores_edges:
        parts[:0] = link_transfers(ends, order)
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
    columns, found = schema.nodes, []
    amounts = {f.name: f.values for f in nodes.features if f.name in columns.amounts}
    for name in schema.link:
        parts = against_group(amounts, _groups(nodes, name))
        found += [part._replace(name=f"{part.name} of same {name}") for part in parts]
    if schema.scores_edges:
        for end, name in zip(nodes.ends, (schema.src, schema.dst), strict=True):
            parts = edge_features(amounts, columns, nodes.ends, end)
            parts += against_group(amounts, end)[1:]
            found += [part._replace(name=f"{part.name} by {name}") for part in parts]
    return found


def _notes(schema: Schema, tables: Tables) -> Iterator[str]:
    ends, roles = [schema.src, schema.dst], [schema.id, schema.label, *schema.entities]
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
        if not schema.has_history:
            continue
        if columns.time:
            yield f"A row of {table.name} counts from its {columns.time!r} onwards"
        elif table is tables.edges:
            yield f"{table.name} has no times, so an edge counts once both ends exist"
        else:
            yield f"{table.name} has no times, so all its rows count from the start"


def _matrix(features: list[Feature], size: int) -> Tensor:
    """Takes the columns out of the list one by one, so that none is held twice."""
    x = np.empty((len(features), size))
    while features:
        column = features.pop().values
        x[len(features)] = column
    return torch.from_numpy(x).t()
