"""Differentiable sums over selected edges, with no ``[E, F]`` tensor.

Features may have any floating type, and are summed in float32 or float64. Weights
and scales have the type of that sum.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import kernels, plain
from .dtypes import OptTensor, by_rows, cast, distinct, wide
from .library import uses_kernels
from .prepared import Neighbors
from .traced import graph_operator

_PASS_BYTES = 256  # of a feature row, as in csrc/cpu/aggregate.cpp


def _num_rows(neighbors: Neighbors, transposed: bool) -> int:
    return neighbors.graph.num_sources if transposed else neighbors.graph.num_targets


def _kernel_arguments(
    neighbors: Neighbors, transposed: bool, x: Tensor, terms: Sequence[OptTensor]
) -> tuple[bool, tuple[Any, ...]]:
    """Whether the graph has a schedule of its own, which yields all rows at once."""
    x, (weight, row_scale, col_scale, base, base_scale) = by_rows(x), terms
    row_bytes = min(x.size(1) * x.element_size(), _PASS_BYTES)
    edges = neighbors.arguments(transposed, row_bytes, weight is not None)
    base = None if base is None else by_rows(base)
    return bool(edges[-1]), (*edges, x, weight, row_scale, col_scale, base, base_scale)


def first_sums(
    neighbors: Neighbors,
    transposed: bool,
    x: Tensor,
    terms: Sequence[OptTensor],
    dtype: torch.dtype,
    count: int,
) -> Tensor:
    """At least ``count`` rows of :func:`aggregate`, without gradient.

    ``terms`` are its optional arguments.
    """
    is_scheduled, arguments = _kernel_arguments(neighbors, transposed, x, terms)
    count = _num_rows(neighbors, transposed) if is_scheduled else count
    return kernels.aggregate(*arguments, dtype, 0, count)


def sums_in_blocks(
    neighbors: Neighbors,
    transposed: bool,
    x: Tensor,
    terms: Sequence[OptTensor],
    dtype: torch.dtype,
    blocks: Iterable[slice],
) -> Iterator[Tensor]:
    """As :func:`first_sums`, for each of these runs of rows."""
    is_scheduled, arguments = _kernel_arguments(neighbors, transposed, x, terms)
    if is_scheduled:
        whole = kernels.aggregate(
            *arguments, dtype, 0, _num_rows(neighbors, transposed)
        )
        return (whole[rows] for rows in blocks)
    return (kernels.aggregate(*arguments, dtype, r.start, r.stop) for r in blocks)


@graph_operator(
    "sum_edges(bool transposed, Tensor x, Tensor? weight, Tensor? row_scale,"
    " Tensor? col_scale, Tensor? base, Tensor? base_scale, ScalarType dtype) -> Tensor",
    lambda n, back, x, *rest: x.new_empty(
        _num_rows(n, back), x.size(1), dtype=rest[-1]
    ),
)
def _sum(neighbors: Neighbors, transposed: bool, x: Tensor, *rest: Any) -> Tensor:
    if not uses_kernels(x.device):
        return plain.aggregate(neighbors, transposed, x, *rest)
    count = _num_rows(neighbors, transposed)
    return first_sums(neighbors, transposed, x, rest[:-1], rest[-1], count)


@graph_operator(
    "dot_edges(Tensor source, Tensor target) -> Tensor",
    lambda n, source, _: source.new_empty(n.num_slots, dtype=wide(source.dtype)),
)
def _dots(neighbors: Neighbors, source: Tensor, target: Tensor) -> Tensor:
    edges = neighbors.arguments(False, source.size(1) * source.element_size(), True)
    return kernels.edge_dots(*edges, by_rows(source), by_rows(target))


def _scaled(x: Tensor, scale: OptTensor) -> Tensor:
    return x if scale is None else x * scale[:, None]


class _Aggregate(Function):
    """A ``base_scale`` without a ``base`` means that the base is ``x``."""

    @staticmethod
    def forward(
        ctx: Any, neighbors: Neighbors, dtype: torch.dtype, x: Tensor, *terms: OptTensor
    ) -> Tensor:
        weight, _, _, base, base_scale = terms
        ctx.neighbors, ctx.dtype, ctx.has_base = neighbors, x.dtype, base is not None
        is_factor = weight is not None or base_scale is not None
        ctx.save_for_backward(x if is_factor else None, *terms[:3], base_scale)
        base = x if base_scale is not None else base
        return _sum(neighbors, False, x, *terms[:3], base, base_scale, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        x, weight, row_scale, col_scale, own_scale = ctx.saved_tensors
        neighbors, needs = ctx.neighbors, ctx.needs_input_grad[2:]
        grad_x = grad_weight = grad_scale = None
        twice = torch.is_grad_enabled()  # Under create_graph=True, plain torch runs.
        if needs[0]:
            own = None if own_scale is None else grad.to(ctx.dtype)
            terms = weight, col_scale, row_scale, own, own_scale
            run = plain.aggregate if twice else _sum
            grad_x = run(neighbors, True, grad, *terms, ctx.dtype)
        if needs[1]:
            source, target = _scaled(x, col_scale), _scaled(grad, row_scale)
            dtype = torch.promote_types(source.dtype, target.dtype)
            dots = plain.edge_dots if twice else _dots
            grad_weight = dots(neighbors, source.to(dtype), target.to(dtype))
        if needs[5]:
            real = own_scale.dtype
            grad_scale = torch.dot(x.flatten().to(real), grad.flatten().to(real))[None]
        grad_base = grad if ctx.has_base else None
        return None, None, grad_x, grad_weight, None, None, grad_base, grad_scale


def aggregate(
    neighbors: Neighbors,
    x: Tensor,
    weight: OptTensor = None,
    row_scale: OptTensor = None,
    col_scale: OptTensor = None,
    base: OptTensor = None,
    own_scale: OptTensor = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``out[i] = row_scale[i] * sum_j weight[ij] * col_scale[j] * x[j] + base[i]``.

    In place of ``base``, the one number ``own_scale`` adds that multiple of ``x[i]``.
    """
    dtype = dtype or x.dtype
    if wide(dtype) != wide(x.dtype) or own_scale is not None:
        x = x.to(dtype)
    if any(s is not None and s.requires_grad for s in (row_scale, col_scale)):
        out = _scaled(aggregate(neighbors, _scaled(x, col_scale), weight), row_scale)
        base = base if own_scale is None else own_scale * x
        return (out if base is None else out + base).to(dtype)
    if base is not None:
        base = base.to(dtype).expand(neighbors.graph.num_targets, x.size(1))
    terms = distinct(x, weight, row_scale, col_scale, base, own_scale)
    return _Aggregate.apply(neighbors, dtype, *terms)


