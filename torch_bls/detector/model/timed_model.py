"""The model for timed tables: boosted trees on features of the past."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from lightgbm import Booster
from torch import Tensor
from tqdm import tqdm

from ..features.past import Level, Past, as_matrix
from ..features.past_choice import MAX_AMOUNTS, choose_past
from ..features.phrases import Described
from ..hashing import mix
from ..tables.history import History, value
from ..tables.schema import Schema
from .calibration import Blend, f1_threshold
from .drift import SAMPLE, Usual
from .pseudo import PseudoClassifiers
from .trees import MAX_TRAIN, QUICK, Trees, boost

_MIN_TREES = 100  # Under drift, the validation loss turns before the ranking does.
_MAX_VALUES = 2**25  # features that are computed at a time
# Fitted thresholds are sharper, and random ones hold up better when the frauds change.
_ENSEMBLE: list[dict] = [{}, {"extra_trees": True, "learning_rate": 0.1}]


class TimedModel(NamedTuple):
    past: Past
    pseudo: PseudoClassifiers | None
    trees: Trees
    blend: Blend
    threshold: float
    presumes_benign: bool
    schema: Schema
    usual: Usual | None
    caution: str = ""

    @classmethod
    def fit(
        cls,
        history: History,
        train: Tensor,
        val: Tensor,
        delay: float,
        presumes_benign: bool,
        seed: int,
        progress: Callable[..., tqdm],
        level: Level = "all",
    ) -> "TimedModel":
        """Takes masks of the history's rows, which must have matured labels.

        Validation sets the number of trees, the calibration and the threshold. The
        trees are then grown again on both parts, as the latest labels matter most.
        """
        history = _readable(history, presumes_benign)
        time, y = history.rows["time"].to_numpy(), history.rows["y"].to_torch().long()
        drawn = _sample(history, train | val, y, seed)
        index = drawn.nonzero().squeeze(1).numpy()
        past = choose_past(history, delay, _amounts(history, index, seed), level)

        pseudo = None
        if level == "all" and not all(each.is_brief for each in past.relations):
            x = as_matrix(past.without_labels(history, index))
            pseudo = PseudoClassifiers.fit(x, y[index], time[index], time[train], seed)

        # Unlabelled rows of the validation period show the usual rate of alerts.
        period = torch.from_numpy(time >= time[val].min())
        recent = _draw(history, period, SAMPLE, seed)
        used = drawn | val | recent
        x = as_matrix(_features(past, pseudo, history, used.nonzero()[:, 0].numpy()))
        y, drawn, val, recent = y[used], drawn[used], val[used], recent[used]
        with progress(desc="trees", unit="tree") as bar:
            grow = functools.partial(boost, seed=seed, on_tree=bar.update)
            parts = ((x[part], y[part]) for part in (drawn & ~val, drawn & val))
            tested, counts = _grow_until_stalled(grow, *parts)
            final = [
                grow((x[drawn], y[drawn]), count, **settings)
                for count, settings in zip(counts, _ENSEMBLE, strict=True)
            ]
        logits = tested.logits(x[val])[:, None]
        blend = Blend.fit(logits, y[val])
        threshold = f1_threshold(y[val], blend(logits))
        alerts = blend(tested.logits(x[recent])[:, None]) >= threshold
        usual = Usual.of_history(history, period.numpy(), alerts)
        learned = past, pseudo, Trees.of(*final), blend, threshold
        return cls(*learned, presumes_benign, history.schema, usual)

    @property
    def label_delay(self) -> float:
        return self.past.delay

    def features(self, history: History, index: np.ndarray) -> Iterator[Described]:
        readable = _readable(history, self.presumes_benign)
        return _features(self.past, self.pseudo, readable, index)

    def scores(self, history: History, index: np.ndarray) -> Tensor:
        logits = torch.empty(len(index), 1)
        for part in _in_time(history, index, self.trees.width):
            x = as_matrix(self.features(history, index[part]))
            logits[part, 0] = self.trees.logits(x)
        return self.blend(logits)

    def pseudo_labels(self, history: History, index: np.ndarray) -> np.ndarray:
        if self.pseudo is None:
            return np.full(len(index), np.nan)
        return _pseudo_labels(self.past, self.pseudo, history, index)


def _grow_until_stalled(
    grow: Callable[..., Booster],
    train: tuple[Tensor, Tensor],
    val: tuple[Tensor, Tensor],
) -> tuple[Trees, list[int]]:
    """The ensemble, and how many trees each of its members has."""
    boosters, counts = [], []
    for settings in _ENSEMBLE:
        booster = grow(train, val, **settings)
        counts.append(max(booster.best_iteration, _MIN_TREES))
        is_enough = booster.best_iteration == counts[-1]
        boosters.append(booster if is_enough else grow(train, _MIN_TREES, **settings))
    return Trees.of(*boosters), counts


def _features(
    past: Past, pseudo: PseudoClassifiers | None, history: History, index: np.ndarray
) -> Iterator[Described]:
    if pseudo is None:
        return past.features(history, index, None)
    return past.features(
        history, index, lambda rows: _pseudo_labels(past, pseudo, history, rows)
    )


def _pseudo_labels(
    past: Past, pseudo: PseudoClassifiers, history: History, index: np.ndarray
) -> np.ndarray:
    prob, time = np.empty(len(index)), history.rows["time"].gather(index).to_numpy()
    for part in _in_time(history, index, pseudo.trees[0].width):
        x = as_matrix(past.without_labels(history, index[part]))
        prob[part] = pseudo(x, time[part]).numpy()
    return prob


def _in_time(history: History, index: np.ndarray, width: int) -> list[np.ndarray]:
    """Places in ``index``, in parts. Rows close in time need the same earlier rows."""
    order = history.rows["time"].gather(index).arg_sort().to_numpy().astype(np.int64)
    # Each part reads the history again, so their number is bounded.
    parts = min(-(-len(index) * width // _MAX_VALUES), 16)
    return np.array_split(order, parts) if parts else []


def _readable(history: History, presumes_benign: bool) -> History:
    if not presumes_benign:
        return history
    return history.with_rows(history.rows.with_columns(history.rows["y"].clip(0)))


def _sample(history: History, mask: Tensor, y: Tensor, seed: int) -> Tensor:
    benign, frauds = (_draw(history, mask & (y == c), MAX_TRAIN, seed) for c in (0, 1))
    return benign | frauds


def _draw(history: History, mask: Tensor, most: int, seed: int) -> Tensor:
    """At most so many rows of a mask, chosen by their keys."""
    lot = torch.from_numpy(mix(history.rows["key"].to_numpy(), seed))
    if mask.sum() <= most:
        return mask
    return mask & (lot <= lot[mask].kthvalue(most).values)


def _amounts(history: History, index: np.ndarray, seed: int) -> list[str]:
    """The numbers to average over the past: those that tell most on their own."""
    names = history.schema.nodes.amounts
    if len(names) <= MAX_AMOUNTS:
        return names
    rows = history.rows[index]
    x, y = rows.select(map(value, names)).to_torch().float(), rows["y"].to_torch()
    gain = boost((x, y), 30, seed, **QUICK).feature_importance("gain")
    return [names[number] for number in np.argsort(-gain, kind="stable")[:MAX_AMOUNTS]]
