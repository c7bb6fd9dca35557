"""The edge table: the nodes at its ends, its relations, and its columns as features."""

import numpy as np
import polars as pl

from . import cells
from .schema import Columns, Schema
from .summaries import Feature, Keyed, summarise
from .table import Table

_UNNAMED_RELATION = "edges"


def endpoints(
    schema: Schema, edges: Table, ids: pl.Series, nodes: str, fitting: bool
) -> tuple[np.ndarray, pl.Series]:
    """The ``[2, E]`` nodes, and the ids that ``ids`` lacks, which number on from it."""
    ends, unlisted = [], [ids[:0]]
    for name in (schema.src, schema.dst):
        given = cells.identifiers(edges, name)
        edges.refuse(name, given.is_null(), "is no id")
        index = cells.positions(given, ids)
        if index.has_nulls():
            index = index.fill_null(_by_number(given, ids))
        if index.has_nulls():
            new = cells.whole(given.filter(index.is_null()).unique())
            _refuse_misspelt(edges, name, given, new, ids, nodes)
            unlisted.append(new)
        ends.append((index, given if index.has_nulls() else None))
        edges.release(name)
    if fitting and len(ids) and len(edges) and not any(i.count() for i, _ in ends):
        raise ValueError(f"No edge of {edges.name} has an end among the ids of {nodes}")

    new, out = pl.concat(unlisted).unique().sort(), np.empty((2, len(edges)), np.int64)
    for side, (index, lacking) in enumerate(ends):
        if lacking is not None:
            index = index.fill_null(
                cells.positions(cells.whole(lacking), new) + len(ids)
            )
        out[side] = index.to_numpy()
    return out, new


def _by_number(given: pl.Series, ids: pl.Series) -> pl.Series:
    """Matches 7.0 and 7."""
    plain = cells.whole(ids)
    first = plain.arg_unique()
    place = cells.positions(cells.whole(given), plain.gather(first))
    return first.cast(pl.Int64).gather(place)


def _refuse_misspelt(
    edges: Table,
    name: str,
    given: pl.Series,
    new: pl.Series,
    ids: pl.Series,
    nodes: str,
) -> None:
    def bare(cells: pl.Series) -> pl.Series:
        return cells.str.to_lowercase().str.strip_chars_start("0")

    alike = new.filter(bare(new).is_in(bare(ids).implode()))
    edges.refuse(
        name,
        cells.whole(given).is_in(alike.implode()),
        f"is not an id in {nodes}, but one there differs only in leading zeros or "
        "letter case. Write them alike, or give it a row of its own.",
    )


def relation_names(schema: Schema, edges: Table) -> pl.Series:
    if schema.relation is None:
        return pl.repeat(_UNNAMED_RELATION, len(edges), dtype=pl.String, eager=True)
    names = cells.present(cells.text(edges, schema.relation)).str.to_lowercase()
    return names.fill_null(_UNNAMED_RELATION)


def edge_types(schema: Schema, edges: Table) -> np.ndarray:
    known = schema.relations[: len(schema.relations) - len(schema.link)]
    if schema.relation is None and known:
        return np.zeros(len(edges), np.int64)
    index = cells.positions(
        relation_names(schema, edges), pl.Series(known, dtype=pl.String)
    )
    if index.has_nulls():
        problem = "is a relation that the detector was not fitted on"
        edges.refuse(schema.relation or schema.src, index.is_null(), problem)
    return index.to_numpy()


def edge_features(
    values: dict[str, np.ndarray], columns: Columns, ends: np.ndarray, accounts: Keyed
) -> list[Feature]:
    """What each of the ``accounts`` has sent and received."""
    time, found = values.get(columns.time or ""), []
    for side, direction in enumerate(["sent", "received"]):
        edges = Keyed(ends[side], time)
        parts = summarise(values, columns, edges, accounts, ends[1 - side])
        found += [part._replace(name=f"{part.name} {direction}") for part in parts]
    return found
