"""Every kernel of ``csrc/`` in plain torch: the oracle, and the stand-in.

Row ``i`` holds the entries ``begin[i]:end[i]``. ``csrc/kernels.h`` gives the
formulas and shapes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter as grouped_sum
from torch_geometric.utils import softmax as grouped_softmax

from .dtypes import OptTensor, wide


def _locate(begin: Tensor, end: Tensor, col: Tensor) -> tuple[Tensor, Tensor]:
    """The row of each entry, and whether it lies in that row and not in a gap."""
    position = torch.arange(col.numel(), device=col.device, dtype=begin.dtype)
    row = torch.searchsorted(begin, position, right=True).sub_(1).clamp_(min=0)
    return row, (begin[row] <= position) & (position < end[row])


def kept_edges(
    source: Tensor,
    target: Tensor,
    prob_source: Tensor,
    prob_target: Tensor,
    numerator: int,
    denominator: int,
) -> Tensor:
    """The selection among edges in any order, from ``[N, C]`` probabilities.

    It uses only operators that ``torch.export`` and ONNX take with dynamic sizes.
    """
    real, target = wide(prob_source.dtype), target.long()
    gaps = (prob_source.to(real)[source] - prob_target.to(real)[target]).abs()
    distance = gaps[:, 0]
    for c in range(1, gaps.size(1)):  # Class order fixes the rounding.
        distance = distance + gaps[:, c]
    is_number = ~distance.isnan()
    distance = torch.where(is_number, distance, torch.inf)

    zeros = target.new_zeros(prob_target.size(0))
    degree = zeros.scatter_add(0, target, torch.ones_like(target))
    quota = (degree * numerator + denominator - 1) // denominator
    ascending, order = distance.sort()
    place = torch.arange(target.size(0), device=target.device)
    by_row = (target[order] * target.size(0) + place).sort()[1]
    last_kept = degree.cumsum(0) - degree + quota - 1
    threshold = ascending[by_row[last_kept[target]]]
    needs_nan = zeros.scatter_add(0, target, is_number.long()) < quota
    return (distance <= threshold) & (is_number | needs_nan[target])


def select(
    begin: Tensor,
    end: Tensor,
    col: Tensor,
    source: Tensor,
    target: Tensor,
    numerator: int,
    denominator: int,
) -> Tensor:
    row, inside = _locate(begin, end, col)
    kept = kept_edges(col[inside], row[inside], source, target, numerator, denominator)
    return (~inside).masked_scatter(inside, kept)


def _kept(
    begin: Tensor, end: Tensor, col: Tensor, slot: OptTensor, keep: OptTensor
) -> tuple[Tensor, Tensor, Tensor]:
    row, kept = _locate(begin, end, col)
    if slot is None:
        slot = torch.arange(col.numel(), device=col.device)
    if keep is not None:
        kept &= keep[slot]
    return row[kept], col[kept].long(), slot[kept].long()


def _leaky_slope(z: Tensor, slope: float) -> Tensor:
    return torch.full_like(z, slope).masked_fill(z > 0, 1)


def _place(values: Tensor, slot: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, values.size(1)).index_copy(0, slot, values)


def _sum(
    i: Tensor,
    j: Tensor,
    e: Tensor,
    size: int,
    x: Tensor,
    weight: OptTensor,
    scale_i: OptTensor,
    scale_j: OptTensor,
    gate: OptTensor,
    slope: float,
) -> Tensor:
    message = x[j] if gate is None else _leaky_slope(x[j] + gate[i], slope)
    if weight is not None:
        message = message * weight[e, :, None]
    if scale_j is not None:
        message = message * scale_j[j, None, None]
    out = grouped_sum(message, i, dim_size=size)
    return out if scale_i is None else out * scale_i[:, None, None]


def aggregate(*args: Any) -> Tensor:
    return _sum(*_kept(*args[:5]), len(args[0]), *args[5:])


def scatter(*args: Any) -> Tensor:
    i, j, e = _kept(*args[:5])
    x, weight, row_scale, col_scale, gate, slope, num_cols = args[5:]
    return _sum(j, i, e, num_cols, x, weight, col_scale, row_scale, gate, slope)


def score(
    begin: Tensor,
    end: Tensor,
    col: Tensor,
    slot: OptTensor,
    keep: OptTensor,
    source: Tensor,
    target: Tensor,
    att: OptTensor,
    slope: float,
) -> Tensor:
    i, j, e = _kept(begin, end, col, slot, keep)
    if att is None:
        terms = source[j] * target[i]
    else:
        terms = att * F.leaky_relu(source[j] + target[i], slope)
    return _place(terms.sum(-1), e, len(col))


def softmax(
    begin: Tensor,
    end: Tensor,
    col: Tensor,
    slot: OptTensor,
    keep: OptTensor,
    source: OptTensor,
    target: OptTensor,
    edge: OptTensor,
    slope: float,
    alpha: OptTensor,
    grad: OptTensor,
) -> Tensor:
    i, j, e = _kept(begin, end, col, slot, keep)
    parts = ((source, j), (target, i), (edge, e))
    z = torch.stack([part[at] for part, at in parts if part is not None]).sum(0)
    if alpha is None or grad is None:
        out = grouped_softmax(F.leaky_relu(z, slope), i, num_nodes=len(begin))
    else:
        mean = grouped_sum(alpha[e] * grad[e], i, dim_size=len(begin))
        out = alpha[e] * (grad[e] - mean[i]) * _leaky_slope(z, slope)
    return _place(out, e, len(col))


def row_sum(
    begin: Tensor,
    end: Tensor,
    col: Tensor,
    slot: OptTensor,
    keep: OptTensor,
    value: OptTensor,
) -> Tensor:
    i, _, e = _kept(begin, end, col, slot, keep)
    terms = (
        torch.ones_like(e, dtype=torch.float32)[:, None] if value is None else value[e]
    )
    return grouped_sum(terms, i, dim_size=len(begin))


def _sort(
    row: Tensor, section: Tensor, col: Tensor, ids: Tensor, num_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.int32 if 3 * num_rows + 3 < 2**31 else torch.int64  # sorts faster
    key, order = (3 * row.to(dtype) + section).sort(stable=True)
    starts = torch.arange(3 * num_rows + 3, device=row.device, dtype=dtype)
    ptr = torch.searchsorted(key, starts, out_int32=True).view(-1, 3).t()
    return ptr.contiguous(), col.int()[order], ids.int()[order]


def compress(
    row: Tensor, col: Tensor, num_rows: int, num_cols: int, loops: bool
) -> tuple[Tensor, Tensor, Tensor]:
    added = torch.arange(num_rows if loops else 0, device=row.device, dtype=row.dtype)
    given = ((row == col) & loops).to(torch.uint8) + 1
    section = torch.cat([given, given.new_zeros(len(added))])
    ids = torch.arange(len(section), device=row.device)
    return _sort(
        torch.cat([row, added]), section, torch.cat([col, added]), ids, num_rows
    )


def transpose(ptr: Tensor, col: Tensor, num_cols: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = torch.arange(len(col), device=col.device, dtype=ptr.dtype)
    key = torch.searchsorted(ptr.t().flatten(), ids, right=True, out_int32=True) - 1
    return _sort(col, key % 3, key // 3, ids, num_cols)


def fingerprint(tensor: Tensor) -> Tensor:
    """A hash of an integer tensor's contents; the kernel's is another one."""
    value = tensor.flatten().long()
    value = value + torch.arange(len(value), device=value.device) * 0x1E3779B97F4A7C15
    for factor in (0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
        value = (value ^ (value >> 29)) * factor
    return (value ^ (value >> 32)).sum().view(1)
