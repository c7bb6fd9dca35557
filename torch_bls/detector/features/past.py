"""From a history to the features of some of its rows, each as of its own time."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
import torch
from msgspec import Meta, Struct
from torch import Tensor

from ..tables.history import History, among, value
from ..tables.spans import DAY, HOUR
from ..tables.timed import derived_columns
from . import windows
from .phrases import Described
from .timeline import Timeline
from .windows import Asking, Events, Found, Latest

Positive = Annotated[float, Meta(gt=0)]
Pseudo = Callable[[np.ndarray], np.ndarray]  # from distinct rows to their pseudo labels
OWN_KEY = "key"
# The report's baseline has only windows. Then come recency and streaks, and then the
# pseudo labels.
Level = Literal["windows", "streaks", "all"]


class Relation(Struct, frozen=True, forbid_unknown_fields=True):
    """The earlier rows that have a row's value ``ours`` in the column ``theirs``.

    If ``ours`` is the row's own key, they are its edges, and ``theirs`` is its end.
    """

    ours: str
    theirs: str
    title: str  # what its phrases begin with, after the row's value
    edge_type: int | None = None
    is_brief: bool = False  # with only counts and fraud rates
    spans: list[Positive] = []
    steps: dict[str, Positive] = {}  # the amounts, and the precision of their sums

    @property
    def name(self) -> str:
        column = self.ours.partition(" ")[2]
        return f"same {column}{self.title}" if column else self.title

    def find(self, history: History, rows: pl.DataFrame) -> "Related":
        key = rows[self.ours].cast(float).to_numpy()
        if self.ours == OWN_KEY:
            found = history.edges_of(self.theirs, key)
            found = found.filter(pl.col("src") != pl.col("dst"))
            if self.edge_type is not None:
                found = found.filter(pl.col("type") == self.edge_type)
            is_event = np.zeros(len(key), bool)
        else:
            names = dict.fromkeys(["time", "y", self.theirs, *map(value, self.steps)])
            index = history.rows.select(among(self.theirs, key).arg_true()).to_series()
            found = history.rows.select(list(names))[index]
            found = found.with_columns(row=index, row_time="time")
            is_event = rows[self.theirs].to_numpy() == key
        columns = found.select(self.theirs, "time", "row", "row_time", "y").cast(
            pl.Float64
        )
        events = Events(*(column.to_numpy() for column in columns))
        amounts = {name: found[value(name)].to_numpy() for name in self.steps}
        now, row = rows["time"].to_numpy(), rows["row"].to_numpy()
        return Related(self, events, amounts, Asking(key, now, row, is_event))


class Related(Struct):
    """A relation's events for some rows."""

    relation: Relation
    events: Events
    amounts: dict[str, np.ndarray]
    asking: Asking

    def without_labels(self, rows: pl.DataFrame) -> Iterator[Described]:
        relation = self.relation
        line = Timeline(*self.events[:2], *self.asking[:2])
        starts = {span: line.since(span) for span in relation.spans}
        yield from self.described("activity", windows.activity(line, starts))
        for name, step in relation.steps.items():
            ours = None if relation.ours == OWN_KEY else rows[value(name)].to_numpy()
            found = windows.amounts(line, starts, self.amounts[name], ours, step)
            yield from self.described(value(name), found, name=name)

    def described(self, about: str, found: Found, **more: Any) -> Iterator[Described]:
        relation, has_key = self.relation, ~np.isnan(self.asking.key)
        more |= {"column": relation.ours, "title": relation.title}
        for values, phrase, if_missing, facts in found:
            yield Described(
                f"{relation.ours} {relation.title} {about}",
                np.where(has_key, values, np.nan),
                "{entity}{title}: " + phrase,
                "{entity}{title}: " + (if_missing or "unknown"),
                facts | more,
            )


class Past(Struct, frozen=True, forbid_unknown_fields=True):
    """All that is fixed at fitting about the features of timed rows."""

    delay: Annotated[float, Meta(ge=0)]
    relations: list[Relation]
    levels: dict[str, list[float]]  # the common codes of a category, which get flags
    level: Level = "all"

    def without_labels(
        self, history: History, index: np.ndarray
    ) -> Iterator[Described]:
        """The features that read no label. The pseudo classifier gets these."""
        rows = rows_at(history, index)
        yield from self._own(history, rows)
        for relation in self.relations:
            yield from relation.find(history, rows).without_labels(rows)

    def features(
        self, history: History, index: np.ndarray, pseudo: Pseudo | None
    ) -> Iterator[Described]:
        rows, latest = rows_at(history, index), []
        yield from self._own(history, rows)
        for relation in self.relations:
            related = relation.find(history, rows)
            sides = related.events, related.asking
            found = windows.frauds(
                *sides, relation.spans, self.delay, relation.is_brief
            )
            for each in chain(
                related.without_labels(rows), related.described("frauds", found)
            ):
                if self.level != "windows" or "span" in each.facts:
                    yield each
            if pseudo is not None and not relation.is_brief:
                latest.append((related, Latest(*sides)))
        if pseudo is None or not latest:
            return
        needed = np.unique(
            np.concatenate([index, *(each.rows() for _, each in latest)])
        )
        known = np.r_[pseudo(needed), np.nan]

        def prob(row: np.ndarray) -> np.ndarray:
            place = needed.searchsorted(row)
            return np.where(np.r_[needed, -1][place] == row, known[place], np.nan)

        for related, recent in latest:
            yield from related.described("suspicion", recent.pseudo_labels(prob))

    def _own(self, history: History, rows: pl.DataFrame) -> Iterator[Described]:
        schema, now = history.schema, rows["time"].to_numpy()
        for name in schema.features:
            values, kind = rows[value(name)].to_numpy(), schema.kinds[name]
            if kind == "date" and schema.has_dates:
                phrase = "{name} {value:span} earlier"
                yield _plain(name, now - values, phrase)
            elif kind != "category":
                yield _plain(name, values)
            for code in self.levels.get(value(name), ()):
                flag = np.where(np.isnan(values), np.nan, values == code)
                yield _plain(name, flag, "{entity}", column=value(name))
        if schema.has_dates:
            yield _plain("hour of the day", now % DAY // HOUR)
            days = (now // DAY + 3) % 7  # 1970 began on a Thursday.
            names = np.array(["Mon", "Tues", "Wednes", "Thurs", "Fri", "Satur", "Sun"])
            yield _plain("weekday", days, "a {day}day", day=names[days.astype(int)])
        for name, values, is_category, _ in derived_columns(history, rows):
            if not is_category:
                yield _plain(name, values)
            for code in self.levels.get(name, ()):
                yield _plain(name, 1.0 * (values == code), "its {name}")


def _plain(
    name: str, values: np.ndarray, phrase: str = "{name} {value:number}", **facts: Any
) -> Described:
    return Described(name, values, phrase, "{name} missing", facts | {"name": name})


def rows_at(history: History, index: np.ndarray) -> pl.DataFrame:
    return history.rows[index].with_columns(row=index)


def as_matrix(features: Iterator[Described]) -> Tensor:
    """``[rows, features]`` in float32, with NaN for what is not finite."""
    with np.errstate(all="ignore"):
        columns = [each.values.astype(np.float32) for each in features]
    if not columns:
        raise ValueError("The rows have neither features nor links to learn from")
    matrix = np.empty((len(columns), len(columns[0])), np.float32)
    while columns:  # one by one, so that none is held twice
        column = columns.pop()
        matrix[len(columns)] = np.where(np.isfinite(column), column, np.nan)
    return torch.from_numpy(matrix).t()
