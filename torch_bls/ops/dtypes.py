"""The types that the kernels take."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

OptTensor = Tensor | None


def wide(dtype: torch.dtype) -> torch.dtype:
    """Sums, distances and losses are computed in float32, or else in float64."""
    return dtype if dtype == torch.float64 else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)``, but many times faster where there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def cast_all(dtype: torch.dtype, *tensors: OptTensor) -> list[Any]:
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]


def widen(x: Tensor) -> Tensor:
    return cast(x, wide(x.dtype))


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Switches autocast off on the device of ``x``, at no cost where it is off."""
    device = "cpu" if x.is_cpu else x.device.type
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def by_rows(x: Tensor) -> Tensor:
    """A matrix whose rows are contiguous, wherever each of them starts."""
    return x if x.stride(-1) == 1 else x.contiguous()


def distinct(*tensors: OptTensor) -> list[OptTensor]:
    """``torch.compile`` refuses one tensor as two arguments of a ``Function``."""
    if not torch.compiler.is_compiling():
        return list(tensors)
    return [None if t is None else t.view_as(t) for t in tensors]
