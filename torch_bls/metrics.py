"""Metrics for rare classes.

Each function skips the nodes whose label is negative, and counts every positive label
as fraud. It raises a ``ValueError`` unless both classes remain, with finite scores.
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
    """The ``[2, 2]`` confusion matrix, with a row for each true class."""
    is_fraud, scores = _known(y, score)
    return np.bincount(2 * is_fraud + (scores >= threshold), minlength=4).reshape(2, 2)


# scikit-learn takes a second to import, so each function imports what it needs.


def auc(y: Tensor, score: Tensor) -> float:
    """The area under the ROC curve (AUC).

    Args:
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        score: ``[N]`` or ``[N, 1]`` scores, in which higher means fraud.

    Returns:
        The chance that a fraud outscores a benign node. Random scores give 0.5.

    Example:
        >>> import torch
        >>> from torch_bls.metrics import auc
        >>> y = torch.tensor([1, 0, 1, 0, 0])
        >>> score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1])
        >>> round(auc(y, score), 3)
        0.833
    """
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_known(y, score)))


def average_precision(y: Tensor, score: Tensor) -> float:
    """The area under the precision-recall curve (AP).

    Args:
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        score: ``[N]`` or ``[N, 1]`` scores, in which higher means fraud.

    Returns:
        A number between 0 and 1. Random scores give about the share of frauds.

    Example:
        >>> import torch
        >>> from torch_bls.metrics import average_precision
        >>> y = torch.tensor([1, 0, 1, 0, 0])
        >>> score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1])
        >>> round(average_precision(y, score), 3)
        0.833
    """
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_known(y, score)))


def g_mean(y: Tensor, score: Tensor, threshold: float = 0.5) -> float:
    """The geometric mean of the recalls of both classes (G-Mean).

    Args:
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        score: ``[N]`` or ``[N, 1]`` scores, in which higher means fraud.
        threshold: A node with at least this score is predicted to be a fraud.

    Returns:
        A number between 0 and 1. It is 0 if all nodes get the same prediction.

    Example:
        >>> import torch
        >>> from torch_bls.metrics import g_mean
        >>> y = torch.tensor([1, 0, 1, 0, 0])
        >>> score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1])
        >>> round(g_mean(y, score, threshold=0.5), 3)
        0.816
    """
    counts = _confusion(y, score, threshold)
    return float((counts.diagonal() / counts.sum(axis=1)).prod() ** 0.5)


def f1_macro(y: Tensor, score: Tensor, threshold: float = 0.5) -> float:
    """The mean of the F1 scores of both classes.

    Args:
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        score: ``[N]`` or ``[N, 1]`` scores, in which higher means fraud.
        threshold: A node with at least this score is predicted to be a fraud.

    Returns:
        A number between 0 and 1.

    Example:
        >>> import torch
        >>> from torch_bls.metrics import f1_macro
        >>> y = torch.tensor([1, 0, 1, 0, 0])
        >>> score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1])
        >>> round(f1_macro(y, score, threshold=0.5), 3)
        0.8
    """
    counts = _confusion(y, score, threshold)
    return float((counts.diagonal() / (counts.sum(axis=0) + counts.sum(axis=1))).sum())


def best_threshold(y: Tensor, score: Tensor) -> float:
    """The threshold with the highest :func:`g_mean`. Choose it on validation nodes.

    Args:
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        score: ``[N]`` or ``[N, 1]`` scores, in which higher means fraud.

    Returns:
        One of the scores. Raise an alert for each node that scores at least as high.

    Example:
        >>> import torch
        >>> from torch_bls.metrics import best_threshold
        >>> y = torch.tensor([1, 0, 1, 0, 0])
        >>> score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1])
        >>> round(best_threshold(y, score), 3)
        0.6
    """
    from sklearn.metrics import roc_curve

    fpr, tpr, thresholds = roc_curve(*_known(y, score), drop_intermediate=False)
    return float(thresholds[1 + np.argmax((tpr * (1 - fpr))[1:])])


def recall_at_k(y: Tensor, score: Tensor, k: int | None = None) -> float:
    """The share of all frauds that are among the ``k`` highest scores.

    Scores that tie at the cut share the remaining places, so the order of the nodes
    does not matter.

    Args:
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        score: ``[N]`` or ``[N, 1]`` scores, in which higher means fraud.
        k: How many nodes you can review. By default it is the number of frauds.

    Returns:
        A number between 0 and 1.

    Example:
        >>> import torch
        >>> from torch_bls.metrics import recall_at_k
        >>> y = torch.tensor([1, 0, 1, 0, 0])
        >>> score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1])
        >>> recall_at_k(y, score, k=2)
        0.5
    """
    is_fraud, scores = _known(y, score)
    k = min(int(is_fraud.sum()) if k is None else k, len(scores))
    if k < 1:
        raise ValueError(f"'k' must be at least 1 (got {k})")
    cut = np.partition(scores, -k)[-k]
    above, tied = is_fraud[scores > cut], is_fraud[scores == cut]
    return float((above.sum() + (k - len(above)) * tied.mean()) / is_fraud.sum())
