"""What a backtest shows, how surely, and in one sentence."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
from torch import Tensor

from ... import metrics
from ..tables.spans import DAY
from .backtest import BASELINE, DETECTOR, Backtest

MIN_FRAUDS = 10  # to judge by
_DRAWS, _BLOCKS = 400, 20


class Result(NamedTuple):
    measures: dict[str, float]
    interval: tuple[float, float]  # of the AP, at 95%


class Verdict(NamedTuple):
    sentence: str
    is_useful: bool
    results: dict[str, Result] = {}  # noqa: RUF012


def judge(test: Backtest, dates: bool, budget: int | None) -> Verdict:
    """``budget`` counts the alerts of a day, or without dates those of the test."""
    frauds, rows = int(test.y.sum()), len(test.y)
    cannot = "It cannot be told whether the detector works:"
    if not test.scored:
        return Verdict(f"{cannot} too few labels come before the test period.", False)
    if min(frauds, rows - frauds) < MIN_FRAUDS:
        sentence = (
            f"{cannot} its test has {frauds:,} frauds and {rows - frauds:,} benign "
            f"rows, and {MIN_FRAUDS} of each are needed."
        )
        return Verdict(sentence, False)

    day = (
        (test.time // DAY).numpy()
        if dates and test.time is not None
        else np.zeros(rows)
    )
    budget = budget or math.ceil(frauds / len(np.unique(day)))
    top = f"the top {budget:,}" + " a day" * dates
    draws, chance = _bootstrap(test)
    results = {
        name: Result(
            _measures(test.y, *scored)
            | {f"Precision of {top}": _precision(test.y, scored.score, day, budget)},
            (np.quantile(draws[name], 0.025), np.quantile(draws[name], 0.975)),
        )
        for name, scored in test.scored.items()
    }
    is_lucky = results[DETECTOR].measures["AP"] <= _luckiest(frauds, rows)
    if is_lucky or np.quantile(draws[DETECTOR] - chance, 0.025) <= 0:
        sentence = "The detector is no better than chance, as far as its test can show."
        return Verdict(sentence, False, results)
    low, high = np.quantile(draws[DETECTOR] - draws[BASELINE], [0.025, 0.975])
    rank = (
        "better than" if low > 0 else "worse than" if high < 0 else "about as well as"
    )
    precision = results[DETECTOR].measures[f"Precision of {top}"]
    sentence = (
        f"The detector works: {precision:.0%} of {top} were frauds, against "
        f"{frauds / rows:.1%} of all rows, and it ranks {rank} {BASELINE.lower()}."
    )
    return Verdict(sentence, True, results)


def _measures(y: Tensor, score: Tensor, threshold: float) -> dict[str, float]:
    alerted = score >= threshold
    caught = int(y[alerted].sum())
    return {
        "AP": metrics.average_precision(y, score),
        "AUC": metrics.auc(y, score),
        "Precision": caught / max(int(alerted.sum()), 1),
        "Recall": caught / int(y.sum()),
        "Brier score": float((score - y).square().mean()),
    }


def _precision(y: Tensor, score: Tensor, day: np.ndarray, budget: int) -> float:
    rows = pl.DataFrame({"y": y.numpy(), "score": score.numpy(), "day": day})
    is_top = pl.col("score").rank("ordinal", descending=True).over("day") <= budget
    return rows.filter(is_top).select(pl.col("y").mean()).item()


def _luckiest(frauds: int, rows: int) -> float:
    """The AP that random scores reach once in 200 tests."""
    rng, hits = np.random.default_rng(0), np.arange(1, frauds + 1)
    benign_above = (
        np.sort(rng.integers(rows - frauds + 1, size=frauds)) for _ in range(1000)
    )
    return np.quantile([np.mean(hits / (hits + each)) for each in benign_above], 0.995)


def _bootstrap(test: Backtest) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each model's AP and the fraud rate, under the same random weights of the rows.

    Frauds come in bursts, so the rows of one stretch of time share a weight too.
    """
    rng, y = np.random.default_rng(0), test.y.numpy() == 1
    block = np.arange(len(y)) * _BLOCKS // len(y)
    # AP needs only the weight of the rows that score at least as high as each fraud.
    ranks = {}
    for name, (score, _) in test.scored.items():
        levels = np.unique(score.numpy()[y])
        ranks[name] = len(levels) - levels.searchsorted(score.numpy(), "right")
    found, chance = {name: np.empty(_DRAWS) for name in ranks}, np.empty(_DRAWS)
    for draw in range(_DRAWS):
        weight = rng.standard_exponential(len(y))
        if test.time is not None:
            weight *= rng.standard_exponential(_BLOCKS)[block]
        chance[draw] = weight[y].sum() / weight.sum()
        for name, rank in ranks.items():
            hits = np.bincount(rank[y], weight[y])
            above = np.bincount(rank, weight).cumsum()[: len(hits)]
            found[name][draw] = (hits * hits.cumsum() / above).sum() / hits.sum()
    return found, chance
