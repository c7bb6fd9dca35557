"""Columns that are derived from other rows: of edges, child tables and groups.

A row with a time is described only by rows that are not later. Rows are summed in
the order of their values, so the order of a file changes no digit.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from ..hashing import hash_texts
from .schema import Columns

_VALUE = pl.col("value")
_PART, _MAX_PARTS = 50_000, 16  # rows that are summarised at a time


class Feature(NamedTuple):
    name: str
    values: np.ndarray
    is_category: bool = False
    source: str = ""  # the column of a table that it comes from


class Keyed(NamedTuple):
    """The key of each row, negative for none, and its time if it has one."""

    key: np.ndarray
    time: np.ndarray | None

    def take(self, index: np.ndarray) -> "Keyed":
        return Keyed(self.key[index], None if self.time is None else self.time[index])


class _Running:
    """Their rows, sorted by key and time, and the last that counts for each of ours.

    Every statistic is a running one, which is read off at that row.
    """

    def __init__(self, theirs: Keyed, ours: Keyed, ties: list[np.ndarray]) -> None:
        size = len(theirs.key)
        time, moment = np.zeros(size), np.zeros(len(ours.key))
        if theirs.time is not None and ours.time is not None:
            time, moment = np.nan_to_num(theirs.time, nan=np.inf), ours.time
        by = pl.DataFrame([theirs.key, time, *ties], orient="col")
        self.order = by.select(pl.arg_sort_by(by.columns)).to_series().to_numpy()
        self.key = pl.Series("key", theirs.key[self.order]).set_sorted()

        # A key and the rank of a time make one integer to search for.
        times = np.unique(time)
        places = (theirs.key * len(times) + times.searchsorted(time))[self.order]
        until = ours.key * len(times) + times.searchsorted(moment, "right")
        end = places.searchsorted(until)
        self.count = (end - places.searchsorted(ours.key * len(times))) * (
            ours.key >= 0
        )
        self.last = pl.Series(end - 1).set(pl.Series(self.count == 0), None)

    def sorted(self, values: np.ndarray) -> pl.Series:
        return pl.Series(values[self.order], nan_to_null=True)

    def running(self, statistic: pl.Expr, **columns: pl.Series) -> np.ndarray:
        frame = pl.DataFrame({"key": self.key, **columns})
        found = frame.select(statistic.over("key")).to_series()
        return found.gather(self.last).cast(pl.Float64).to_numpy()

    def total(self, column: pl.Series) -> np.ndarray:
        return self.running(_VALUE.cum_sum(), value=column.fill_null(0))

    def is_new(self, column: pl.Series) -> pl.Series:
        """Whether a row is the first of its key with its value."""
        pairs = pl.DataFrame({"key": self.key, "value": column}).to_struct()
        return pairs.is_first_distinct() & column.is_not_null()


def summarise(
    values: dict[str, np.ndarray],
    columns: Columns,
    theirs: Keyed,
    ours: Keyed,
    peer: np.ndarray | None = None,
) -> list[Feature]:
    """For each of our rows, statistics of their rows with its key.

    ``peer`` is the other end of each of their rows, if these are edges.
    """

    def of_part(their: np.ndarray, our: np.ndarray) -> list[Feature]:
        part = {name: column[their] for name, column in values.items()}
        sides = theirs.take(their), ours.take(our)
        return _summarise(part, columns, *sides, None if peer is None else peer[their])

    return _in_parts(of_part, theirs, ours)


def _in_parts(
    compute: Callable[[np.ndarray, np.ndarray], list[Feature]],
    theirs: Keyed,
    ours: Keyed,
) -> list[Feature]:
    """Takes a share of the keys at a time, which keeps the temporaries small."""
    parts = min(len(theirs.key) // _PART + 1, _MAX_PARTS)
    their_part, our_part = ((s.key % parts).astype(np.uint8) for s in (theirs, ours))
    out: list[Feature] = []
    for part in range(parts):
        our = np.flatnonzero(our_part == part)
        found = compute(np.flatnonzero(their_part == part), our)
        out = out or [each._replace(values=np.empty(len(ours.key))) for each in found]
        for whole, each in zip(out, found, strict=True):
            whole.values[our] = each.values
    return out


def _summarise(
    values: dict[str, np.ndarray],
    columns: Columns,
    theirs: Keyed,
    ours: Keyed,
    peer: np.ndarray | None,
) -> list[Feature]:
    names = sorted(values)
    rows = _Running(theirs, ours, [values[name] for name in names])
    found = [Feature("count", rows.count.astype(np.float64))]
    if peer is not None:
        distinct = rows.total(rows.is_new(rows.sorted(peer)))
        found.append(Feature("distinct accounts", np.nan_to_num(distinct)))
    kinds = {name: columns.parsers[name].kind for name in names}
    amount = rows.sorted(values[columns.amounts[0]]) if columns.amounts else None
    with np.errstate(all="ignore"):
        for name in names:
            column = rows.sorted(values[name])
            if kinds[name] == "category":
                levels = columns.levels.get(name, [])
                parts = _of_category(rows, column, levels, amount)
            else:
                is_time = name == columns.time or kinds[name] == "date"
                parts = _of_number(
                    rows,
                    column,
                    is_time,
                    ours.time if name == columns.time else None,
                )
            found += [p._replace(name=f"{p.name} {name}", source=name) for p in parts]
    return found


def _of_number(
    rows: _Running, column: pl.Series, is_time: bool, now: np.ndarray | None
) -> Iterator[Feature]:
    least, most = (
        rows.running(extreme.forward_fill(), value=column)
        for extreme in (_VALUE.cum_min(), _VALUE.cum_max())
    )
    # Squares are taken from the key's first value, or large ones would cancel.
    offset = _VALUE - _VALUE.drop_nulls().first()
    count = rows.total(column.is_not_null())
    shift, square = (
        rows.running(power.fill_null(0).cum_sum(), value=column) / count
        for power in (offset, offset**2)
    )
    total = rows.total(column)
    if now is None:
        yield Feature("least", least)
        yield Feature("most", most)
    else:  # Later rows would lie beyond every time that training saw.
        yield Feature("age of first", now - least)
        yield Feature("age of last", now - most)
    yield Feature("spread of", np.sqrt((square - shift**2).clip(min=0)))
    if is_time:
        yield Feature("span of", most - least)
    else:
        yield Feature("total", np.where(rows.count, total, 0))
        yield Feature("mean", total / count)


def _of_category(
    rows: _Running, code: pl.Series, levels: list[str], amount: pl.Series | None
) -> Iterator[Feature]:
    is_new = rows.is_new(code)
    yield Feature("distinct", np.nan_to_num(rows.total(is_new)))
    for level, value in zip(levels, hash_texts(levels), strict=True):
        share = rows.total(code == float(value)) / rows.count
        yield Feature(f"share of {level!r} in", share)
    # These two are categories again, so each of their values gets its fraud rate.
    parts = (code.cast(pl.Int64) % 2**32).set(~is_new, 0)
    yield Feature("combination of", rows.total(parts), True)
    if amount is not None:
        is_largest = pl.col("amount") == pl.col("amount").cum_max()
        main = pl.when(is_largest).then(_VALUE).forward_fill()
        yield Feature("main", rows.running(main, value=code, amount=amount), True)


def against_group(values: dict[str, np.ndarray], group: np.ndarray) -> list[Feature]:
    """The size of each row's group, and each value against the group's median."""

    def of_part(index: np.ndarray, _: np.ndarray) -> list[Feature]:
        return _against_group(
            {k: v[index] for k, v in values.items()}, rows.take(index)
        )

    rows = Keyed(group, None)
    return _in_parts(of_part, rows, rows)


def _against_group(values: dict[str, np.ndarray], rows: Keyed) -> list[Feature]:
    groups = _Running(rows, rows, [])
    found = [Feature("count", groups.count.astype(np.float64))]
    for name, value in values.items():
        usual = groups.running(_VALUE.median(), value=groups.sorted(value))
        with np.errstate(all="ignore"):
            found.append(Feature(f"{name} less the usual", value - usual, source=name))
            found.append(Feature(f"{name} over the usual", value / usual, source=name))
    return found
