"""The pseudo labels of one call of a layer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import GINConv, GINEConv, MessagePassing

from ..ops.aggregate import spread
from ..ops.graph import Graph, Neighbors
from .conv_call import ConvCall
from .pseudo_classifier import PseudoClassifier, as_logits


class PseudoLabels(NamedTuple):
    """Logits ``[N, C]`` of the nodes that receive messages and of those that send."""

    target: Tensor
    source: Tensor | None = None  # None: the same nodes
    graph: Graph | None = None  # where there are two sides
    nested: bool = True  # whether the targets are the first of the sources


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
    return PseudoLabels(target, source, graph, call.is_nested())


def _mean(graph: Graph, values: Tensor, transposed: bool) -> Tensor:
    sums = spread(Neighbors(graph), F.pad(values, (0, 1), value=1), transposed)
    return sums[:, :-1] / sums[:, -1:].clamp(min=1)
