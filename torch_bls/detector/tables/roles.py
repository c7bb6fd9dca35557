"""At fitting: which columns are ids, times, links and features."""

from .columns import choose_columns, choose_levels
from .edges import relation_names
from .graph import Tables
from .joins import date_rows, fit_join
from .schema import Schema
from .table import Table
from .times import add_clock, default_time, refuse_unnamed_time, time_names


def assign_roles(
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
    schema.id, times = _optional(nodes, schema.id, "id"), time_names(time)
    for name in times:
        nodes.require(name)
    keys = [*schema.link, *(ours for _, ours in joins)]
    if schema.label in (*keys, schema.id, *times):
        nodes.fail(schema.label, "the labels cannot also be ids, times or links")
    ends = [schema.src, schema.dst]
    schema.nodes = choose_columns(
        nodes,
        roles=[schema.id, schema.label, *ends * schema.scores_edges],
        time=times[0] if times else None if time else default_time(nodes, ignore),
        ignore=[name for name in ignore if name not in times],
        categorical=[*categorical, *keys],
    )
    if time is None:
        refuse_unnamed_time(nodes, schema.nodes)
    for clock in times[1:]:
        add_clock(nodes, schema.nodes, clock)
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


def check_names(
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


def _optional(table: Table, name: str | None, default: str) -> str | None:
    if name is not None:
        table.require(name)
    return name or (default if default in table else None)
