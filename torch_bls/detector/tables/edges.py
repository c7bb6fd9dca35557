"""The edge table: the nodes at its ends, its relations, and its columns as features."""

import numpy as np
import polars as pl

from . import cells
from .schema import Columns, Schema
from .summaries import Feature, Keyed, summarise
from .table import Table

DIRECTIONS = {"src": "sent", "dst": "received"}
_UNNAMED_RELATION = "edges"


def endpoints(
    schema: Schema, edges: Table, ids: pl.Series, nodes: str, fitting: bool
) -> tuple[np.ndarray, pl.Series]:
    """The ``[2, E]`` nodes, and the ids that ``ids`` lacks, which number on from it."""
    ends, lacking = np.empty((2, len(edges)), np.int64), []
    find = cells.finder(ids)
    for end, name in zip(ends, (schema.src, schema.dst), strict=True):
        end[:] = cells.identifiers(edges, name, find).to_numpy()
        lacking.append(ids[:0])
        if (end < 0).any():
            given = cells.text(edges, name)
            edges.refuse(name, given.is_null(), "is no id")
            if len(ids):
                end[end < 0] = _by_number(given.filter(end < 0), ids)
            lacking[-1] = cells.whole(given.filter(end < 0))
            _refuse_misspelt(edges, name, given, lacking[-1].unique(), ids, nodes)
        if name not in schema.key_columns or not schema.scores_edges:
            edges.release(name)
    if fitting and len(ids) and len(edges) and (ends < 0).all():
        raise ValueError(f"No edge of {edges.name} has an end among the ids of {nodes}")

    new = pl.concat([part.unique() for part in lacking]).unique().sort()
    for end, part in zip(ends, lacking, strict=True):
        end[end < 0] = cells.finder(new)(part).to_numpy() + len(ids)
    return ends, new


def _by_number(given: pl.Series, ids: pl.Series) -> np.ndarray:
    """Matches 7.0 and 7."""
    plain = cells.whole(ids)
    first = plain.arg_unique()
    place = cells.finder(plain.gather(first))(cells.whole(given)).to_numpy()
    return np.r_[first.to_numpy().astype(np.int64), -1][place]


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
    """The distinct ones, sorted."""
    if schema.relation is None:
        return pl.Series([_UNNAMED_RELATION][: len(edges)], dtype=pl.String)
    return _spelt(cells.text(edges, schema.relation).unique()).unique().sort()


def _spelt(relations: pl.Series) -> pl.Series:
    return cells.present(relations).str.to_lowercase().fill_null(_UNNAMED_RELATION)


def edge_types(schema: Schema, edges: Table) -> np.ndarray:
    known = schema.edge_relations
    if schema.relation is None:
        if len(edges) and not known:
            raise ValueError(f"{edges.name} has edges, but at fitting it had none")
        return np.zeros(len(edges), np.int64)
    find = cells.finder(pl.Series(known, dtype=pl.String))
    index = cells.map_text(edges, schema.relation, lambda part: find(_spelt(part)))
    problem = "is a relation that the detector was not fitted on"
    edges.refuse(schema.relation, index < 0, problem)
    return index.to_numpy().astype(np.int64)


def edge_features(
    values: dict[str, np.ndarray],
    columns: Columns,
    ends: np.ndarray,
    accounts: np.ndarray,
) -> list[Feature]:
    """What each of the ``accounts`` has sent and received."""
    found = []
    for side, direction in enumerate(DIRECTIONS.values()):
        sides = Keyed(ends[side], None), Keyed(accounts, None)
        parts = summarise(values, columns, *sides, ends[1 - side])
        found += [part._replace(name=f"{part.name} {direction}") for part in parts]
    return found
