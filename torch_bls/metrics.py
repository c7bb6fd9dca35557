"""Metrics for rare classes.

Each takes ``[N]`` labels and scores, in which higher means fraud, and skips the
nodes whose label is negative.
"""

import numpy as np
import torch
from torch import Tensor

from .ops.inputs import as_labels

__all__ = [
    "auc",
    "average_precision",
    "best_threshold",
    "f1_macro",
    "g_mean",
    "recall_at_k",
]


def _known(y: Tensor, score: Tensor) -> tuple[np.ndarray, np.ndarray]:
    y = as_labels(torch.as_tensor(y)).cpu()
    score = torch.as_tensor(score).detach().cpu().double()
    if score.shape not in ((len(y),), (len(y), 1)):
        raise ValueError(
            f"Expected one score for each of the {len(y)} labels (got the shape "
            f"{list(score.shape)}). From two logits, take logits.softmax(-1)[:, 1]."
        )
    is_fraud, score = (y > 0)[y >= 0], score.flatten()[y >= 0]
    if is_fraud.all() or not is_fraud.any():
        raise ValueError("A metric needs both benign and fraud nodes")
    if not score.isfinite().all():
        raise ValueError("Some scores are not finite")
    return is_fraud.numpy(), score.numpy()


def _confusion(y: Tensor, score: Tensor, threshold: float) -> np.ndarray:
    """The number of nodes by label, in rows, and by alert."""
    is_fraud, scores = _known(y, score)
    return np.bincount(2 * is_fraud + (scores >= threshold), minlength=4).reshape(2, 2)


# scikit-learn takes a second to import, so each function imports what it needs.


def auc(y: Tensor, score: Tensor) -> float:
    """The area under the ROC curve."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_known(y, score)))


def average_precision(y: Tensor, score: Tensor) -> float:
    """The area under the precision-recall curve (AP)."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_known(y, score)))


def g_mean(y: Tensor, score: Tensor, threshold: float = 0.5) -> float:
    """The geometric mean of both classes' recalls, alerting from ``threshold`` up."""
    counts = _confusion(y, score, threshold)
    return float((counts.diagonal() / counts.sum(axis=1)).prod() ** 0.5)


def f1_macro(y: Tensor, score: Tensor, threshold: float = 0.5) -> float:
    """The mean of the two classes' F1 scores, alerting from ``threshold`` up."""
    counts = _confusion(y, score, threshold)
    return float((counts.diagonal() / (counts.sum(axis=0) + counts.sum(axis=1))).sum())


def best_threshold(y: Tensor, score: Tensor) -> float:
    """The threshold with the highest G-Mean. Choose it on validation nodes."""
    from sklearn.metrics import roc_curve

    fpr, tpr, thresholds = roc_curve(*_known(y, score), drop_intermediate=False)
    return float(thresholds[1 + np.argmax((tpr * (1 - fpr))[1:])])


def recall_at_k(y: Tensor, score: Tensor, k: int | None = None) -> float:
    """The share of the frauds among the ``k`` highest scores.

    ``k`` is by default the number of frauds. Scores tied at the cut share the
    remaining places, so the order of the nodes does not matter.
    """
    is_fraud, scores = _known(y, score)
    k = min(int(is_fraud.sum()) if k is None else k, len(scores))
    if k < 1:
        raise ValueError(f"'k' must be at least 1 (got {k})")
    cut = np.partition(scores, -k)[-k]
    above, tied = is_fraud[scores > cut], is_fraud[scores == cut]
    return float((above.sum() + (k - len(above)) * tied.mean()) / is_fraud.sum())
