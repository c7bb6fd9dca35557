"""From several models' logits to one probability, and to a threshold."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import precision_recall_curve
from torch import Tensor

_PULL = 10.0  # towards equal weights; a large validation set overrules it
_MIN_WEIGHT = 1e-3  # keeps the ranking where validation shows no signal


class Blend(NamedTuple):
    """Platt scaling of a weighted sum of logits."""

    weights: list[float]
    bias: float

    @classmethod
    def fit(cls, logits: Tensor, y: Tensor) -> "Blend":
        """Takes the ``[N, models]`` logits and the labels of validation nodes."""
        z, is_fraud = logits.double().numpy(), y.numpy() == 1
        centre, scale = z.mean(axis=0), z.std(axis=0).clip(min=1e-3)
        z = (z - centre) / scale
        # Platt's soft targets keep the weights finite when the classes separate.
        frauds, benign = is_fraud.sum(), (~is_fraud).sum()
        target = np.where(is_fraud, (frauds + 1) / (frauds + 2), 1 / (benign + 2))

        def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            bias, weights = parameters[0], parameters[1:]
            out, gap = z @ weights + bias, weights - weights.mean()
            error = expit(out) - target
            value = (np.logaddexp(0, out) - target * out).sum() + _PULL * gap @ gap
            return value, np.r_[error.sum(), error @ z + 2 * _PULL * gap]

        bounds = [(None, None)] + [(_MIN_WEIGHT, None)] * len(scale)
        found = minimize(loss, np.r_[0, np.ones_like(scale)], jac=True, bounds=bounds).x
        weights = found[1:] / scale
        return cls(weights.tolist(), float(found[0] - weights @ centre))

    def __call__(self, logits: Tensor) -> Tensor:
        weights = torch.tensor(self.weights, dtype=torch.float64)
        return ((logits.double() * weights).sum(dim=1) + self.bias).sigmoid().float()


def f1_threshold(y: Tensor, score: Tensor) -> float:
    """The threshold that gives the frauds their best F1 score."""
    precision, recall, thresholds = precision_recall_curve(y.numpy(), score.numpy())
    f1 = precision * recall / (precision + recall).clip(min=1e-12)
    return float(thresholds[f1[:-1].argmax()])


def shortlist(
    score: Tensor, candidates: Tensor, threshold: float, budget: int | None
) -> tuple[Tensor, Tensor]:
    """The candidates that reach the threshold, or else the best ``budget`` of them."""
    if budget is not None and budget < 0:
        raise ValueError(f"'budget' must be a number of nodes (got {budget})")
    if budget is None:
        candidates = candidates & (score >= threshold)
    nodes = candidates.nonzero().squeeze(1)
    nodes = nodes[score[nodes].argsort(descending=True, stable=True)][:budget]
    return nodes, score[nodes]
