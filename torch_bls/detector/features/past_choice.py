"""Choosing from the data which keys, spans and amounts describe the past."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np
import polars as pl

from ..tables.edges import DIRECTIONS
from ..tables.history import EDGES, History, link, value
from ..tables.schema import Schema
from ..tables.spans import round_down
from ..tables.timed import derived_columns
from .past import OWN_KEY, Level, Past, Relation

MAX_AMOUNTS = 3
_SPANS = 4
_MAX_CATEGORIES = 4  # that are described as fully as links are
_MIN_VALUES = 20  # A category with fewer is no key, and has a flag for each value.
_MAX_EDGE_TYPES = 3  # More are described together.
_MAX_LEVELS, _MIN_LEVEL_SHARE = 8, 0.02


def choose_past(
    history: History, delay: float, amounts: list[str], level: Level
) -> Past:
    """Reads no label. ``amounts`` are the rows' columns to average."""
    schema, rows = history.schema, history.rows
    period = float(np.ptp(rows["time"].to_numpy()))
    categories = [
        value(name)
        for name in schema.features
        if schema.kinds[name] == "category" and name not in schema.link
    ]
    relations = []
    for relation in (*_linked(schema), *_of_categories(rows, categories)):
        events, names = rows, amounts
        if relation.ours == OWN_KEY:
            assert schema.edges is not None
            events, names = history.frames[EDGES], schema.edges.amounts[:MAX_AMOUNTS]
            dated = schema.edges.time
            events = events.with_columns(time=value(dated) if dated else np.nan)
        spans = _spans(events, relation.theirs, period, schema.has_dates)
        steps = {name: _step(events[value(name)].to_numpy()) for name in names}
        if relation.is_brief:
            spans, steps = spans[-1:], {}
        relations.append(msgspec.structs.replace(relation, spans=spans, steps=steps))

    codes = {name: rows[name].to_numpy() for name in categories}
    codes |= {f.name: f.values for f in derived_columns(history, rows) if f.is_category}
    levels = {name: _common(each) for name, each in codes.items()}
    return Past(delay, relations, levels, level)


def _linked(schema: Schema) -> Iterator[Relation]:
    ends = [schema.src, schema.dst] * schema.scores_edges
    for name in schema.link:
        if name not in ends:
            yield Relation(link(name), link(name), "")
    for ours in ends:
        for theirs, role in zip(ends, ("sender", "receiver"), strict=True):
            yield Relation(link(ours), link(theirs), f" as {role}" * (ours != theirs))
    if schema.edges is None:
        return
    names = schema.edge_relations
    types = dict(enumerate(names)) if len(names) <= _MAX_EDGE_TYPES else {None: "edges"}
    for end, direction in DIRECTIONS.items():
        for number, name in types.items():
            yield Relation(OWN_KEY, end, f"{name} {direction}", number)


def _of_categories(rows: pl.DataFrame, names: list[str]) -> Iterator[Relation]:
    """Those with the most values are most like the ids of things."""
    values = {name: rows[name].drop_nans().n_unique() for name in names}
    for place, name in enumerate(sorted(names, key=lambda name: -values[name])):
        if values[name] >= _MIN_VALUES:
            yield Relation(name, name, "", is_brief=place >= _MAX_CATEGORIES)


def _spans(events: pl.DataFrame, key: str, period: float, dates: bool) -> list[float]:
    """From the usual gap between a key's events to a third of the period."""
    pairs = events.select(key, "time").drop_nans().sort(key, "time")
    keys, time = (column.to_numpy() for column in pairs)
    gaps = np.diff(time)[keys[1:] == keys[:-1]]
    gaps, longest = gaps[gaps > 0], period / 3
    shortest = longest / 2**_SPANS
    if len(gaps):
        shortest = min(2 * float(np.median(gaps)), shortest)
    spans = np.geomspace(shortest, longest, _SPANS)
    return sorted({round_down(span, dates) for span in spans})


def _step(values: np.ndarray) -> float:
    """A power of two, about a millionth of the usual size."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return 2.0 ** (math.frexp(np.median(sizes) if len(sizes) else 1)[1] - 20)


def _common(codes: np.ndarray) -> list[float]:
    levels, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    if len(levels) < _MIN_VALUES:
        return levels.tolist()
    top = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
    return levels[top[counts[top] >= _MIN_LEVEL_SHARE * len(codes)]].tolist()
