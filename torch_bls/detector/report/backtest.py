"""Fitting on a part of the labels, and scoring the rest as if they were new."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from ..detector import BLSDetector
from ..features.inputs import Inputs
from ..features.label_features import PER_RELATION
from ..features.labels import (
    MASKS,
    TooFewLabels,
    hold_out,
    latest_start,
    node_time,
    training_labels,
    training_split,
)
from ..model.calibration import Blend, f1_threshold
from ..model.graph_model import GraphModel, sample
from ..model.timed_scores import TimedScores, fit_timed
from ..model.trees import MAX_TRAIN, Trees, boost

DETECTOR, BASELINE = "Detector", "Trees on the usual aggregates"
_TEST_SHARE = 0.2


class Scored(NamedTuple):
    score: Tensor  # of the test rows
    threshold: float


class Backtest(NamedTuple):
    """``scored`` is empty if the labels before the test rows were too few to fit."""

    kind: str  # of the split
    fitted: Tensor  # masks of the rows
    test: Tensor
    y: Tensor  # of the test rows
    time: Tensor | None
    scored: dict[str, Scored]
    detector: BLSDetector | None = None  # the one to keep, if no label is to be added


def without_masks(data: Data) -> Data:
    full = copy.copy(data)
    for name in set(MASKS) - {"background_mask"}:
        del full[name]
    return full


def backtest(data: Data, delay: float, seed: int) -> Backtest:
    """Takes sorted nodes. A ``test_mask`` among them is used as it is."""
    y, time = training_labels(without_masks(data), delay)[0], node_time(data)
    if "schema" in data and data.schema.has_history:
        assert time is not None
        return _in_time(data, y, time, delay, seed)
    is_given, data = "test_mask" in data, copy.copy(data)
    if not is_given:
        data.test_mask = hold_out(data, y, _TEST_SHARE, seed)
    detector, test = BLSDetector(seed).fit(data), data.test_mask & (y >= 0)
    model, nodes = detector.model, test.nonzero().squeeze(1)
    assert isinstance(model, GraphModel)
    inputs = model.inputs(data)
    scored = {
        DETECTOR: Scored(model.scores(inputs, nodes), model.threshold),
        BASELINE: _graph_baseline(model, data, inputs, nodes, seed),
    }
    kind, fitted = "given" if is_given else "random", model.labels(data) >= 0
    return Backtest(
        kind, fitted, test, y[test], None, scored, detector if is_given else None
    )


def _in_time(data: Data, y: Tensor, time: Tensor, delay: float, seed: int) -> Backtest:
    """The models know only the rows before the test, as they would have on that day."""
    if not (y >= 0).any():
        raise TooFewLabels("No label is older than the label delay")
    start = latest_start(time[y >= 0], _TEST_SHARE)
    test, scored = (y >= 0) & (time >= start), {}
    bar = functools.partial(tqdm, disable=None)
    fitted = torch.zeros_like(test)
    if (time < start).any():
        earlier = data.subgraph(time < start)
        fitted[time < start] = training_labels(earlier, delay)[0] >= 0
        try:
            for name, level in ((DETECTOR, "all"), (BASELINE, "windows")):
                model, history = fit_timed(earlier, delay, seed, bar, level)  # type: ignore[arg-type]
                score = TimedScores(model, history, data).scores(test.nonzero()[:, 0])
                scored[name] = Scored(score, model.threshold)
        except TooFewLabels:
            scored = {}
    return Backtest("time", fitted, test, y[test], time[test], scored)


def _graph_baseline(
    model: GraphModel, data: Data, inputs: Inputs, test: Tensor, seed: int
) -> Scored:
    """Trees on own and derived columns, degrees, and each relation's fraud rate."""
    y, featurizer = model.labels(data), model.featurizer
    train, val = training_split(data, y, seed)
    of_training = featurizer.label_features(data, y.where(train, -1), inputs.relations)
    rates = slice(0, PER_RELATION * len(inputs.relations), PER_RELATION)

    def columns(nodes: Tensor, labels: Tensor = of_training) -> Tensor:
        return torch.cat([inputs.own[nodes], labels[nodes, rates]], dim=1)

    nodes = sample(train, y, MAX_TRAIN, seed)
    trees = Trees.of(boost((columns(nodes), y[nodes]), (columns(val), y[val]), seed))
    logits = trees.logits(columns(val))[:, None]
    blend = Blend.fit(logits, y[val])
    x = columns(test, inputs.labels)
    return Scored(blend(trees.logits(x)[:, None]), f1_threshold(y[val], blend(logits)))
