"""Watching a model's classifier, without touching what it computes."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module, ModuleDict

from ..nn.node_types import as_key, edge_type_of
from ..nn.pseudo_classifier import as_logits
from ..nn.record import Record, Watch, is_exporting, is_recomputing, take
from .labels import NodeType

LINEAR = (torch.nn.Linear, pyg.Linear)
_CONVS = (pyg.MessagePassing, pyg.HeteroConv)


class HeadCall(NamedTuple):
    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any


class HeadPass(NamedTuple):
    """The head's part of the last forward pass."""

    calls: list[HeadCall]
    features: Tensor  # [rows, F], the input of its last layer
    linear_out: Any  # the output of that layer
    displaced: bool  # whether no loss had taken the pass before it


class _Tap(Record[HeadCall]):
    """A forward hook. In a copy or a pickle of the model it does nothing."""

    is_enabled = False

    def __call__(self, module: Module, args: Any, kwargs: Any, out: Any) -> None:
        if self.is_enabled and not (is_recomputing() or is_exporting()):
            current = self.current(module.training)
            if current.has_grad:  # Of several calls, the last stands for the head.
                current.calls = [HeadCall(module, args, kwargs, out)]


class Head:
    """The classifier F of Eq. 1: one module, or the convs whose outputs it sums."""

    def __init__(self, model: Module, head: Module | None, node_type: NodeType) -> None:
        head = find_head(model) if head is None else head
        if not any(module is head for module in model.modules()):
            raise ValueError(
                "'head' must be a module of 'model', such as its last layer"
            )
        self.node_type, self.parts = node_type, _parts(head, node_type)
        # An MLP represents a node best at the input of its last layer.
        last = find_head(self.parts[0])
        self._feature_layer = last if isinstance(last, LINEAR) else self.parts[0]
        self._hooks = {module: _Tap() for module in [*self.parts, self._feature_layer]}
        for module, hook in self._hooks.items():
            hook.is_enabled = True
            handle = module.register_forward_hook(hook, with_kwargs=True)
            weakref.finalize(self, handle.remove)
        weakref.finalize(self, Watch(model, self._hooks).remove)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Its hooks stay on if it is copied with its model, as for a new process."""
        vars(self).update(state)
        for hook in self._hooks.values():
            hook.is_enabled = True

    def take(self) -> HeadPass | None:
        records = [(hook, module.training) for module, hook in self._hooks.items()]
        passes = dict(zip(self._hooks, take(records), strict=True))
        if (last := passes[self._feature_layer]) is None or not last.calls:
            return None
        [call] = last.calls
        h = self.select(call.args[0] if call.args else next(iter(call.kwargs.values())))
        h = h[1] if isinstance(h, (tuple, list)) else h
        calls = [c for part in self.parts if (p := passes[part]) for c in p.calls]
        return HeadPass(calls, h.detach(), call.out, last.displaced)

    def select(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if self.node_type not in value:
            raise ValueError(f"Pass the labelled 'node_type', one of {list(value)}")
        return value[self.node_type]

    def logits(self, outputs: list[Any]) -> Tensor:
        parts = [self.select(o[0] if isinstance(o, tuple) else o) for o in outputs]
        return as_logits(sum(parts[1:], parts[0]))


def find_head(model: Module) -> Module:
    """``model.head``, or else the linear layer or conv that was added last."""
    if isinstance(model, (*LINEAR, *_CONVS)) or _is_typed(model):
        return model
    if isinstance(head := model._modules.get("head"), Module):
        return head
    for child in reversed(list(model.children())):
        if isinstance(head := find_head(child), (*LINEAR, *_CONVS)) or _is_typed(head):
            return head
    return model


def _is_typed(module: Module) -> bool:
    """Whether this is one layer, copied for each node or edge type."""
    return isinstance(module, ModuleDict) and any(
        isinstance(child, (*LINEAR, *_CONVS, pyg.MLP)) for child in module.children()
    )


def _parts(head: Module, node_type: NodeType) -> list[Module]:
    if not isinstance(head, ModuleDict):
        return [head]
    if isinstance(node_type, tuple):
        wanted = list(map(as_key, node_type))
        parts = [module for key, module in head.items() if edge_type_of(key) == wanted]
    else:
        parts = [
            module
            for key, module in head.items()
            if (edge_type_of(key) or [key])[-1] == as_key(str(node_type))
        ]
    if not parts:
        raise ValueError(
            f"The head serves {list(head)}: pass one of them as 'node_type'"
        )
    return parts
