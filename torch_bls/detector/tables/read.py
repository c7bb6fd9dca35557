"""A fraud team's tables as one graph."""

from collections.abc import Sequence

import polars as pl
from torch_geometric.data import Data

from . import cells
from .columns import choose_columns, choose_levels
from .edges import relation_names
from .graph import Tables, build_graph
from .joins import JoinSource, date_rows, fit_join, join_keys
from .schema import Columns, LabelValues, Schema
from .sheet import normalise
from .sources import Source
from .table import Table

MIN_PER_CLASS = 20

Values = str | int | Sequence[str | int]


def read_tables(
    nodes: Source | None = None,
    edges: Source | None = None,
    *,
    join: Sequence[JoinSource] = (),
    link: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    id: str | None = None,
    label: str = "label",
    fraud: Values = (),
    benign: Values = (),
    unknown: Values = (),
    time: str | None = None,
    src: str = "src",
    dst: str = "dst",
    relation: str | None = None,
    edge_time: str | None = None,
    schema: Schema | None = None,
) -> Data:
    """Reads CSV, xlsx or Parquet files, or Polars or pandas data frames.

    Each table may also be a list of these, a folder or a zip archive.

    Args:
        nodes: One row for each node. Columns without another role are features.
        edges: One row for each edge. Its further columns are summarised for each
            node. Without ``nodes``, the edges are scored, and hold the labels.
        join: Pairs of a further table and ``"THEIRS=OURS"``: a column of it and one
            of the nodes, or one name if they agree, as in
            ``join=[("lines.csv", "order_id=id")]``.
        link: Node columns that connect the rows with the same value.
        ignore: Columns of any table to leave out.
        categorical: Columns of any table to read as categories, whatever they hold.
        id: The column of node ids; by default ``id``, or else the rows' numbers.
        label: The column of labels: 1, 0, or blank for unknown.
        fraud: The label values that mean fraud, in place of 1.
        benign: The label values that mean benign, in place of 0.
        unknown: Further label values that mean unknown.
        time: The column of node times; by default ``time``, if there is one.
        src: The column of an edge's source.
        dst: The column of an edge's target.
        relation: The column of edge types; by default ``relation``, if there is one.
        edge_time: The column of edge times; by default ``time``, if there is one.
        schema: To read tables for scoring, the detector's ``schema``. It takes the
            place of all options but ``join`` and ``ignore``, and labels are optional.

    Returns:
        A graph for :class:`~torch_bls.BLSDetector`. Its nodes are the rows in their
        order, and then the accounts that only the edges name. ``ids`` holds their
        ids as a Polars series of text, ``schema.features`` names the columns of
        ``x``, and the text ``notes`` lists what was not used, and why.

    Raises:
        ValueError: For a mistake in a table, with its file, column and row.
    """
    if nodes is None and edges is None:
        raise ValueError("Give a table of nodes, a table of edges, or both")
    joins = join_keys(join)
    if schema is not None:
        tables = _open(schema, nodes, edges, joins, _names(ignore))
        _check_columns(schema, tables.nodes, _names(ignore))
        return build_graph(schema, tables, fitting=False)

    time = time or (edge_time if nodes is None else None)
    schema = Schema(
        id=id and normalise(id),
        label=normalise(label),
        label_values=_label_values(fraud, benign, unknown),
        src=normalise(src),
        dst=normalise(dst),
        relation=relation and normalise(relation),
        link=_names(link),
        nodes=Columns({}),
        edges=None if nodes is None or edges is None else Columns({}),
        scores_edges=nodes is None,
    )
    options = _names(ignore), _names(categorical)
    times = time and normalise(time), edge_time and normalise(edge_time)
    named = [*options[0], *options[1], *filter(None, times)]
    tables = _open(schema, nodes, edges, joins, named, fitting=True)
    _complete(schema, tables, [keys[:2] for keys in joins], *times, *options)
    data = build_graph(schema, tables, fitting=True)
    _check_labels(schema, tables.nodes, data)
    return data


def _names(names: Sequence[str]) -> list[str]:
    return sorted(
        set(map(normalise, names.split(",") if isinstance(names, str) else names))
    )


def _label_values(*given: Values) -> LabelValues:
    lists = []
    for values in given:
        values = values.split(",") if isinstance(values, str) else values
        words = map(str, values if isinstance(values, Sequence) else [values])
        spelt = cells.label_spelling(
            pl.Series([w.strip() for w in words], dtype=pl.String)
        )
        lists.append(sorted(set(spelt)))
    every = [value for values in lists for value in values]
    if twice := [value for value in every if every.count(value) > 1]:
        raise ValueError(f"The label value {twice[0]!r} is given two meanings")
    return LabelValues(*lists)


