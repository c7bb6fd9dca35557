"""Timed rows as a model sees them, after the history that it has stored."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
import torch
from torch import Tensor
from tqdm import tqdm

from ...nn.inspection import affinity
from ..features.labels import known_labels, matured, training_labels, training_split
from ..features.past import OWN_KEY, Level, as_matrix, rows_at
from ..features.windows import Latest
from ..tables.data import TableData
from ..tables.history import SETTLED, History, value
from .drift import number_names
from .explanation import NEIGHBOR_COLUMNS, sorted_neighbors
from .reasons import main_reasons, no_reasons
from .timed_model import TimedModel


def fit_timed(
    data: TableData,
    delay: float,
    seed: int,
    progress: Callable[..., tqdm],
    level: Level = "all",
) -> tuple[TimedModel, History]:
    y, presumes_benign = training_labels(data, delay)
    train, val = training_split(data, y, seed)
    history = first_history(data, delay)
    settings = delay, presumes_benign, seed, progress, level
    return TimedModel.fit(history, train, val, *settings), history


def first_history(data: TableData, delay: float) -> History:
    """Its unlabelled rows can be alerts, and those whose benign label is young."""
    y = known_labels(data)
    history = History.of(data, y)
    is_open = (y < 0) | ((y == 0) & ~matured(data.node_time, delay))
    arrival = pl.Series("arrival", SETTLED + is_open.int().numpy())
    return history.with_rows(history.rows.with_columns(arrival))


class TimedScores:
    """The given rows are the last of :attr:`history`."""

    def __init__(self, model: TimedModel, stored: History, data: TableData) -> None:
        self.model, self.stored, self.data = model, stored, data
        if len(stored.rows):
            given = History.of(data, known_labels(data))
            self.history = stored.merge(given, has_labels="y" in data)
        else:
            self.history = first_history(data, model.label_delay)
        self.first = len(self.history.rows) - data.num_nodes
        self.rows = self.history.rows.slice(self.first)
        arrival, y = (torch.tensor(self.rows[n].to_numpy()) for n in ("arrival", "y"))
        self.arrival = int(arrival.max())
        self.is_new = (arrival == self.arrival) & (arrival != SETTLED)
        self.is_open = self.is_new & (y != 1)  # the rows that can be alerts

    @functools.cached_property
    def score(self) -> Tensor:
        return self.scores(torch.arange(len(self.rows)))

    def scores(self, nodes: Tensor) -> Tensor:
        return self.model.scores(self.history, self.first + nodes.numpy())

    def reasons(self, nodes: Tensor) -> pl.DataFrame:
        if not len(nodes):
            return no_reasons()
        with np.errstate(all="ignore"):
            features = list(
                self.model.features(self.history, self.first + nodes.numpy())
            )
        parts = self.model.trees.contributions(as_matrix(iter(features)))
        entities = functools.cache(lambda column: self._entities(column, nodes))

        def say(number: int, row: int) -> str:
            feature = features[number]
            entity = entities(feature.facts.get("column", OWN_KEY))[row]
            return feature.say(row, self.model.schema.has_dates, entity)

        parts, topics = parts * self.model.blend.weights[0], [f.topic for f in features]
        return main_reasons(nodes.tolist(), parts.numpy(), topics, say)

    def _entities(self, column: str, nodes: Tensor) -> list[str]:
        """Such as "terminal 3880", for a column of the history."""
        kind, _, name = column.partition(" ")
        if column == OWN_KEY:
            return [""] * len(nodes)
        if kind == "link" or name in self.data.schema.entities:
            words = self.data.links(name)[nodes.numpy()]
        else:
            words = self.data.words(name, self.rows[column][nodes.numpy()])
        return [f"{name} {word or 'missing'}" for word in words]

    def neighbors(self, nodes: Tensor) -> pl.DataFrame:
        """The latest of the given rows in each relation. All of them are kept."""
        given = self.history.with_rows(self.rows)
        rows, parts = rows_at(given, nodes.numpy()), []
        for relation in self.model.past.relations:
            related = relation.find(given, rows)
            node, neighbor = Latest(related.events, related.asking).pairs()
            pairs = pl.DataFrame({"node": node, "neighbor": neighbor}).unique()
            parts.append(
                pairs.insert_column(1, pl.lit(relation.name).alias("relation"))
            )
        if not sum(map(len, parts)):
            return NEIGHBOR_COLUMNS.to_frame()
        pairs = pl.concat(parts).sort("node", "neighbor")
        ends = pairs.select("neighbor", "node").to_numpy().T
        used, (theirs, ours) = np.unique(ends, return_inverse=True)
        prob = torch.tensor(self.model.pseudo_labels(self.history, self.first + used))
        table = pairs.with_columns(
            kept=True,
            affinity=affinity(prob[theirs, None], prob[ours, None]).numpy(),
            score=self.scores(torch.from_numpy(used))[theirs].numpy(),
            label=self.rows["y"][ends[0]],
        )
        return sorted_neighbors([table.cast(NEIGHBOR_COLUMNS)])

    def drift(self) -> Iterator[str]:
        if not len(self.stored.rows):
            yield "No history is stored with the model, so only these rows were read."
        if (usual := self.model.usual) is None or not self.is_new.any():
            return
        new = self.rows.filter(self.is_new.numpy())
        moved = new.join(self.stored.rows.select("key", "time"), "key")
        if count := (moved["time"] != moved["time_right"]).sum():
            yield (
                f"{count:,} rows replace stored rows that had other times. If they are "
                "other rows, make the ids unique, and fit again to restore the history."
            )
        numbers = {n: new[value(n)].to_numpy() for n in number_names(self.model.schema)}
        yield from usual.changes(
            numbers, self.score[self.is_new] >= self.model.threshold
        )
        earlier = self.history.rows.filter(pl.col("arrival") != self.arrival)
        yield from usual.unseen_values(new, self.history.with_rows(earlier))
