"""The matrix products of a linear layer and of its gradients, without autograd.

An input may have fewer rows than the result. The missing rows count as zero and cost
nothing. In a mini-batch those are most rows: the last hop has no neighbours to sum,
and only the seeds and their neighbours get a gradient.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .dtypes import OptTensor, by_rows, cast, cast_all, wide
from .library import KERNELS

# Without wide vectors, as on Apple silicon, the platform's BLAS is the better choice.
_HAS_KERNEL = KERNELS.get("cpu") in ("avx2", "avx512")
_LARGEST_WEIGHT = 2**18  # numbers, which the kernel expects to find in the cache


def uses_kernel(x: Tensor, width: int) -> bool:
    """Whether the kernel multiplies ``x`` as it is into ``width`` columns."""
    is_float = _HAS_KERNEL and x.dtype == torch.float32 and x.is_cpu
    return is_float and x.size(1) * width <= _LARGEST_WEIGHT


@functools.cache
def _multiplied_as(dtype: torch.dtype, is_cpu: bool) -> torch.dtype:
    """Without oneDNN's support, torch multiplies halves many times slower."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None or not is_cpu:
        return dtype
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)
    return dtype if is_supported() else torch.float32


def product(
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: OptTensor,
    count: int,
    transposed: bool = False,
) -> Tensor:
    """``count`` rows of ``bias + sum(x @ weight.T)``; if transposed, ``x @ weight``."""
    given, width = weights[0].dtype, weights[0].size(int(transposed))
    dtype = _multiplied_as(given, xs[0].is_cpu)
    xs, (bias, *weights) = cast_all(dtype, *xs), cast_all(dtype, bias, *weights)
    if uses_kernel(xs[0], width):
        xs, weights = [by_rows(x) for x in xs], [by_rows(w) for w in weights]
        bias = None if bias is None else by_rows(bias)
        return cast(kernels.product(xs, weights, bias, transposed, count), given)
    out = None
    for x, weight in zip(xs, weights, strict=True):
        x, weight = x[:count], weight.t() if transposed else weight
        if out is None and len(x) == count:
            out = cast(
                F.linear(x, weight, bias), dtype
            )  # whatever autocast makes of it
            continue
        if out is None:
            out = x.new_zeros(count, width) if bias is None else bias.repeat(count, 1)
        out[: len(x)].addmm_(x, weight.t())
    assert out is not None
    return cast(out, given)


def weight_gradients(
    grad: Tensor, xs: Sequence[Tensor], has_bias: bool
) -> list[Tensor]:
    """``grad.T @ x`` for each input, and then the bias's; in float32 at the least."""
    real = wide(grad.dtype)
    grad, *xs = cast_all(_multiplied_as(grad.dtype, grad.is_cpu), grad, *xs)
    if uses_kernel(grad, xs[0].size(1) if xs else 0):
        xs = [by_rows(x) for x in xs]
        return kernels.weight_gradients(by_rows(grad), xs, has_bias)
    results = [cast(grad[: len(x)].t() @ x[: len(grad)], real) for x in xs]
    return [*results, cast(grad.sum(0), real)] if has_bias else results


def without_zero_rows(grad: Tensor) -> Tensor:
    """Cuts off the rows of zeros at the end, where that needs no wait for a device."""
    if not uses_kernel(grad, 0):
        return grad
    grad = by_rows(grad)
    count = kernels.used_rows(grad)
    return grad if count == grad.size(0) else grad[:count]


def accumulate(totals: list[Tensor], parts: list[Tensor]) -> list[Tensor]:
    """Adds one block's gradients to those of the earlier blocks, if there were any."""
    if not totals:
        return parts
    return [total.add_(part) for total, part in zip(totals, parts, strict=True)]
