"""What it takes for PyG to treat a wrapper as the conv inside it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch_geometric.nn import MessagePassing

_FORWARDED = ("aggr", "flow", "node_dim")
_MASKS = ("_edge_mask", "_loop_mask", "_apply_sigmoid")  # which explainers set
_STAGES = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
MESSAGE_HOOKS = [f"_{s}_forward_{when}hooks" for s in _STAGES for when in ("pre_", "")]


class ConvWrapper(MessagePassing):
    """Shares the options, message hooks and checkpoints of ``conv``.

    It is a ``MessagePassing`` that passes no message, because ``to_hetero`` tells
    convs from other layers by that type. Among ``modules()`` it takes the conv's
    place, so that ``get_num_hops`` and explainers meet each conv once.
    """

    conv: MessagePassing

    def __init__(self, conv: MessagePassing) -> None:
        super().__init__(aggr=None)
        for name in (*_FORWARDED, *_MASKS):
            delattr(self, name)
        for name in MESSAGE_HOOKS:
            setattr(self, name, getattr(conv, name))
        self.conv = conv
        self.training = conv.training

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if _is_private(name) or "conv" not in self.__dict__.get("_modules", ()):
                raise
            return getattr(self._modules["conv"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        conv = self.__dict__.get("_modules", {}).get("conv")
        if conv is not None and not self._owns(name) and hasattr(conv, name):
            setattr(conv, name, value)
        else:
            super().__setattr__(name, value)

    def _owns(self, name: str) -> bool:
        places = self.__dict__, self._modules, self._buffers
        return (
            _is_private(name)
            or hasattr(type(self), name)
            or any(name in p for p in places)
        )

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Module]]:
        for name, module in super().named_modules(*args, **kwargs):
            if module is self.conv and not torch.compiler.is_compiling():
                module = Module.__new__(Module)  # the conv's state, without its type
                module.__dict__ = self.conv.__dict__
            yield name, module

    @property
    def explain(self) -> bool | None:
        """The wrapped conv's ``explain``."""
        return self.conv.explain

    @explain.setter
    def explain(self, explain: bool | None) -> None:
        if "conv" in self._modules:
            self.conv.explain = explain

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "edge_type_weight":
            raise TypeError(
                "to_hetero_with_bases merges all node and edge types, which hides them "
                "from BLSConv. Use to_hetero or HeteroConv."
            )
        super().register_parameter(name, param)


def reaching(out: Any, module: Module) -> Any:
    """``out``, from which DistributedDataParallel can reach ``module``'s parameters."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return out
    if isinstance(out, tuple):
        return reaching(out[0], module), *out[1:]
    if not (torch.is_grad_enabled() and isinstance(out, torch.Tensor)):
        return out
    return out + sum(p.flatten()[:0].sum() for p in module.parameters())


def _is_private(name: str) -> bool:
    return name.startswith("_") and name not in _MASKS
