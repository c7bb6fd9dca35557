"""Differentiable aggregation over selected edges, with no ``[E, F]`` tensor.

Features are ``[N, heads, channels]`` and per-edge values ``[entries, heads]`` in
CSR order, all float32 or all float64.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import kernels, reference
from .dtypes import OptTensor
from .graph import Neighbors


def _backend() -> ModuleType:
    """Under ``create_graph=True`` a backward pass must itself be differentiable."""
    return reference if torch.is_grad_enabled() else kernels


def _contiguous(*tensors: OptTensor) -> list[OptTensor]:
    if torch.compiler.is_compiling():  # It refuses one tensor as two arguments.
        return [None if t is None else t.contiguous().view_as(t) for t in tensors]
    return [None if t is None else t.contiguous() for t in tensors]


def _scaled(x: Tensor, scale: OptTensor) -> Tensor:
    return x if scale is None else x * scale[:, None, None]


def _sum_at_sources(
    ops: ModuleType,
    neighbors: Neighbors,
    x: Tensor,
    weight: OptTensor = None,
    scales: tuple[OptTensor, OptTensor] = (None, None),
    gate: OptTensor = None,
    slope: float = 0.0,
) -> Tensor:
    """``aggregate`` against the direction of the edges."""
    graph = neighbors.graph
    if graph.is_dense():
        return ops.scatter(
            *neighbors.rows(), x, weight, *scales, gate, slope, graph.num_sources
        )
    return ops.aggregate(*neighbors.rows(True), x, weight, *scales[::-1], gate, slope)


class _Aggregate(Function):
    @staticmethod
    def forward(
        ctx: Any,
        neighbors: Neighbors,
        x: Tensor,
        weight: OptTensor,
        row_scale: OptTensor,
        col_scale: OptTensor,
    ) -> Tensor:
        ctx.neighbors = neighbors
        ctx.save_for_backward(
            None if weight is None else x, weight, row_scale, col_scale
        )
        rows = neighbors.rows()
        return kernels.aggregate(*rows, x, weight, row_scale, col_scale, None, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        x, weight, row_scale, col_scale = ctx.saved_tensors
        ops, rows, grad = _backend(), ctx.neighbors.rows, grad.contiguous()
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_x = _sum_at_sources(
                ops, ctx.neighbors, grad, weight, (row_scale, col_scale)
            )
        if ctx.needs_input_grad[2]:
            source, target = _scaled(x, col_scale), _scaled(grad, row_scale)
            grad_weight = ops.score(*rows(), source, target, None, 0.0)
        return None, grad_x, grad_weight, None, None


def aggregate(
    neighbors: Neighbors,
    x: Tensor,
    weight: OptTensor = None,
    row_scale: OptTensor = None,
    col_scale: OptTensor = None,
) -> Tensor:
    """``out[i] = row_scale[i] * sum_j weight[ij] * col_scale[j] * x[j]``."""
    if any(
        scale is not None and scale.requires_grad for scale in (row_scale, col_scale)
    ):
        return _scaled(aggregate(neighbors, _scaled(x, col_scale), weight), row_scale)
    return _Aggregate.apply(neighbors, *_contiguous(x, weight, row_scale, col_scale))


def degree(neighbors: Neighbors) -> Tensor:
    """The number of kept edges of each target."""
    return kernels.row_sum(*neighbors.rows(), None).squeeze(1)


def spread(neighbors: Neighbors, values: Tensor, transposed: bool = False) -> Tensor:
    """Sums ``[N, C]`` values over the edges in either direction, without gradient."""
    x = values.detach()[:, None].contiguous()
    if transposed:
        return _sum_at_sources(kernels, neighbors, x).squeeze(1)
    sums = kernels.aggregate(*neighbors.rows(), x, None, None, None, None, 0.0)
    return sums.squeeze(1)


class _DotScore(Function):
    @staticmethod
    def forward(
        ctx: Any, neighbors: Neighbors, source: Tensor, target: Tensor
    ) -> Tensor:
        ctx.neighbors = neighbors
        ctx.save_for_backward(source, target)
        return kernels.score(*neighbors.rows(), source, target, None, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        source, target = ctx.saved_tensors
        ops, rows, grad = _backend(), ctx.neighbors.rows, grad.contiguous()
        grad_target = ops.aggregate(*rows(), source, grad, None, None, None, 0.0)
        return None, _sum_at_sources(ops, ctx.neighbors, target, grad), grad_target


def dot_score(neighbors: Neighbors, source: Tensor, target: Tensor) -> Tensor:
    """``out[ij] = target[i] . source[j]``."""
    return _DotScore.apply(neighbors, *_contiguous(source, target))


class _AdditiveScore(Function):
    @staticmethod
    def forward(
        ctx: Any,
        neighbors: Neighbors,
        source: Tensor,
        target: Tensor,
        att: Tensor,
        slope: float,
    ) -> Tensor:
        ctx.neighbors, ctx.slope = neighbors, slope
        ctx.save_for_backward(source, target, att)
        return kernels.score(*neighbors.rows(), source, target, att, slope)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        source, target, att = ctx.saved_tensors
        ops, rows, grad = _backend(), ctx.neighbors.rows, grad.contiguous()
        # LeakyReLU(z) = z * LeakyReLU'(z), so these two sums give all three gradients.
        at_source = _sum_at_sources(
            ops, ctx.neighbors, target, grad, gate=source, slope=ctx.slope
        )
        at_target = ops.aggregate(*rows(), source, grad, None, None, target, ctx.slope)
        grad_att = (at_source * source).sum(0) + (at_target * target).sum(0)
        return None, at_source * att, at_target * att, grad_att, None


def additive_score(
    neighbors: Neighbors, source: Tensor, target: Tensor, att: Tensor, slope: float
) -> Tensor:
    """``out[ij] = att . LeakyReLU(target[i] + source[j])``, as in GATv2."""
    return _AdditiveScore.apply(
        neighbors, *_contiguous(source, target, att), float(slope)
    )


class _Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any,
        neighbors: Neighbors,
        source: OptTensor,
        target: OptTensor,
        edge: OptTensor,
        slope: float,
    ) -> Tensor:
        alpha = kernels.softmax(
            *neighbors.rows(), source, target, edge, slope, None, None
        )
        ctx.neighbors, ctx.slope = neighbors, slope
        ctx.save_for_backward(source, target, edge, alpha)
        return alpha

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        source, target, edge, alpha = ctx.saved_tensors
        ops, rows, grad = _backend(), ctx.neighbors.rows, grad.contiguous()
        grad = ops.softmax(*rows(), source, target, edge, ctx.slope, alpha, grad)
        grad_source = grad_target = None
        if source is not None:
            ones = grad.new_ones(ctx.neighbors.graph.num_targets, grad.size(1), 1)
            grad_source = _sum_at_sources(ops, ctx.neighbors, ones, grad).squeeze(2)
        if target is not None:
            grad_target = ops.row_sum(*rows(), grad)
        return None, grad_source, grad_target, None if edge is None else grad, None


def edge_softmax(
    neighbors: Neighbors,
    source: OptTensor = None,
    target: OptTensor = None,
    edge: OptTensor = None,
    slope: float = 1.0,
) -> Tensor:
    """The softmax over ``j`` of ``LeakyReLU(source[j] + target[i] + edge[ij])``."""
    return _Softmax.apply(neighbors, *_contiguous(source, target, edge), float(slope))
