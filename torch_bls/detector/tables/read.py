"""A table of nodes and a table of edges as one graph."""

from collections.abc import Sequence

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from . import cells
from .links import link_rows
from .schema import Schema
from .table import Source, Table, normalise

MIN_PER_CLASS = 20
_UNNAMED_RELATION = "edges"


def read_tables(
    nodes: Source,
    edges: Source | None = None,
    *,
    link: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    id: str = "id",
    label: str = "label",
    time: str | None = None,
    src: str = "src",
    dst: str = "dst",
    relation: str | None = None,
    edge_time: str | None = None,
    schema: Schema | None = None,
) -> Data:
    """Reads CSV files, Parquet files, or Polars or pandas data frames.

    Args:
        nodes: One row for each node. Columns without another role are features.
        edges: One row for each edge.
        link: Node columns that connect the rows with the same value.
        ignore: Node columns to leave out.
        categorical: Node columns to read as categories, even if they hold numbers.
        id: The column of node ids.
        label: The column of labels: 1, 0, or blank for unknown.
        time: The column of node times; by default ``time``, if there is one.
        src: The column of an edge's source.
        dst: The column of an edge's target.
        relation: The column of edge types; by default ``relation``, if there is one.
        edge_time: The column of edge times; by default ``time``, if there is one.
        schema: To read tables for scoring, the detector's ``schema``. It takes the
            place of all options but ``ignore``, and labels become optional.

    Returns:
        A graph for :class:`~torch_bls.BLSDetector`. Its nodes are in the order of
        the rows, and ``ids`` holds their ids as a Polars series of text.

    Raises:
        ValueError: For a mistake in a table, with its file, column and row.
    """
    if schema is not None:
        id, src = schema.id, schema.src
    node_table = Table(nodes, "nodes", normalise(id))
    edge_table = None if edges is None else Table(edges, "edges", normalise(src))
    if not len(node_table):
        raise ValueError(f"{node_table.name} has no rows")
    if schema is None:
        schema = Schema(
            id=normalise(id),
            label=normalise(label),
            time=_optional(node_table, time, "time"),
            src=normalise(src),
            dst=normalise(dst),
            relation=_optional(edge_table, relation, "relation"),
            edge_time=_optional(edge_table, edge_time, "time"),
            has_edges=edge_table is not None,
            link=_names(link),
            ignore=_names(ignore),
            kinds={},
            relations=[],
        )
        schema = _complete(schema, node_table, edge_table, _names(categorical))
        data = _graph(schema, node_table, edge_table)
        _check_enough_labels(node_table, schema.label, data.y)
        return data
    _check_columns(schema, node_table, edge_table, _names(ignore))
    return _graph(schema, node_table, edge_table)


def _names(names: Sequence[str]) -> list[str]:
    return sorted(
        set(map(normalise, names.split(",") if isinstance(names, str) else names))
    )


def _optional(table: Table | None, name: str | None, default: str) -> str | None:
    if table is None or (name is None and default not in table.columns):
        return None
    return table.column(normalise(name or default)).name


def _complete(
    schema: Schema, nodes: Table, edges: Table | None, categorical: list[str]
) -> Schema:
    """Finds the kind of each column, and the relations."""
    if edges is None and not schema.link:
        raise ValueError("A graph needs a table of edges, or columns to link rows by")
    for name in (schema.label, *schema.link, *schema.ignore, *categorical):
        nodes.column(name)
    if schema.label in (*schema.link, schema.id, schema.time):
        nodes.fail(schema.label, "the labels cannot also be ids, times or links")
    if schema.time in schema.ignore:
        schema = schema._replace(time=None)

    kinds = {}
    for name in sorted(
        nodes.columns.keys() - {schema.id, schema.label, *schema.ignore}
    ):
        if name == schema.time:
            kinds[name] = _time_kind(nodes, name)
        elif name in categorical or name in schema.link:
            kinds[name] = "category"
        else:
            kinds[name] = cells.kind_of(nodes, name)
    relations = [] if edges is None else sorted(_relations(schema, edges).unique())
    return schema._replace(
        kinds=kinds, relations=[*relations, *map(_linked, schema.link)]
    )


def _linked(name: str) -> str:
    return f"same {name}"


def _time_kind(table: Table, name: str) -> str:
    kind = cells.kind_of(table, name)
    if kind == "category":
        table.refuse(name, table.column(name).is_not_null(), "is no date or number")
    return kind


