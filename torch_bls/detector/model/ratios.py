"""Choosing ratios of two columns, which trees can only approximate by steps."""

import itertools

import torch
from torch import Tensor

from ..features.featurizer import Ratios, with_ratios
from .trees import QUICK, boost

_COLUMNS, _KEPT = 8, 6  # the most useful columns are paired, and the best pairs kept
_MIN_GAIN = 0.01  # of the validation loss


def useful_ratios(
    x: Tensor, categorical: Tensor, y: Tensor, train: Tensor, val: Tensor, seed: int
) -> Ratios:
    """The best ratios among numeric columns, or none if validation gains nothing."""
    numeric = (~categorical).nonzero().squeeze(1)
    if len(numeric) < 2:
        return []
    parts = [(x[nodes][:, numeric], y[nodes]) for nodes in (train, val)]

    def trial(ratios: Ratios) -> tuple[float, Tensor]:
        first, second = ((with_ratios(x, ratios).float(), y) for x, y in parts)
        trees = boost(first, second, seed, None, lambda: None, **QUICK)
        gain = torch.from_numpy(trees.feature_importance("gain"))
        return trees.best_score["valid_0"]["binary_logloss"], gain

    def best(gain: Tensor, count: int) -> list[int]:
        return gain.argsort(descending=True, stable=True)[:count].tolist()

    plain, gain = trial([])
    pairs = list(itertools.combinations(sorted(best(gain, _COLUMNS)), 2))
    kept = [pairs[n] for n in best(trial(pairs)[1][len(numeric) :], _KEPT)]
    if trial(kept)[0] > (1 - _MIN_GAIN) * plain:
        return []
    return [(int(numeric[above]), int(numeric[below])) for above, below in kept]
