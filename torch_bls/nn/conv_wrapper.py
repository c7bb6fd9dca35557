"""What it takes for PyG to treat a wrapper as the conv inside it."""

from typing import Any

from torch.nn import Parameter
from torch_geometric.nn import MessagePassing

_FORWARDED = ("aggr", "flow", "node_dim")
_STAGES = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
MESSAGE_HOOKS = [f"_{s}_forward_{when}hooks" for s in _STAGES for when in ("pre_", "")]


class ConvWrapper(MessagePassing):
    """Shares the options, message hooks and checkpoints of ``conv``.

    It is a ``MessagePassing`` that passes no message, because ``to_hetero`` tells
    convs from other layers by that type.
    """

    conv: MessagePassing

    def __init__(self, conv: MessagePassing) -> None:
        super().__init__(aggr=None)
        for name in _FORWARDED:
            delattr(self, name)
        for name in MESSAGE_HOOKS:
            setattr(self, name, getattr(conv, name))
        self.conv = conv
        self.training = conv.training

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "conv" not in self.__dict__.get("_modules", ()):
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
            name[0] == "_"
            or hasattr(type(self), name)
            or any(name in p for p in places)
        )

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

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Accepts the state of the bare conv too, and then starts the rest afresh."""
        own = [key for key in state_dict if key.startswith(prefix)]
        bare = prefix + "supervised" not in state_dict and not any(
            key.startswith(prefix + "conv.") for key in own
        )
        if bare and (own or not self.conv.state_dict()):
            self.reset_selection()
            for key in own:
                state_dict[f"{prefix}conv.{key[len(prefix) :]}"] = state_dict.pop(key)
            for key, value in self.state_dict().items():
                if not key.startswith("conv."):
                    state_dict[prefix + key] = value
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_selection(self) -> None:
        raise NotImplementedError
