"""The two losses for rare classes that the paper compares BLS with."""

import torch
from torch import Tensor

from ..nn.pseudo_classifier import as_logits
from .losses import check_logits, cross_entropy
from .nodes import Nodes, labelled


def focal_loss(
    logits: Tensor, y: Tensor, index: Tensor, gamma: float = 2.0, alpha: float = 0.25
) -> Tensor:
    r"""Computes the focal loss (Lin et al., 2017), in which easy nodes count less.

    It is the mean of :math:`-\alpha_t (1 - p_t)^\gamma \log p_t`, where :math:`p_t` is
    the probability that the model gives to a node's own label.

    Args:
        logits: The model's output, as ``[N]``, ``[N, 1]`` or ``[N, C]``.
        y: The ``[N]`` labels: 0 for benign, 1 for fraud and negative for unknown.
        index: The training nodes, as a mask or indices. Unlabelled ones are skipped.
        gamma: How much less the easy nodes count. With 0, all count alike.
        alpha: The weight of a fraud. A benign node has the weight ``1 - alpha``.

    Returns:
        The loss, as a scalar.

    Example:
        >>> import torch
        >>> from torch_bls.meta import focal_loss
        >>> logits, y = torch.tensor([-2.0, -2.0, -2.0]), torch.tensor([0, 0, 1])
        >>> focal_loss(logits, y, torch.arange(3))
        tensor(0.1384)
    """
    if not (gamma >= 0 and 0 <= alpha <= 1):
        raise ValueError(
            f"'gamma' must not be negative, and 'alpha' must lie in [0, 1] "
            f"(got {gamma} and {alpha})"
        )
    nodes, loss = _losses(logits, y, index)
    # At 0 the power would have an infinite gradient for gamma < 1.
    doubt = (-torch.expm1(-loss)).clamp(min=torch.finfo(loss.dtype).tiny)
    weight = torch.full_like(loss, 1 - alpha).masked_fill(nodes.y > 0, alpha)
    return (weight * doubt**gamma * loss).sum() / max(len(loss), 1)


def class_balanced_loss(
    logits: Tensor, y: Tensor, index: Tensor, beta: float = 0.9999
) -> Tensor:
    r"""Computes cross entropy, weighted by effective class sizes (Cui et al., 2019).

    A class with :math:`n` nodes in ``index`` has the weight
    :math:`(1 - \beta) / (1 - \beta^n)`, and the result is the weighted mean.

    Args:
        logits: The model's output, as ``[N]``, ``[N, 1]`` or ``[N, C]``.
        y: The ``[N]`` labels: 0 for benign, 1 for fraud and negative for unknown.
        index: The training nodes, as a mask or indices. Unlabelled ones are skipped.
        beta: How strongly the classes are balanced. With 0 the loss is the plain mean,
            and with 1 each class has an equal share.

    Returns:
        The loss, as a scalar.

    Example:
        >>> import torch
        >>> from torch_bls.meta import class_balanced_loss
        >>> logits, y = torch.tensor([-2.0, -2.0, -2.0]), torch.tensor([0, 0, 1])
        >>> class_balanced_loss(logits, y, torch.arange(3))
        tensor(1.1269)
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"'beta' must lie in [0, 1] (got {beta})")
    nodes, loss = _losses(logits, y, index)
    size = nodes.y.bincount().double()
    weight = (1 / (size if beta == 1 else 1 - beta**size))[nodes.y]
    return ((weight / weight.sum()).to(loss.dtype) * loss).sum()


def _losses(logits: Tensor, y: Tensor, index: Tensor) -> tuple[Nodes, Tensor]:
    logits, nodes = as_logits(logits), labelled("index", index, y)
    check_logits(logits, nodes)
    return nodes, cross_entropy(logits.index_select(0, nodes.ids), nodes.y)
