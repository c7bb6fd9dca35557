"""The pseudo labels of one call of a layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import GINConv, GINEConv, MessagePassing

from ..ops.graph import Graph
from .conv_call import ConvCall
from .probe import Probe
from .pseudo_classifier import PseudoClassifier, as_logits, to_probability


class PseudoLabels(NamedTuple):
    """Logits ``[N, C]`` of the nodes that receive messages and of those that send."""

    target: Tensor
    source: Tensor | None = None  # None: the same as `target`

    def probabilities(self) -> tuple[Tensor, Tensor]:
        """Those of the sources and of the targets."""
        target = to_probability(self.target)
        return target if self.source is None else to_probability(self.source), target


class LayerCall(NamedTuple):
    """What a loss needs to know of one call of a layer."""

    labels: PseudoLabels
    probe: Probe | None
    num_targets: int | None
    graph: Graph | None  # These two only where the layer was given a pair.
    pair: tuple[Tensor, Tensor] | None

    @staticmethod
    def of(
        call: ConvCall, labels: PseudoLabels, probe: Probe | None, graph: Graph | None
    ) -> "LayerCall":
        if not call.is_bipartite:
            return LayerCall(labels, probe, call.num_targets, None, None)
        # Scoring must not keep the features alive.
        pair = call.source.detach(), call.target.detach()
        kept = pair if torch.is_grad_enabled() else None
        return LayerCall(labels, probe, labels.target.size(0), graph, kept)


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


def predict(classifier: Module, call: ConvCall) -> PseudoLabels:
    """Each node's pseudo label follows from its own features alone."""
    x = call.features()
    if isinstance(classifier, ModuleList) or not isinstance(x, Tensor):
        pair = (x, x) if isinstance(x, Tensor) else x
        if isinstance(classifier, PseudoClassifier):
            logits = classifier(pair)
        else:
            is_pair = isinstance(classifier, ModuleList)
            sides: Any = classifier if is_pair else [classifier] * 2
            logits = [as_logits(g(rows)) for g, rows in zip(sides, pair, strict=True)]
        # With this flow PyG reads a pair as (target, source).
        is_flipped = call.is_bipartite and call.conv.flow == "target_to_source"
        return PseudoLabels(*(logits if is_flipped else logits[::-1]))
    return PseudoLabels(as_logits(classifier(x)))
