"""The types that the kernels take."""

import torch
from torch import Tensor

OptTensor = Tensor | None


def wide(dtype: torch.dtype) -> torch.dtype:
    """Sums, distances and losses are computed in float32, or else in float64."""
    return dtype if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype))
