"""What a ``BLSConv`` stores beside its modules, and the other states that it reads.

Version 2 has ``rho`` and the state of its search. Version 1 lacks them, and has a
``joins_types`` that is no longer read. The state of a bare conv has none of these.
"""

from typing import Any

import torch

from .rho import Rho

_RHO_OF_VERSION_1 = 0.5  # its default


def save(layer: Any, state: dict[str, Any], prefix: str) -> None:
    state[prefix + "rho"] = torch.tensor(layer.rho, dtype=torch.float64, device="cpu")
    search = layer._rho.search_state()
    state[prefix + "rho_search"] = state[prefix + "rho"].new_tensor(search)


def load(layer: Any, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
    """Takes its own entries out of ``state``, and leaves what a module can load."""
    if _is_bare(layer, state, prefix):
        _wrap(layer, state, prefix)
    is_version_1 = state.pop(prefix + "joins_types", None) is not None
    keys = prefix + "rho", prefix + "rho_search"
    if all(key in state for key in keys):
        restored = Rho(float(state.pop(keys[0])))
        restored.resume(state.pop(keys[1]).tolist())
        layer._rho = restored
    elif not is_version_1:
        missing += [key for key in keys if state.pop(key, None) is None]
    elif layer.is_auto:
        layer.rho = _RHO_OF_VERSION_1


def _is_bare(layer: Any, state: dict[str, Any], prefix: str) -> bool:
    own = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    if any(key == "supervised" or key.startswith("conv.") for key in own):
        return False
    return bool(own) or not layer.conv.state_dict()


def _wrap(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """The conv's entries move into it, and selection starts afresh."""
    layer.reset_selection()
    for key in [key for key in state if key.startswith(prefix)]:
        state[f"{prefix}conv.{key.removeprefix(prefix)}"] = state.pop(key)
    for key, value in layer.state_dict().items():
        if not key.startswith("conv."):
            state[prefix + key] = value
