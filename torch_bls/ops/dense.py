"""Linear layers on many rows: torch's own products, a block of rows at a time.

On the CPU, a product into fresh memory spends longer on page faults than on its
arithmetic. Here each block stays in the cache, and results go to huge pages.
"""

import functools
import platform
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from . import kernels, plain
from .dtypes import OptTensor, wide
from .library import kernels_check_indices

_BLOCK_NUMBERS = 2**19
_FEWEST_ROWS = 2**11  # in a block that oneDNN multiplies
_TALL = 2**13
_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)

# glibc hands freed memory back to the system beyond twice the largest block that it
# has seen freed, up to 32 MiB. So without this, each block would fault its pages anew.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def is_tall(x: Tensor) -> bool:
    """Whether blocks pay for this matrix."""
    if torch.compiler.is_compiling() or not kernels_check_indices(x):
        return False
    is_large = x.size(0) >= _TALL and x.size(1) > 0
    return is_large and not torch._C._are_functorch_transforms_active()


def row_blocks(x: Tensor, count: int | None = None, width: int = 0) -> list[slice]:
    """Runs of the first ``count`` rows, for products as wide as ``x`` or ``width``.

    oneDNN compiles code for each shape, so all but the last have a power of two.
    """
    count = x.size(0) if count is None else count
    if not is_tall(x):
        return [slice(0, count)]
    most = max(_BLOCK_NUMBERS // max(x.size(1), width), 2 * _FEWEST_ROWS)
    blocks, start = [], 0
    while (left := count - start) >= _FEWEST_ROWS:
        blocks.append(
            slice(start, start := start + (1 << min(most, left).bit_length() - 1))
        )
    return blocks + [slice(start, count)] * (left > 0 or not blocks)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a linear layer with this weight multiplies."""
    device = weight.device.type
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


@functools.cache
def _multiplied_as(dtype: torch.dtype, is_cpu: bool) -> torch.dtype:
    """Without oneDNN's support, torch multiplies halves many times slower."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None or not is_cpu:
        return dtype
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)
    return dtype if is_supported() else torch.float32


def _suits_onednn(x: Tensor, width: int, narrowest: int) -> bool:
    rows = x.size(0)
    return (
        (rows >= _TALL or (rows >= _FEWEST_ROWS and rows & (rows - 1) == 0))
        and min(x.size(1), width) >= narrowest
        and x.dtype == torch.float32
        and x.is_cpu
        and _HAS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
    )


def product(xs: Sequence[Tensor], weights: Sequence[Tensor], bias: OptTensor) -> Tensor:
    """``bias + sum(x @ weight.T)`` for one block, without gradient."""
    out, dtype = None, _multiplied_as(weights[0].dtype, xs[0].is_cpu)
    bias = None if bias is None else bias.to(dtype)
    for x, weight in zip(xs, weights, strict=True):
        x, weight = x.to(dtype), weight.to(dtype)
        is_onednn = _suits_onednn(x, weight.size(0), 16)
        if out is None and is_onednn:
            out = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        elif out is None:
            out = F.linear(x, weight, bias).to(dtype)  # whatever autocast makes of it
        elif is_onednn:
            out = torch.ops.mkldnn._linear_pointwise.binary(x, out, weight, None, "add")
        else:
            out.addmm_(x, weight.t())
    assert out is not None
    return out.to(weights[0].dtype)


