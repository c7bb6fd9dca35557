"""Differentiable linear layers on many rows.

On the CPU, a product into fresh memory spends longer on page faults than on its
arithmetic. Here results go to huge pages, and whatever else a product needs is made
for one block of rows at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from . import kernels, plain
from .dtypes import OptTensor, cast, cast_all, without_autocast
from .library import is_eager, kernels_check_indices
from .products import (
    accumulate,
    product,
    uses_kernel,
    weight_gradients,
    without_zero_rows,
)

_BLOCK_NUMBERS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 2**12, 2**13  # of a block
_TALL = 2**11  # rows, from which the faster products repay an autograd Function

# glibc hands freed memory back to the system beyond twice the largest block that it
# has seen freed, up to 32 MiB. So without this, each block would fault its pages anew.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def is_tall(x: Tensor) -> bool:
    """Whether this module is faster than torch on this matrix."""
    if not (is_eager() and kernels_check_indices(x)):
        return False
    return x.size(0) >= _TALL and x.size(1) > 0


def row_blocks(x: Tensor, count: int | None = None, width: int = 0) -> list[slice]:
    """Runs of the first ``count`` rows, for products as wide as ``x`` or ``width``."""
    count = x.size(0) if count is None else count
    if not is_tall(x) or count == 0:
        return [slice(0, count)]
    size = min(max(_BLOCK_NUMBERS // max(x.size(1), width), _FEWEST_ROWS), _MOST_ROWS)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a linear layer with this weight multiplies."""
    device = "cpu" if weight.is_cpu else weight.device.type
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


def fit(xs: Sequence[Tensor], weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether the shapes and types agree. If not, torch's own product says why."""
    for x, weight in zip(xs, weights, strict=True):
        if x.size(1) != weight.size(1) or x.dtype != weight.dtype == dtype:
            return False
    return True


def empty_rows(like: Tensor, count: int) -> Tensor:
    """``count`` rows like those of ``like``, on huge pages where that can be had."""
    if like.dim() == 2 and kernels_check_indices(like):
        return kernels.empty(like, count, like.size(1))
    return like.new_empty(count, *like.shape[1:])


class Rows:
    """A matrix that is written a block at a time."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        self._count, self._dtype = count, dtype
        self.whole: Tensor

    def write(self, rows: slice, block: Tensor) -> None:
        if block.size(0) == self._count:
            self.whole = cast(block, self._dtype)
            return
        if rows.start == 0:
            self.whole = empty_rows(block[:0].to(self._dtype), self._count)
        self.whole[rows] = block


def _by_torch(num_inputs: int, *tensors: Any) -> tuple[Tensor, ...]:
    xs, weights, biases = _unpack(num_inputs, tensors)
    outs = []
    for row, bias in zip(weights, biases, strict=True):
        out = F.linear(xs[0], row[0], bias)
        for x, weight in zip(xs[1:], row[1:], strict=True):
            out = torch.addmm(out, x, weight.t())
        outs.append(out)
    return tuple(outs)


def _unpack(count: int, tensors: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
    """The inputs; then, for each output, a weight for each input and a bias."""
    starts = range(count, len(tensors), count + 1)
    weights = [tensors[start : start + count] for start in starts]
    return tensors[:count], weights, [tensors[start + count] for start in starts]


def _cut(
    tensors: Sequence[Tensor], rows: slice, blocks: list[slice]
) -> Sequence[Tensor]:
    return tensors if len(blocks) == 1 else [tensor[rows] for tensor in tensors]


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        xs, weights, biases = _unpack(count, tensors)
        size, first = xs[0].size(0), weights[0][0]
        blocks = [slice(0, size)]  # The kernel writes its result in place.
        if not (uses_kernel(xs[0], first.size(0)) and first.dtype == xs[0].dtype):
            blocks = row_blocks(xs[0], width=first.size(0))
        ctx.count, ctx.blocks = count, blocks
        ctx.save_for_backward(*tensors)
        outs = [Rows(size, first.dtype) for _ in weights]
        for rows in blocks:
            block = _cut(xs, rows, blocks)
            for out, row, bias in zip(outs, weights, biases, strict=True):
                out.write(rows, product(block, row, bias, rows.stop - rows.start))
        return tuple(out.whole for out in outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[OptTensor, ...]:
        tensors, count, blocks = ctx.saved_tensors, ctx.count, ctx.blocks
        xs, weights, biases = _unpack(count, tensors)
        if torch.is_grad_enabled():
            dtype = weights[0][0].dtype
            return None, *plain.differentiate(
                lambda *ts: _by_torch(count, *cast_all(dtype, *ts)), tensors, *grads
            )
        used, needs = [without_zero_rows(g) for g in grads], ctx.needs_input_grad[1:]
        at_inputs = {i: Rows(len(x), x.dtype) for i, x in enumerate(xs) if needs[i]}
        at_maps: list[list[Any]] = [[] for _ in grads]
        for rows in blocks:
            block, size = _cut(used, rows, blocks), rows.stop - rows.start
            for i, out in at_inputs.items():
                column = [row[i] for row in weights]
                out.write(rows, product(block, column, None, size, transposed=True))
            inputs = _cut(xs, rows, blocks)
            for o, (grad, bias) in enumerate(zip(block, biases, strict=True)):
                parts = weight_gradients(grad, inputs, bias is not None)
                at_maps[o] = accumulate(at_maps[o], parts)
        results = [at_inputs[i].whole if needs[i] else None for i in range(count)]
        for parts, bias in zip(at_maps, biases, strict=True):
            results += [*parts, None] if bias is None else parts
        return None, *results


def linears(
    xs: Sequence[Tensor], maps: Sequence[tuple[Sequence[Tensor], OptTensor]]
) -> tuple[Tensor, ...]:
    """``bias + sum(x @ weight.T)`` for each ``(weights, bias)``, in one pass."""
    parameters = [tensor for weights, bias in maps for tensor in (*weights, bias)]
    dtype = compute_dtype(maps[0][0][0])
    if not (is_tall(xs[0]) and all(fit(xs, weights, dtype) for weights, _ in maps)):
        return _by_torch(len(xs), *xs, *parameters)
    return _Linear.apply(len(xs), *xs, *cast_all(dtype, *parameters))


def linear(xs: Sequence[Tensor], weights: Sequence[Tensor], bias: OptTensor) -> Tensor:
    """``bias + sum(x @ weight.T)``"""
    return linears(xs, [(weights, bias)])[0]


def widening_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``F.linear`` in the type of ``weight``, even under autocast.

    It makes no copy of all of ``x`` in that type.
    """
    with without_autocast(x):
        if not is_tall(x):
            return F.linear(cast(x, weight.dtype), weight.contiguous(), bias)
        return _Linear.apply(1, x, weight, bias)[0]
