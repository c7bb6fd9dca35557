"""The past of one key, such as a card: its activity, frauds and pseudo labels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .timeline import Timeline, in_steps

_PRIOR = 1.0  # benign labels that each fraud rate starts with
LATEST = (1, 3, 10, 30)  # rows whose pseudo labels are averaged
_PSEUDO_STEP = 2.0**-20

# A feature, its phrase, the phrase if it is missing, and the facts that these name.
Found = Iterator[tuple[np.ndarray, str, str, dict[str, Any]]]


class Events(NamedTuple):
    """Rows that share a key, or edges, which stand for the row at their other end."""

    key: np.ndarray
    time: np.ndarray
    row: np.ndarray  # in the history; NaN for an account that has none
    row_time: np.ndarray
    y: np.ndarray


class Asking(NamedTuple):
    """The rows whose features are wanted."""

    key: np.ndarray
    time: np.ndarray
    row: np.ndarray
    is_event: np.ndarray  # whether a row is among its own events


def activity(line: Timeline, starts: dict[float, np.ndarray]) -> Found:
    """How many events there were in each span, and how long ago the last one was."""
    for span, start in starts.items():
        yield line.end - start, "{value:row} in {span:span}", "", {"span": span}
    earlier = line.position(line.now, inclusive=False)
    gap = line.now - line.time_at(earlier - 1)
    yield gap, "last seen {value:span} earlier", "never seen before", {}


def amounts(
    line: Timeline,
    starts: dict[float, np.ndarray],
    theirs: np.ndarray,
    ours: np.ndarray | None,
    step: float,
) -> Found:
    """The mean in each span, against the row's own amount and the usual one."""
    totals = line.sums(in_steps(theirs, step))
    counts = line.sums(np.isfinite(theirs))

    def mean(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (totals[end] - totals[start]) * step / (counts[end] - counts[start])

    unknown = "no earlier {name}"
    usual = mean(line.start, line.position(line.now, inclusive=False))
    yield usual, "usual {name} {value:number}", unknown, {}
    if ours is not None:
        phrase = "{name} {own:number}, against a usual {usual:number}"
        yield ours / usual, phrase, unknown, {"own": ours, "usual": usual}
    for span, start in starts.items():
        recent = mean(start, line.end)
        facts = {"span": span, "recent": recent, "usual": usual, "own": ours}
        phrase = "mean {name} {recent:number} in {span:span}"
        yield recent, phrase, unknown, facts
        yield (
            recent / usual,
            phrase + ", against a usual {usual:number}",
            unknown,
            facts,
        )
        if ours is not None:
            phrase = "{name} {own:number}, against a " + phrase
            yield ours / recent, phrase, unknown, facts


def frauds(
    events: Events, asking: Asking, spans: list[float], delay: float, brief: bool
) -> Found:
    """Fraud rates, recency and streaks, from the labels older than ``delay``."""
    known = np.maximum(events.time, np.nextafter(events.row_time + delay, np.inf))
    known[~(events.y >= 0)] = np.nan
    line = Timeline(events.key, known, asking.key, asking.time)
    total, unknown = line.sums(events.y == 1), "no label yet"
    for span in (*spans, None):
        start = line.start if span is None else line.since(span)
        count, labelled = total[line.end] - total[start], line.end - start
        facts = {"count": count, "labelled": labelled, "span": (span or 0) + delay}
        when = "so far" if span is None else "in {span:span}"
        phrase = "{count:fraud} " + when + ", among {labelled:labelled row}"
        rate = np.where(labelled, count / (labelled + _PRIOR), np.nan)
        yield rate, phrase, f"no labelled row {when}", facts
    if brief:
        return
    benign = line.time_at(line.last(events.y == 0))
    age = line.now + delay - line.time_at(line.last(events.y == 1))
    yield age, "last known fraud {value:span} earlier", "no known fraud", {}
    phrase = "last row known to be benign {value:span} earlier"
    yield line.now + delay - benign, phrase, "no row known to be benign", {}
    start = np.where(np.isnan(benign), line.start, line.position(benign))
    streak = np.where(line.end > line.start, line.end - start, np.nan)
    facts = {"streak": streak, "age": line.now + delay - line.time_at(start)}
    yield streak, "{streak:fraud} since the last benign row", unknown, facts
    phrase = "{streak:fraud} in {age:span}, and no benign row since"
    yield facts["age"], phrase, "no current run of frauds", facts


class Latest:
    """The latest other rows of each key. Their labels have yet to arrive."""

    def __init__(self, events: Events, asking: Asking) -> None:
        time = np.maximum(events.time, events.row_time)
        line = Timeline(events.key, time, asking.key, asking.time)
        self.line, self.events, self.asking = line, events, asking
        self.starts = []
        for count in LATEST:
            # Rows of the same moment count together, as nothing puts them in order.
            first = np.maximum(line.end - count - asking.is_event, line.start)
            start = line.position(line.time_at(first), inclusive=False)
            self.starts.append(np.where(first < line.end, start, line.end))

    def rows(self) -> np.ndarray:
        """Those whose pseudo labels are needed."""
        size = len(self.line.order) + 1
        opened, closed = (
            np.bincount(p, None, size) for p in (self.starts[-1], self.line.end)
        )
        is_needed = (opened - closed).cumsum()[:-1] > 0
        return self.events.row[self.line.order[is_needed]].astype(np.int64)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Each asking row, repeated, and its latest rows."""
        counts = self.line.end - self.starts[-1]
        places = np.arange(counts.sum()) + (self.line.end - counts.cumsum()).repeat(
            counts
        )
        theirs = self.events.row[self.line.order[places]].astype(np.int64)
        ours = self.asking.row.repeat(counts)
        return ours[ours != theirs], theirs[ours != theirs]

    def pseudo_labels(self, prob: Callable[[np.ndarray], np.ndarray]) -> Found:
        """Their mean pseudo label, given a function from rows to theirs or NaN."""
        line, theirs = self.line, prob(self.events.row)
        own = np.where(self.asking.is_event, prob(self.asking.row), np.nan)
        totals = line.sums(in_steps(theirs, _PSEUDO_STEP))
        counts = line.sums(np.isfinite(theirs))
        for start in self.starts:
            total = totals[line.end] - totals[start] - in_steps(own, _PSEUDO_STEP)
            count = counts[line.end] - counts[start] - np.isfinite(own)
            phrase = "a mean suspicion of {value:share} over its last {count:row}"
            yield (
                total * _PSEUDO_STEP / count,
                phrase,
                "no earlier row",
                {"count": count},
            )
