"""Cross entropy for heads with one logit or with one for each class."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from . import kernels, plain
from .dtypes import OptTensor, cast
from .library import is_eager, kernels_check_indices


def fraud_logit(logits: Tensor) -> Tensor:
    """The log-odds of any class but the benign one."""
    if logits.size(1) == 1:
        return logits.squeeze(1)  # Unlike an index, its gradient is no copy.
    fraud = logits[:, 1] if logits.size(1) == 2 else logits[:, 1:].logsumexp(dim=1)
    return fraud - logits[:, 0]


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """The loss of each row. One logit stands for every class but the benign one."""
    if logits.size(1) > 2:
        return F.cross_entropy(logits, y, reduction="none")
    z = fraud_logit(logits)
    return F.binary_cross_entropy_with_logits(z, (y > 0).to(z.dtype), reduction="none")


def weighted_cross_entropy(
    logits: Tensor, rows: Tensor, y: Tensor, weight: Tensor
) -> Tensor:
    """``sum(weight * cross_entropy(logits[rows], y))``, for float32 or float64 logits.

    Rows may repeat. Those past the last of ``logits``, which a trimmed layer lacks,
    are left out.
    """
    weight = cast(weight, logits.dtype)
    has_kernel = logits.size(1) <= 2 and is_eager() and kernels_check_indices(logits)
    if has_kernel and not weight.requires_grad:
        return _WeightedCrossEntropy.apply(logits, rows, y, weight)
    return _by_torch(logits, rows, y, weight)


def _by_torch(logits: Tensor, rows: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    size = logits.size(0)
    picked = F.pad(logits, (0, 0, 0, 1)).index_select(0, rows.clamp(max=size))
    return (weight * (rows < size) * cross_entropy(picked, y)).sum()


class _WeightedCrossEntropy(Function):
    """One kernel gives the loss and its gradient, where torch takes twenty."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        loss, gradient = kernels.binary_cross_entropy(
            *[t.contiguous() for t in tensors]
        )
        ctx.save_for_backward(gradient, *tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        gradient, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(plain.differentiate(_by_torch, tensors, grad))
        return gradient * grad, None, None, None