def _open(
    schema: Schema,
    nodes: Source | None,
    edges: Source | None,
    joins: list[tuple[str, str, Source]],
    named: list[str],
    fitting: bool = False,
) -> Tables:
    """``named`` are the further columns that the user has mentioned."""
    for role, given, needed in (
        ("nodes", nodes, not schema.scores_edges),
        ("edges", edges, schema.scores_edges or schema.edges is not None),
    ):
        if needed != (given is not None):
            had = "with" if needed else "without"
            raise ValueError(
                f"The detector was fitted {had} a table of {role}; score it so"
            )
    fitted = [(join.theirs, join.ours) for join in schema.joins]
    if not fitting and fitted != [keys[:2] for keys in joins]:
        had = ", ".join(map("=".join, fitted)) or "none"
        raise ValueError(f"Join the same tables as at fitting (there: {had})")

    ends, named = [schema.src, schema.dst], [*named, "time"]
    wanted = [schema.id or "id", *schema.link, *schema.nodes.parsers, *named]
    wanted.insert(0 if fitting else len(wanted), schema.label)
    wanted += [ours for _, ours, _ in joins]
    if schema.scores_edges:
        rows, edges = Table(edges, "edges", ends + wanted), None
    else:
        rows = Table(nodes, "nodes", wanted)
    if not len(rows):
        raise ValueError(f"{rows.name} has no rows")
    ends += [schema.relation or "relation", *named]
    return Tables(
        rows,
        None if edges is None else Table(edges, "edges", ends),
        [Table(source, "joined", [theirs, *named]) for theirs, _, source in joins],
    )


def _optional(table: Table, name: str | None, default: str) -> str | None:
    if name is not None:
        table.require(name)
    return name or (default if default in table else None)


def _complete(
    schema: Schema,
    tables: Tables,
    joins: list[tuple[str, str]],
    time: str | None,
    edge_time: str | None,
    ignore: list[str],
    categorical: list[str],
) -> None:
    """Finds the role or the kind of every column, and the relations."""
    nodes, edges, _ = tables
    _check_names(schema, tables, joins, [*ignore, *categorical])
    schema.id, time = _optional(nodes, schema.id, "id"), _optional(nodes, time, "time")
    keys = [*schema.link, *(ours for _, ours in joins)]
    if schema.label in (*keys, schema.id, time):
        nodes.fail(schema.label, "the labels cannot also be ids, times or links")
    ends = [schema.src, schema.dst]
    schema.nodes = choose_columns(
        nodes,
        roles=[schema.id, schema.label, *ends * schema.scores_edges],
        time=time,
        ignore=ignore,
        categorical=[*categorical, *keys],
    )
    if schema.scores_edges:
        src, dst = ends
        schema.relations = [
            f"same {src}",
            f"same {dst}",
            f"into {src}",
            f"out of {dst}",
        ]
    if edges is not None:
        schema.relation = _optional(edges, schema.relation, "relation")
        schema.edges = choose_columns(
            edges,
            roles=[*ends, schema.relation],
            time=_optional(edges, edge_time, "time"),
            ignore=ignore,
            categorical=categorical,
            label=schema.label,
        )
        choose_levels(edges, schema.edges)
        date_rows(edges, schema.edges, schema.nodes)
        schema.relations = relation_names(schema, edges).to_list()
    schema.relations += [f"same {name}" for name in schema.link]
    schema.joins = [
        fit_join(table, *keys, schema.nodes, schema.label, ignore, categorical)
        for table, keys in zip(tables.joins, joins, strict=True)
    ]


def _check_names(
    schema: Schema, tables: Tables, joins: list[tuple[str, str]], anywhere: list[str]
) -> None:
    nodes, edges, joined = tables
    remedy = " Name the column of labels with --label."
    if edges is not None and schema.label in edges:
        remedy += (
            " To score the edges, give --edges alone, and join the accounts twice: "
            f"--join FILE id={schema.src} --join FILE id={schema.dst}."
        )
    nodes.require(schema.label, remedy)
    if edges is not None:
        nodes.require(
            schema.id or "id", " Edges need ids: name their column with --id."
        )
    if (table := nodes if schema.scores_edges else edges) is not None:
        for name, flag in ((schema.src, "--src"), (schema.dst, "--dst")):
            table.require(name, f" Name your own with {flag}.")
    for name in (*schema.link, *(ours for _, ours in joins)):
        nodes.require(name)
    for name in anywhere:
        if not any(name in table for table in (edges or (), *joined)):
            nodes.require(name)


def _check_columns(schema: Schema, nodes: Table, ignore: list[str]) -> None:
    expected = {schema.id, schema.label, *schema.nodes.parsers, *schema.nodes.unused}
    expected |= {*ignore, *[schema.src, schema.dst] * schema.scores_edges}
    for name in sorted(set(nodes.names) - expected):
        nodes.fail(name, "the detector was fitted without it. Remove or ignore it.")


def _check_labels(schema: Schema, nodes: Table, data: Data) -> None:
    y = data.y[~data.background_mask] if "background_mask" in data else data.y
    frauds, benign, unknown = (int((y == label).sum()) for label in (1, 0, -1))
    if not benign and 0 < unknown <= frauds and schema.label_values == LabelValues():
        nodes.fail(
            schema.label,
            f"no row is benign, and {frauds} of {len(y)} are frauds. Say what the "
            "values mean, with --fraud, --benign and --unknown.",
        )
    if min(frauds, benign or unknown) < MIN_PER_CLASS:
        nodes.fail(
            schema.label,
            f"{frauds} frauds and {benign} benign rows are too few. Fitting needs "
            f"{MIN_PER_CLASS} of each. With no benign row, unlabelled ones stand in.",
        )
