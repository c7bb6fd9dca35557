"""A conv's linear layers: by their weights where that is the same as calling them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric.nn import Linear

from ...ops import dense

HOOKS = [
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
]


def is_hooked(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_plain(module: Any, kinds: tuple[type, ...] = (Linear, torch.nn.Linear)) -> bool:
    """Whether it has no hook, and is neither parametrised, lazy nor a subclass."""
    if type(module) not in kinds or is_hooked(module) or "forward" in module.__dict__:
        return False
    return all(
        p is None or type(p) in (Parameter, Tensor) for p in module._parameters.values()
    )


def apply_all(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Each layer's result, in one pass over ``x``."""
    if not (dense.is_tall(x) and all(is_plain(layer) for layer in layers)):
        return tuple(layer(x) for layer in layers)
    return dense.linears([x], [([layer.weight], layer.bias) for layer in layers])
