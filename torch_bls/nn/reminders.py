"""Warnings for a layer whose pseudo classifier cannot learn."""

import warnings
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .record import Pass

_PATIENCE = 3  # steps in which a classifier learns nothing before the user is told


class Reminders:
    """Each layer warns at most once."""

    _checks_left = 100  # of the optimizer, whose parameters are fixed from the start

    def __init__(self) -> None:
        self._versions: tuple[int, int] | None = None
        self._missed_losses = self._missed_steps = 0
        self._has_warned = False

    def on_pass(self, layer: Any, current: Pass) -> None:
        if torch.compiler.is_compiling() or not (current.has_grad and layer.training):
            return
        self._missed_losses = self._missed_losses + 1 if current.displaced else 0
        may_select = layer.is_auto or layer.rho < 1
        if self._missed_losses == _PATIENCE and may_select and not layer.supervised:
            self._warn(
                f"Nothing trains the pseudo classifier of {layer}, so it keeps every "
                "edge. Take the loss from torch_bls.MetaReweighter, or add "
                "torch_bls.pseudo_loss(model, y, train_mask) to yours."
            )

    def on_loss(self, layer: Any) -> None:
        if self._checks_left == 0:
            return
        self._checks_left -= 1
        # An optimizer moves the version counters of the parameters that it holds.
        trained = [p for p in layer.classifier.parameters() if p.requires_grad]
        conv, classifier = (
            sum(p._version for p in parameters if not is_lazy(p))
            for parameters in (layer.conv.parameters(), trained)
        )
        if trained and self._versions is not None and conv != self._versions[0]:
            stood_still = classifier == self._versions[1]
            self._missed_steps = self._missed_steps + 1 if stood_still else 0
        self._versions = conv, classifier
        if self._missed_steps == _PATIENCE:
            self._warn(
                f"The optimizer does not update the pseudo classifier of {layer}, so "
                "it cannot select. Build the optimizer after wrapping the convs."
            )

    def on_missing_features(self, layer: Any) -> None:
        if not torch.compiler.is_compiling():
            self._warn(
                f"{layer} keeps every edge, because it needs floating-point features "
                "at both ends. Give featureless nodes an embedding or ones."
            )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=1)
