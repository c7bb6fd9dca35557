"""Selection and sorting in plain torch: the oracle, and the stand-in for kernels."""

import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from .dtypes import OptTensor, wide


def distances(
    source: Tensor, target: Tensor, prob_source: Tensor, prob_target: Tensor
) -> Tensor:
    real = wide(prob_source.dtype)
    gaps = (prob_source.to(real)[source] - prob_target.to(real)[target]).abs()
    distance = gaps[:, 0]
    for c in range(1, gaps.size(1)):  # Class order fixes the rounding.
        distance = distance + gaps[:, c]
    return distance


def _thresholds(
    distance: Tensor, target: Tensor, size: int, numerator: int, denominator: int
) -> Tensor:
    """The threshold of each edge's target; NaN if that has nothing to drop."""
    is_number, zeros = ~distance.isnan(), target.new_zeros(size)
    degree = zeros.scatter_add(0, target, torch.ones_like(target))
    quota = (degree * numerator + denominator - 1) // denominator
    ascending, order = torch.where(is_number, distance, torch.inf).sort()
    place = torch.arange(target.size(0), device=target.device)
    by_row = (target[order] * target.size(0) + place).sort()[1]
    last_kept = degree.cumsum(0) - degree + quota - 1
    keeps_all = (quota == degree) | (
        zeros.scatter_add(0, target, is_number.long()) < quota
    )
    return torch.where(
        keeps_all[target], torch.nan, ascending[by_row[last_kept[target]]]
    )


def is_near(distance: Tensor, threshold: Tensor) -> Tensor:
    return (distance <= threshold) | threshold.isnan()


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
    target, size = target.long(), prob_target.size(0)
    distance = distances(source, target, prob_source, prob_target)
    return is_near(
        distance, _thresholds(distance, target, size, numerator, denominator)
    )


def entries(ptr: Tensor, col: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The column, row and position of each entry."""
    position = torch.arange(int(ptr[0]), int(ptr[-1]), device=col.device)
    return col[position].long(), torch.repeat_interleave(ptr.diff().long()), position


def select(
    ptr: Tensor,
    col: Tensor,
    loops: bool,
    source: Tensor,
    target: Tensor,
    numerator: int,
    denominator: int,
    active: OptTensor,
    with_mask: bool,
) -> tuple[Tensor, Tensor, OptTensor]:
    j, i, _ = entries(ptr, col)
    size, proper = len(target), (i != j) | (not loops)
    distance = distances(j, i, source, target)
    threshold = distance.new_full((size,), torch.nan)
    if active is None or active:
        threshold[i[proper]] = _thresholds(
            distance[proper], i[proper], size, numerator, denominator
        )
    keep = is_near(distance, threshold[i]) | ~proper
    degree = torch.stack([i[k].bincount(minlength=size) for k in (keep & proper, keep)])
    return threshold, degree.float(), keep if with_mask else None


def compress(
    row: Tensor, col: Tensor, num_rows: int, num_cols: int
) -> tuple[Tensor, Tensor, Tensor]:
    key, order = row.int().sort(stable=True)
    starts = torch.arange(num_rows + 1, device=row.device, dtype=torch.int32)
    return (
        torch.searchsorted(key, starts, out_int32=True),
        col.int()[order],
        order.int(),
    )


def transpose(
    ptr: Tensor, col: Tensor, id: OptTensor, num_cols: int
) -> tuple[Tensor, Tensor, Tensor]:
    row = ptr2index(ptr, output_size=len(col))
    ptr, col, order = compress(col, row, num_cols, len(ptr) - 1)
    return ptr, col, order if id is None else id[order]


def fingerprint(tensor: Tensor) -> Tensor:
    """A hash of an integer tensor's contents; the kernel's is another one."""
    value = tensor.flatten().long()
    value = value + torch.arange(len(value), device=value.device) * 0x1E3779B97F4A7C15
    for factor in (0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
        value = (value ^ (value >> 29)) * factor
    return (value ^ (value >> 32)).sum().view(1)