def spread(neighbors: Neighbors, values: Tensor, transposed: bool = False) -> Tensor:
    """Sums ``[N, C]`` values over the edges in either direction, without gradient."""
    return _sum(neighbors, transposed, values.detach(), *[None] * 5, values.dtype)


def _per_target(neighbors: Neighbors, dtype: torch.dtype) -> Tensor:
    graph = neighbors.graph
    return torch.empty(graph.num_targets, dtype=dtype, device=graph.device)


@graph_operator(
    "count_edges() -> Tensor", lambda n: _per_target(n, torch.float32), is_cached=True
)
def degree(neighbors: Neighbors) -> Tensor:
    """The number of kept edges of each target. Nothing may write to it."""
    selection = neighbors.selection
    if selection is not None and selection.degree is not None:
        kept = selection.degree[int(neighbors.given)]
        return kept + 1 if neighbors.added else kept
    if not uses_kernels(neighbors.graph.device):
        return plain.degree(neighbors)
    return kernels.degree(*neighbors.arguments())


@graph_operator(
    "degree_scale(float power, ScalarType dtype) -> Tensor",
    lambda neighbors, _, dtype: _per_target(neighbors, dtype),
    is_cached=True,
)
def degree_scale(neighbors: Neighbors, power: float, dtype: torch.dtype) -> Tensor:
    """``degree ** power``, or 0 without any edge. Nothing may write to it."""

    def compute() -> Tensor:
        return cast(degree(neighbors), dtype).pow(power).nan_to_num_(posinf=0)

    if neighbors.selection is not None:
        return compute()
    return neighbors.graph.derive((*neighbors[2:], power, dtype), compute)


@graph_operator(
    "last_loops() -> Tensor", lambda n: _per_target(n, torch.long), is_cached=True
)
def last_loops(neighbors: Neighbors) -> Tensor:
    """The slot of each target's last given self loop, or else of its added one."""
    graph = neighbors.graph

    def compute() -> Tensor:
        csr, size = graph.by_target, graph.num_targets
        row = csr.rows().long()
        ids = csr.ids().long().masked_fill(row != csr.col, -1)
        last = row.new_full((size,), -1).scatter_reduce(0, row, ids, "amax")
        return last.where(
            last >= 0, graph.num_edges + torch.arange(size, device=row.device)
        )

    return graph.derive("last_loops", compute)
