"""The gradients that Eq. 1 and 2 need, computed without touching the model's head."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from ..ops.dtypes import widen
from .head import LINEAR, Head, HeadCall, HeadPass
from .losses import cross_entropy, residual
from .nodes import Nodes
from .paper_rule import Classifier


def classifier_of(
    head: Head, last: HeadPass, logits: Tensor, rows: Tensor
) -> Classifier:
    """``rows`` holds the head's row for each row of ``logits``.

    Whatever the model adds to the head's output counts as a constant.
    """
    own = head.logits([call.out for call in last.calls])
    if own.size(1) != logits.size(1):
        raise ValueError(
            f"The head gives {own.size(1)} columns, but 'logits' has {logits.size(1)}. "
            "Pass the module that produces the logits as 'head'."
        )
    offset = logits - own.index_select(0, rows)
    if len(last.calls) == 1 and type(layer := last.calls[0].module) in LINEAR:
        return LinearClassifier(layer, last.features, rows, offset)
    return ReplayedClassifier(head, last.calls, rows, offset)


class LinearClassifier:
    """A node's gradient is the outer product of its residual and its features."""

    def __init__(self, layer: Any, h: Tensor, rows: Tensor, offset: Tensor) -> None:
        self._h, self._rows, self._offset = widen(h), rows, offset
        present = (p for p in (layer.weight, layer.bias) if p is not None)
        self.weights = [p.detach().to(self._h.dtype) for p in present]

    def _residual(self, weights: list[Tensor], nodes: Nodes) -> tuple[Tensor, Tensor]:
        h = self._h.index_select(0, self._rows[nodes.ids])
        return h, residual(F.linear(h, *weights) + self._offset[nodes.ids], nodes.y)

    def gradient(self, weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        h, r = self._residual(weights, nodes)
        r = r / max(len(h), 1)
        return [r.t() @ h, r.sum(dim=0)][: len(weights)]

    def inner_products(self, direction: list[Tensor], nodes: Nodes) -> Tensor:
        h, r = self._residual(self.weights, nodes)
        return (r * F.linear(h, *direction)).sum(dim=1)


class ReplayedClassifier:
    """Any other head, run again as a float64 copy without dropout.

    The inner products are the derivatives of the nodes' losses along the meta
    gradient. A central difference gives them for every kind of layer, where
    forward mode and double backward fail on sparse products.
    """

    _STEP = 1e-7

    def __init__(
        self, head: Head, calls: list[HeadCall], rows: Tensor, offset: Tensor
    ) -> None:
        def to_double(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            # (x, x) must stay one tensor.
            return seen.setdefault(id(tensor), tensor.detach().double())

        seen: dict[int, Tensor] = {}
        self._head, self._rows, self._offset = head, rows, offset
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
        return cross_entropy(
            logits[self._rows[nodes.ids]] + self._offset[nodes.ids], nodes.y
        )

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