class WeightGradients:
    """Sums ``grad.T @ x`` over blocks, for each pair of a gradient and an input."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.sums: list[Tensor] = []

    def add(self, grads: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        converted: dict[int, Tensor] = {}

        def opaque(x: Tensor) -> Tensor:
            if id(x) not in converted:
                converted[id(x)] = x.to_mkldnn()
            return converted[id(x)]

        dtype = _multiplied_as(self._dtype, xs[0].is_cpu)
        grads, xs = ([x.to(dtype) for x in side] for side in (grads, xs))
        parts = []
        for grad in grads:
            for x in xs:
                if _suits_onednn(x, grad.size(1), 32):
                    like = x.new_empty(grad.size(1), x.size(1))
                    run = torch.ops.aten.mkldnn_linear_backward_weights
                    parts.append(run(opaque(grad), opaque(x), like, False)[0])
                else:
                    parts.append(grad.t() @ x)
        if not self.sums:
            self.sums = [part.to(wide(self._dtype)) for part in parts]
            return
        for total, part in zip(self.sums, parts, strict=True):
            total += part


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
            self.whole = block.to(self._dtype)
            return
        if rows.start == 0:
            self.whole = empty_rows(block[:0].to(self._dtype), self._count)
        self.whole[rows] = block


def for_forward(weight: Tensor, is_tall: bool) -> Tensor:
    """oneDNN is faster on a weight that is stored transposed, unless it is narrow."""
    return weight.t().contiguous().t() if is_tall and len(weight) >= 16 else weight


def _unblocked(num_inputs: int, *tensors: Any) -> tuple[Tensor, ...]:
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


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        xs, weights, biases = _unpack(count, tensors)
        ctx.count, ctx.blocks = count, row_blocks(xs[0], width=len(weights[0][0]))
        ctx.save_for_backward(*tensors)
        weights = [[for_forward(weight, True) for weight in row] for row in weights]
        outs = [Rows(len(xs[0]), row[0].dtype) for row in weights]
        with torch.autocast("cpu", enabled=False):
            for rows in ctx.blocks:
                block = [x[rows] for x in xs]
                for out, row, bias in zip(outs, weights, biases, strict=True):
                    out.write(rows, product(block, row, bias))
        return tuple(out.whole for out in outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[OptTensor, ...]:
        tensors, count = ctx.saved_tensors, ctx.count
        xs, weights, biases = _unpack(count, tensors)
        dtype = weights[0][0].dtype
        if torch.is_grad_enabled():
            return None, *plain.differentiate(
                lambda *ts: _unblocked(
                    count, *(t if t is None else t.to(dtype) for t in ts)
                ),
                tensors,
                *grads,
            )
        needs = ctx.needs_input_grad[1:]
        at_inputs = {i: Rows(len(x), x.dtype) for i, x in enumerate(xs) if needs[i]}
        at_weights = WeightGradients(dtype)
        for rows in ctx.blocks:
            block = [grad[rows] for grad in grads]
            for i, out in at_inputs.items():
                out.write(rows, product(block, [row[i].t() for row in weights], None))
            at_weights.add(block, [x[rows] for x in xs])
        results = [at_inputs[i].whole if needs[i] else None for i in range(count)]
        for o, (grad, bias) in enumerate(zip(grads, biases, strict=True)):
            results += at_weights.sums[o * count : (o + 1) * count]
            results.append(None if bias is None else grad.sum(0))
        return None, *results


def linears(
    xs: Sequence[Tensor], maps: Sequence[tuple[Sequence[Tensor], OptTensor]]
) -> tuple[Tensor, ...]:
    """``bias + sum(x @ weight.T)`` for each ``(weights, bias)``, in one pass."""
    parameters = [tensor for weights, bias in maps for tensor in (*weights, bias)]
    first = maps[0][0][0]
    dtype = compute_dtype(first)
    fits = all(
        x.size(1) == weight.size(1)
        and (x.dtype == weight.dtype or dtype != first.dtype)
        for weights, _ in maps
        for x, weight in zip(xs, weights, strict=True)
    )
    if not (fits and is_tall(xs[0])):  # What does not fit gets torch's own message.
        return _unblocked(len(xs), *xs, *parameters)
    cast = [None if tensor is None else tensor.to(dtype) for tensor in parameters]
    return _Linear.apply(len(xs), *xs, *cast)


def linear(xs: Sequence[Tensor], weights: Sequence[Tensor], bias: OptTensor) -> Tensor:
    """``bias + sum(x @ weight.T)``"""
    return linears(xs, [(weights, bias)])[0]


def widening_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``F.linear`` in the type of ``weight``, without a copy of all of ``x`` in it."""
    if x.dtype == weight.dtype or not is_tall(x):
        return F.linear(x.to(weight.dtype), weight, bias)
    return _Linear.apply(1, x, weight, bias)[0]
