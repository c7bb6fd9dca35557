"""The types that the kernels take."""

import torch
from torch import Tensor

OptTensor = Tensor | None


def wide(dtype: torch.dtype) -> torch.dtype:
    """Sums, distances and losses are computed in float32, or else in float64."""
    return dtype if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype))


def by_rows(x: Tensor) -> Tensor:
    """A matrix whose rows are contiguous, wherever each of them starts."""
    return x if x.stride(-1) == 1 else x.contiguous()


def distinct(*tensors: OptTensor) -> list[OptTensor]:
    """``torch.compile`` refuses one tensor as two arguments of a ``Function``."""
    if not torch.compiler.is_compiling():
        return list(tensors)
    return [None if t is None else t.view_as(t) for t in tensors]
