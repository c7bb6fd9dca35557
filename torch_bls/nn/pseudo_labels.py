"""The pseudo labels of one call of a layer, and their way to the loss."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import GINConv, GINEConv, MessagePassing

from ..ops.aggregate import spread
from ..ops.graph import Graph, Neighbors
from .conv_call import ConvCall
from .last_pass import LastPass
from .pseudo_classifier import PseudoClassifier, as_logits

_PATIENCE = 5  # training passes without a pseudo loss before the user is told


class PseudoLabels(NamedTuple):
    """Logits ``[N, C]`` of the nodes that receive messages and of those that send."""

    target: Tensor
    source: Tensor | None = None  # None: the same nodes
    graph: Graph | None = None  # where there are two sides


def make_classifier(
    conv: MessagePassing, classifier: Module | tuple[Module, Module] | None
) -> Module:
    if classifier is not None:
        return classifier if isinstance(classifier, Module) else ModuleList(classifier)
    default = PseudoClassifier(_input_width(conv)).train(conv.training)
    like = next(conv.parameters(), None)
    return default if like is None else default.to(like.device, like.dtype)


def _input_width(conv: MessagePassing) -> Any:
    """The conv's input width where it can be known, so that nothing is lazy."""
    layer = conv
    if isinstance(conv, (GINConv, GINEConv)):
        layer = conv.nn[0] if isinstance(conv.nn, torch.nn.Sequential) else conv.nn
    for name in ("in_channels", "in_features", "channels"):
        if isinstance(width := getattr(layer, name, None), (int, tuple, list)):
            return width
    return -1


def predict(
    classifier: Module, call: ConvCall, graph: Graph | None, joins_types: Tensor
) -> PseudoLabels:
    x = call.features()
    if isinstance(x, Tensor):
        if isinstance(classifier, ModuleList):
            return PseudoLabels(
                as_logits(classifier[1](x)), as_logits(classifier[0](x))
            )
        return PseudoLabels(as_logits(classifier(x)))

    if isinstance(classifier, PseudoClassifier):
        pair = classifier(x)
    else:
        sides = classifier if isinstance(classifier, ModuleList) else [classifier] * 2
        pair = [as_logits(side(rows)) for side, rows in zip(sides, x, strict=True)]
    source, target = pair[::-1] if call.conv.flow == "target_to_source" else pair
    assert graph is not None
    # A device often has no telling features, and an account's own can mislead it
    # into dropping the evidence. So each side adds its neighbours' mean logit.
    if torch.compiler.is_compiling() or not joins_types.is_cpu or joins_types:
        source, target = (
            source + torch.where(joins_types, _mean(graph, target, True), 0),
            target + torch.where(joins_types, _mean(graph, source, False), 0),
        )
    return PseudoLabels(target, source, graph)


def _mean(graph: Graph, values: Tensor, transposed: bool) -> Tensor:
    sums = spread(Neighbors(graph), F.pad(values, (0, 1), value=1), transposed)
    return sums[:, :-1] / sums[:, -1:].clamp(min=1)


class Supervision(LastPass[PseudoLabels]):
    """Holds a layer's pseudo labels until a loss takes them, or says that none does."""

    def __init__(self) -> None:
        super().__init__()
        self.was_active: Tensor | None = None  # the layer's flag before the last loss
        self.versions: tuple[int, int] | None = None
        self.missed_losses = self.missed_steps = 0
        self.featureless = self._warned = False

    def record(self, layer: Any, call: ConvCall, labels: PseudoLabels, out: Any) -> Any:  # type: ignore[override]
        if _is_recomputing():
            return out
        first = out[0] if isinstance(out, tuple) else out
        same_pass = self.continues(call.target, layer.training)
        if not torch.compiler.is_compiling() and not same_pass:
            self._count_missed_loss(layer)
        super().record(labels, layer.training, same_pass)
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
        if _is_recomputing() and self.was_active is not None:
            return self.was_active
        return layer.supervised

    def _count_missed_loss(self, layer: Any) -> None:
        if not (layer.training and torch.is_grad_enabled()):
            return
        self.missed_losses = self.missed_losses + 1 if self.is_waiting() else 0
        if self.missed_losses == _PATIENCE and layer.rho < 1 and not layer.supervised:
            self.warn(
                f"Nothing trains the pseudo classifier of {layer}, so it keeps every "
                "edge. Take the loss from torch_bls.MetaReweighter, or add "
                "torch_bls.pseudo_loss(model, y, train_mask) to yours."
            )

    def warn_no_features(self, conv: MessagePassing) -> None:
        self.featureless = True
        if not torch.compiler.is_compiling():
            self.warn(
                f"BLSConv({conv}) keeps every edge, because it needs floating-point "
                "features at both ends. Give featureless nodes an embedding or ones."
            )

    def warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=1)


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running this pass a second time."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
