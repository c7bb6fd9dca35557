"""Selecting each node's top-rho neighbours, on the kernels or their twins."""

import functools
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from . import kernels, plain, reference
from .cache import derive
from .checks import check_csr, check_index_type, check_same_device, diagnosed_by
from .dtypes import cast, wide
from .library import define, kernels_check_indices, uses_kernels
from .prepared import Graph, Neighbors, Selection
from .traced import graph_operator

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_MAX_DENOMINATOR = 2**31 - 1


def check_rho(rho: float) -> float:
    if not 0 < rho <= 1:
        raise ValueError(f"'rho' must lie in (0, 1] (got {rho})")
    return float(rho)


@functools.lru_cache(maxsize=64)
def as_fraction(rho: float) -> tuple[int, int]:
    """The simple fraction that ``rho`` stands for, so that 0.07 x 100 is 7."""
    limit = int(min(max(10**6, 1000 / check_rho(rho)), _MAX_DENOMINATOR))
    fraction = Fraction(rho).limit_denominator(limit)
    return max(fraction, Fraction(1, _MAX_DENOMINATOR)).as_integer_ratio()


def _as_pair(prob: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Source and target probabilities, as contiguous matrices of one dtype."""
    pair = prob if isinstance(prob, (tuple, list)) else (prob, prob)
    if len(pair) != 2 or not all(isinstance(side, Tensor) for side in pair):
        raise TypeError("'prob' must be a tensor or a (source, target) pair of tensors")
    for side in pair:
        if side.dtype not in _FLOATS:
            raise TypeError(f"'prob' must be floating point (got {side.dtype})")
        if side.dim() not in (1, 2) or 0 in side.shape[1:]:
            raise ValueError(f"'prob' must be [N] or [N, C] (got {list(side.shape)})")
    source, target = (side[:, None] if side.dim() == 1 else side for side in pair)
    if source.size(1) != target.size(1):
        raise ValueError(
            f"'prob' has {source.size(1)} classes for the sources "
            f"but {target.size(1)} for the targets"
        )
    dtype = wide(source.dtype if source.dtype == torch.float64 else target.dtype)
    return _as_matrix(source, dtype), _as_matrix(target, dtype)


def _as_matrix(prob: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(prob.detach() if prob.requires_grad else prob, dtype).contiguous()


def select_neighbors(
    rowptr: Tensor, col: Tensor, prob: Tensor | tuple[Tensor, Tensor], rho: float
) -> Tensor:
    r"""Keeps, for each node, the neighbours whose pseudo labels are nearest its own.

    Row :math:`i` keeps the :math:`\lceil \rho \cdot |\mathcal{N}_i| \rceil` edges
    with the highest affinity :math:`S_{ij} = 1 - \|p_i - p_j\|_1` (Eq. 5). It also
    keeps the edges that tie with the last of them, and NaN ranks last. So the result
    depends neither on the order of the edges nor on the device.

    Args:
        rowptr: The ``[M + 1]`` row pointers of a CSR graph, as int32 or int64. The
            neighbours of node ``i`` are ``col[rowptr[i]:rowptr[i + 1]]``.
        col: The ``[E]`` neighbours, as int32 or int64.
        prob: The ``[N]`` or ``[N, C]`` pseudo labels. On a bipartite graph it is a
            ``(source, target)`` pair: ``col`` indexes the first, and the second has
            ``M`` rows.
        rho: The share to keep, in ``(0, 1]``. It is read as the nearest simple
            fraction, so that 0.07 of 100 neighbours is exactly 7.

    Returns:
        An ``[E]`` bool mask of the kept edges.

    Example:
        >>> import torch
        >>> from torch_bls.ops import select_neighbors
        >>> rowptr, col = torch.tensor([0, 2, 2, 2]), torch.tensor([1, 2])
        >>> select_neighbors(rowptr, col, torch.tensor([0.9, 0.1, 0.8]), rho=0.5)
        tensor([False,  True])
    """
    for name, index in (("rowptr", rowptr), ("col", col)):
        check_index_type(name, index)
        if index.dim() != 1:
            raise ValueError(f"'{name}' must have one dimension (got {index.dim()})")
    source, target = _as_pair(prob)
    if rowptr.size(0) != target.size(0) + 1:
        raise ValueError(
            f"'rowptr' needs one entry more than 'prob' has target nodes "
            f"(got {rowptr.size(0)} for {target.size(0)})"
        )
    check_same_device(rowptr=rowptr, col=col, source=source, target=target)
    run = _select_csr_op if torch.compiler.is_compiling() else _select_csr
    return run(rowptr, col, source, target, check_rho(rho))


def _select_csr(
    rowptr: Tensor, col: Tensor, source: Tensor, target: Tensor, rho: float
) -> Tensor:
    def check() -> None:
        check_csr(rowptr, col, source.size(0))

    if not col.is_cpu:
        # The CUDA kernel is safe on any input, so a missed edit needs no hash.
        derive(("valid", source.size(0)), (col, rowptr), check, may_hash=False)
    elif (
        not kernels_check_indices(col) or int(rowptr[0]) or int(rowptr[-1]) != len(col)
    ):
        check()
    run: Any = kernels.select if uses_kernels(col.device) else reference.select
    rows = rowptr.contiguous(), col.contiguous(), False
    with diagnosed_by(check):
        return run(*rows, source, target, *as_fraction(rho), None, True)[2]


_select_csr_op = define(
    "select_neighbors(Tensor rowptr, Tensor col, Tensor source, Tensor target,"
    " float rho) -> Tensor",
    _select_csr,
    lambda rowptr, col, *_: col.new_empty(col.shape, dtype=torch.bool),
)


def select(
    graph: Graph,
    prob: Tensor | tuple[Tensor, Tensor],
    rho: Tensor,
    active: Tensor | None = None,
) -> Neighbors:
    """The neighbours that each node keeps; all of them if ``active`` is false.

    ``rho`` is a CPU scalar. As tensors, neither it nor ``active`` makes
    ``torch.compile`` start again when it changes.
    """
    source, target = _as_pair(prob)
    found = _thresholds(Neighbors(graph), source, target, rho, active)
    return Neighbors(graph, Selection(source, target, *found))


@graph_operator(
    "thresholds(Tensor source, Tensor target, Tensor rho, Tensor? active)"
    " -> (Tensor, Tensor)",
    lambda _, source, target, *__: (
        target.new_empty(target.size(0)),
        target.new_empty(2, target.size(0), dtype=torch.float32),
    ),
)
def _thresholds(
    neighbors: Neighbors,
    source: Tensor,
    target: Tensor,
    rho: Tensor,
    active: Tensor | None,
) -> tuple[Tensor, Tensor]:
    graph = neighbors.graph
    run = kernels.select if uses_kernels(graph.device) else reference.select
    if active is not None and active.device != graph.device:
        active = active.to(graph.device)
    rows = *graph.by_target[:2], graph.loops
    return run(*rows, source, target, *as_fraction(float(rho)), active, False)[:2]


@graph_operator(
    "edge_mask() -> Tensor",
    lambda n: torch.empty(n.num_slots, dtype=torch.bool, device=n.graph.device),
)
def edge_mask(neighbors: Neighbors) -> Tensor:
    """Whether each edge counts, in the caller's order."""
    if not uses_kernels(neighbors.graph.device):
        return plain.mask(neighbors)
    return kernels.mask(*neighbors.arguments())
