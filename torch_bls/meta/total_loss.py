"""Eq. 7: the model's loss and those of its pseudo classifiers, under one weighting.

Every term is the ``weighted_loss`` of Eq. 3: the cross entropy of each training node,
times its weight ``theta``. The weights come from Eq. 2, or from another rule.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from ..nn.pseudo_classifier import as_logits
from .paper_rule import WeightedLabels, weighted_loss


class PseudoPrediction(NamedTuple):
    """The logits of Eq. 4 in one layer, and the labels that they should predict."""

    logits: Tensor
    labels: WeightedLabels


def total_loss(
    logits: Tensor,
    labels: WeightedLabels,
    layers: Iterable[PseudoPrediction],
    loss_fn: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Eq. 7: ``L = L_GNN + sum_l L_PSE[l]``.

    ``loss_fn`` maps the logits of the training nodes to their losses, and takes the
    place of cross entropy in ``L_GNN``.
    """
    if loss_fn is None:
        gnn_loss = weighted_loss(as_logits(logits), labels)
    else:
        gnn_loss = (labels.theta * loss_fn(logits.index_select(0, labels.rows))).sum()
    return add_pseudo_losses(gnn_loss, layers)


def add_pseudo_losses(loss: Tensor, layers: Iterable[PseudoPrediction]) -> Tensor:
    """``loss + sum_l L_PSE[l]``. Each ``L_PSE`` is Eq. 3 on a layer's pseudo logits."""
    for layer in layers:
        loss = loss + weighted_loss(layer.logits, layer.labels)
    return loss
