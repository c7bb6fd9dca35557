"""First-order gradients of a head's loss, on a stand-in for the head."""

import copy
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from ..ops.dtypes import widen
from .head import LINEAR, Head, HeadCall
from .losses import cross_entropy, residual
from .nodes import Nodes


class Classifier(Protocol):
    weights: list[Tensor]

    def gradient(self, weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        """The gradient of the nodes' mean loss at these weights."""

    def inner_products(self, direction: list[Tensor], nodes: Nodes) -> Tensor:
        """Each node's gradient at the current weights, times ``direction``."""


def classifier_of(head: Head, calls: list[HeadCall], h: Tensor) -> Classifier:
    if len(calls) == 1 and type(calls[0].module) in LINEAR:
        return LinearClassifier(calls[0].module, h)
    return ReplayedClassifier(head, calls)


class LinearClassifier:
    """A node's gradient is the outer product of its residual and its features."""

    def __init__(self, layer: Any, h: Tensor) -> None:
        self._h = widen(h)
        present = (p for p in (layer.weight, layer.bias) if p is not None)
        self.weights = [p.detach().to(self._h.dtype) for p in present]
        self._rows: dict[int, Tensor] = {}

    def _features(self, nodes: Nodes) -> Tensor:
        if id(nodes) not in self._rows:
            self._rows[id(nodes)] = self._h.index_select(0, nodes.ids)
        return self._rows[id(nodes)]

    def gradient(self, weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        h = self._features(nodes)
        r = residual(F.linear(h, *weights), nodes.y) / max(len(h), 1)
        return [r.t() @ h, r.sum(dim=0)][: len(weights)]

    def inner_products(self, direction: list[Tensor], nodes: Nodes) -> Tensor:
        h = self._features(nodes)
        r = residual(F.linear(h, *self.weights), nodes.y)
        return (r * F.linear(h, *direction)).sum(dim=1)


class ReplayedClassifier:
    """Any other head, run again as a float64 copy without dropout.

    The inner products are the derivatives of the nodes' losses along the meta
    gradient. A central difference gives them for every kind of layer, where
    forward mode and double backward fail on sparse products.
    """

    _STEP = 1e-7

    def __init__(self, head: Head, calls: list[HeadCall]) -> None:
        def to_double(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            # (x, x) must stay one tensor.
            return seen.setdefault(id(tensor), tensor.detach().double())

        seen: dict[int, Tensor] = {}
        self._head = head
        self._inputs = tree_map_only(
            Tensor, to_double, [(c.args, c.kwargs) for c in calls]
        )
        self._copies = copy.deepcopy(
            torch.nn.ModuleList(c.module for c in calls)
        ).double()
        for module in self._copies.modules():
            module.training &= isinstance(module, _BatchNorm)
        self._parameters = [p for p in self._copies.parameters() if not is_lazy(p)]
        self.weights = [p.requires_grad_().detach().clone() for p in self._parameters]

    def _losses(self, weights: list[Tensor], nodes: Nodes) -> Tensor:
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.detach().copy_(weight)
        calls = zip(self._copies, self._inputs, strict=True)
        logits = self._head.logits(
            [part(*args, **kwargs) for part, (args, kwargs) in calls]
        )
        return cross_entropy(logits[nodes.ids], nodes.y)

    def gradient(self, weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        with torch.enable_grad():
            loss = self._losses(weights, nodes).sum() / max(len(nodes.ids), 1)
            return list(
                torch.autograd.grad(loss, self._parameters, materialize_grads=True)
            )

    def inner_products(self, direction: list[Tensor], nodes: Nodes) -> Tensor:
        length = torch.stack([d.norm() for d in direction]).norm()
        step = self._STEP / length.clamp(min=1e-30)
        pairs = list(zip(self.weights, direction, strict=True))
        up, down = (
            self._losses([w + s * d for w, d in pairs], nodes) for s in (step, -step)
        )
        return (up - down) / (2 * step)
