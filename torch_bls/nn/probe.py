"""A layer's output at two values of rho, for the search to compare."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .conv_call import ConvCall
from .modes import evaluating
from .rho import Share

_RANDOM = (torch.nn.Dropout, torch.nn.AlphaDropout, torch.nn.Dropout1d, torch.nn.RReLU)


class Probe(NamedTuple):
    """One row for each node that receives messages."""

    input: Tensor
    current: Tensor
    other: Tensor


def probed(
    run: Callable[[Share], Any], current: Share, other: Share, call: ConvCall
) -> tuple[Any, Probe]:
    """``run(current)`` and the probe. Hooks on the conv see the real call last."""
    needs_eval = _depends_on_mode(call.conv)  # Dropout would drown the difference.
    with torch.no_grad(), evaluating([call.conv] if needs_eval else []):
        at_other = _first(run(other))
        at_current = _first(run(current)) if needs_eval else None
    out = run(current)
    if at_current is None:
        at_current = _first(out).detach().clone()  # The model may go on in place.
    parts = call.source if call.is_pair_reversed else call.target, at_current, at_other
    return out, Probe(*(call.rows(part) for part in parts))


def _first(out: Any) -> Any:
    return out[0] if isinstance(out, tuple) else out


def _depends_on_mode(conv: Module) -> bool:
    """Whether it may draw random numbers or keep running statistics in training."""
    for module in conv.modules():
        if not type(module).__module__.startswith(("torch.", "torch_geometric.")):
            return True
        rate = getattr(module, "dropout", 0)
        if any(rate) if isinstance(rate, list) else rate:
            return True
        if isinstance(module, _RANDOM) or hasattr(module, "running_mean"):
            return True
    return False
