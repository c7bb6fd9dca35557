"""Matching each layer's pseudo logits of a pass with the labels of their nodes."""

from collections import Counter

import torch
from torch import Tensor

from .calls import ModelPass
from .hetero import as_weighted_labels, propagate_labels
from .labels import Labels
from .readout import search_rho
from .total_loss import PseudoPrediction


def supervise(
    last: ModelPass, labels: Labels, theta: Tensor, distributed: bool
) -> list[PseudoPrediction]:
    """The pseudo classifiers' terms, with a ``theta`` for each training row.

    It also switches their layers' selection on, and advances the search for rho.
    """
    known, num_classes = labels.at_nodes(theta), labels.train.num_classes
    propagated = propagate_labels(last.calls, known, num_classes)
    by_type = {
        kind: as_weighted_labels(mass) for kind, mass in propagated.items()
    } | known
    # A layer that no label reaches goes on keeping every edge.
    calls = [call for call in last.calls if by_type.keys() >= set(call.types)]
    classifiers = {call.layer: call.layer.classifier for call in calls}
    sharing = Counter(classifiers.values())

    predictions = []
    for call in calls:
        count = sharing[classifiers[call.layer]]
        for kind, logits in call.sides():
            if 2 < logits.size(1) < num_classes:
                raise ValueError(
                    f"'y' has {num_classes} classes, but a pseudo classifier has "
                    f"{logits.size(1)}"
                )
            own = by_type[kind]
            if count > 1:  # A classifier that serves several relations counts once.
                own = own._replace(theta=own.theta / count)
            predictions.append(PseudoPrediction(logits, own))
    if torch.is_grad_enabled() and theta.size(0):
        for layer in classifiers:
            layer.on_loss()
    if last.searching:
        search_rho(last._replace(calls=calls), labels, known, propagated, distributed)
    return predictions
