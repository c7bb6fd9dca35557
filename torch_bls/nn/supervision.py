"""The way of a layer's pseudo labels to a loss, and warnings where there is none."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing

from .conv_call import ConvCall
from .last_pass import LastPass
from .pseudo_labels import PseudoLabels

_PATIENCE = 3  # steps in which a classifier learns nothing before the user is told


class Supervision(LastPass[PseudoLabels]):
    """Holds a layer's pseudo labels until a loss takes them, or says that none does."""

    def __init__(self) -> None:
        super().__init__()
        self._was_active: Tensor | None = None  # the layer's flag before the last loss
        self._versions: tuple[int, int] | None = None
        self._missed_losses = self._missed_steps = 0
        self.featureless = self._warned = False

    def remember(
        self, layer: Any, call: ConvCall, labels: PseudoLabels, out: Any
    ) -> Any:
        if _is_recomputing():
            return out
        first = out[0] if isinstance(out, tuple) else out
        same_pass = self.continues(call.target, layer.training)
        if not torch.compiler.is_compiling() and not same_pass:
            self._count_missed_loss(layer)
        self.record(labels, layer.training, same_pass)
        if not (torch.is_grad_enabled() and isinstance(first, Tensor)):
            return out
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # DistributedDataParallel expects to reach every parameter from the output.
            zero = sum(p.flatten()[:0].sum() for p in layer.classifier.parameters())
            first = first + zero
            out = (first, *out[1:]) if isinstance(out, tuple) else first
        self.mark(first)
        return out

    def is_active(self, layer: Any) -> Tensor:
        """Whether the layer selects; for a recomputed pass, whether it did then."""
        if _is_recomputing() and self._was_active is not None:
            return self._was_active
        return layer.supervised

    def switch_on(self, layer: Any, joins_types: bool) -> None:
        """Notes that a loss has taken the layer's pseudo labels."""
        self._was_active = layer.supervised.clone()
        layer.supervised.fill_(True)
        if joins_types:
            layer.joins_types.fill_(True)
        self._count_missed_step(layer)

    def _count_missed_step(self, layer: Any) -> None:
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
                "it selects at random. Build the optimizer after wrapping the convs."
            )

    def _count_missed_loss(self, layer: Any) -> None:
        if not (layer.training and torch.is_grad_enabled()):
            return
        self._missed_losses = self._missed_losses + 1 if self.is_waiting() else 0
        if self._missed_losses == _PATIENCE and layer.rho < 1 and not layer.supervised:
            self._warn(
                f"Nothing trains the pseudo classifier of {layer}, so it keeps every "
                "edge. Take the loss from torch_bls.MetaReweighter, or add "
                "torch_bls.pseudo_loss(model, y, train_mask) to yours."
            )

    def warn_no_features(self, conv: MessagePassing) -> None:
        self.featureless = True
        if not torch.compiler.is_compiling():
            self._warn(
                f"BLSConv({conv}) keeps every edge, because it needs floating-point "
                "features at both ends. Give featureless nodes an embedding or ones."
            )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=1)


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running this pass a second time."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
