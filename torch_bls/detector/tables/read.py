"""A fraud team's tables as one graph."""

from collections.abc import Iterator, Sequence

import polars as pl
from torch_geometric.data import Data

from . import cells
from .data import TableData
from .graph import Tables, build_graph
from .history import History
from .joins import JoinSource, join_keys
from .leaks import refuse_fraud_only
from .roles import assign_roles, check_names
from .schema import Columns, LabelValues, Schema
from .sheet import normalise
from .sources import Source
from .spans import Span, read_delay
from .summaries import Feature
from .table import Table
from .timed import derived_columns
from .times import time_names

MIN_PER_CLASS = 20

Values = str | int | Sequence[str | int]


def read_tables(
    nodes: Source | None = None,
    edges: Source | None = None,
    *,
    join: Sequence[JoinSource] = (),
    link: Sequence[str] = (),
    ignore: Sequence[str] = (),
    trust: Sequence[str] = (),
    categorical: Sequence[str] = (),
    id: str | None = None,
    label: str = "label",
    fraud: Values = (),
    benign: Values = (),
    unknown: Values = (),
    time: str | None = None,
    label_delay: Span | None = None,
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
        trust: Columns that look as if they were filled in later, but are known
            when a row is scored. Any other such column is an error.
        categorical: Columns of any table to read as categories, whatever they hold.
        id: The column of node ids; by default ``id``, or else the rows' numbers.
        label: The column of labels: 1, 0, or blank for unknown.
        fraud: The label values that mean fraud, in place of 1.
        benign: The label values that mean benign, in place of 0.
        unknown: Further label values that mean unknown.
        time: The moment at which a row is scored: a column, ``"DAY,CLOCK"`` for two,
            or ``"none"``. The default is the column ``time``. A table with other
            dates and no such column must say which.
        label_delay: How long a label takes to arrive: a duration such as ``"7d"``,
            or a number in the units of a numeric time.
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
        ``x``, and the text ``notes`` lists what was not used, and why. Timed rows
        have only their own columns and no edges, since the detector describes them
        by their history.

    Raises:
        ValueError: For a mistake in a table, with its file, column and row.

    Example:
        >>> import polars as pl
        >>> from torch_bls.detector import read_tables
        >>> orders = pl.DataFrame(
        ...     {"card": ["a", "b", "c", "d"] * 25, "label": [0, 0, 1, 1, 0] * 20}
        ... )
        >>> data = read_tables(orders, link=["card"])
        >>> data.num_nodes, data.schema.relations
        (100, ['same card'])
    """
    if nodes is None and edges is None:
        raise ValueError("Give a table of nodes, a table of edges, or both")
    joins = join_keys(join)
    if schema is not None:
        tables = _open(schema, nodes, edges, joins, _names(ignore))
        _check_columns(schema, tables.nodes, _names(ignore))
        return build_graph(schema, tables, trusted=None)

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
    edge_time, trusted = edge_time and normalise(edge_time), _names(trust)
    named = [*options[0], *options[1], *trusted, *time_names(time), edge_time or "time"]
    tables = _open(schema, nodes, edges, joins, named, fitting=True)
    keys = [each[:2] for each in joins]
    check_names(schema, tables, keys, [*options[0], *options[1], *trusted])
    assign_roles(schema, tables, keys, time, edge_time, *options)
    if label_delay is not None:
        if not schema.has_history:
            raise ValueError(
                "A label delay needs the rows' times. Name them with --time."
            )
        schema.label_delay = read_delay(label_delay, schema.has_dates)
    data = build_graph(schema, tables, trusted)
    _check_labels(schema, tables.nodes, data)
    is_listed = ~data.background_mask if "background_mask" in data else slice(None)
    listed = (f._replace(values=f.values[is_listed]) for f in every_column(data))
    refuse_fraud_only(listed, data.y[is_listed].numpy(), trusted)
    return data


def every_column(data: TableData) -> Iterator[Feature]:
    """The rows' own and derived columns."""
    columns = data.x.t().numpy(), data.categorical.tolist(), data.sources
    yield from map(Feature, data.schema.features, *columns)
    if data.schema.has_history and data.further:
        history = History.of(data, data.y)
        yield from derived_columns(history, history.rows)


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