def _relations(schema: Schema, edges: Table) -> pl.Series:
    if schema.relation is None:
        return pl.repeat(_UNNAMED_RELATION, len(edges), dtype=pl.String, eager=True)
    return cells.levels(edges, schema.relation).fill_null(_UNNAMED_RELATION)


def _check_columns(
    schema: Schema, nodes: Table, edges: Table | None, ignore: list[str]
) -> None:
    if schema.has_edges != (edges is not None):
        had = "with" if schema.has_edges else "without"
        raise ValueError(f"The detector was fitted {had} a table of edges; score it so")
    for name in (*schema.kinds, *schema.link):
        if name not in nodes.columns:
            nodes.fail(name, "the detector was fitted with it, but it is missing")
    expected = {schema.id, schema.label, *schema.kinds, *schema.ignore, *ignore}
    for name in sorted(nodes.columns.keys() - expected):
        nodes.fail(name, "the detector was fitted without it. Remove or ignore it.")


def _check_enough_labels(nodes: Table, name: str, y: Tensor) -> None:
    frauds, benign = int((y == 1).sum()), int((y == 0).sum())
    if min(frauds, benign) < MIN_PER_CLASS:
        nodes.fail(
            name,
            f"{frauds} frauds and {benign} benign rows are too few. Fitting needs "
            f"{MIN_PER_CLASS} of each.",
        )


def _graph(schema: Schema, nodes: Table, edges: Table | None) -> Data:
    ids = cells.text(nodes, schema.id)
    nodes.refuse(schema.id, ids.is_null(), "is no id")
    nodes.refuse(schema.id, ~ids.is_first_distinct(), "is the id of an earlier row too")
    values = cells.values(nodes, schema.kinds)
    x = torch.empty(len(nodes), len(schema.features), dtype=torch.float64)
    for number, name in enumerate(schema.features):
        x[:, number] = _tensor(values[name])
    is_category = [schema.kinds[name] == "category" for name in schema.features]
    data = Data(x=x, ids=ids, key=_tensor(cells.codes(ids)), schema=schema)
    data.categorical = torch.tensor(is_category, dtype=torch.bool)
    if schema.label in nodes.columns:
        data.y = _tensor(cells.labels(nodes, schema.label))

    order = data.key.argsort()  # The order of the rows may give the label away.
    if schema.time is not None:
        is_time = values[schema.time].is_finite().fill_null(False)
        nodes.refuse(schema.time, ~is_time, "is no time, and every row needs one")
        data.node_time = _tensor(values[schema.time])
        order = order[data.node_time[order].argsort(stable=True)]

    parts = [link_rows(cells.present(nodes, name), order) for name in schema.link]
    first = len(schema.relations) - len(parts)
    types = [torch.full_like(part[0], kind) for kind, part in enumerate(parts, first)]
    if edges is not None:
        parts.insert(0, _endpoints(schema, edges, ids, nodes.name))
        types.insert(0, _edge_types(schema, edges, schema.relations[:first]))
    data.edge_index, data.edge_type = torch.cat(parts, dim=1), torch.cat(types)
    if edges is not None and (name := schema.edge_time or ""):
        time = _tensor(cells.values(edges, {name: _time_kind(edges, name)})[name])
        data.edge_time = time.new_full(data.edge_type.shape, torch.nan)
        data.edge_time[: len(time)] = time
    return data


def _endpoints(schema: Schema, edges: Table, ids: pl.Series, nodes: str) -> Tensor:
    ends = []
    for name in (schema.src, schema.dst):
        index = _positions(cells.text(edges, name), ids)
        edges.refuse(name, index.is_null(), f"is not an id in {nodes}")
        ends.append(_tensor(index))
    return torch.stack(ends)


def _edge_types(schema: Schema, edges: Table, known: list[str]) -> Tensor:
    index = _positions(_relations(schema, edges), pl.Series(known, dtype=pl.String))
    problem = "is a relation that the detector was not fitted on"
    edges.refuse(schema.relation or schema.src, index.is_null(), problem)
    return _tensor(index)


def _positions(column: pl.Series, among: pl.Series) -> pl.Series:
    numbers = pl.int_range(len(among), eager=True)
    return column.replace_strict(among, numbers, default=None, return_dtype=pl.Int64)


def _tensor(column: pl.Series) -> Tensor:
    return torch.from_numpy(column.to_numpy(writable=True))
