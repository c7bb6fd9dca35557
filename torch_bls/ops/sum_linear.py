"""A sum over the neighbours and the linear maps after it, as one step.

On a whole graph, each block of sums is multiplied while it is in the cache, and is
never stored. The backward pass needs no sums either: with ``H = A.T @ grad``, the
gradient of ``x`` is ``H @ W`` and that of ``W`` is ``H.T @ x``.

In a mini-batch only the first few nodes have neighbours. There it is cheaper to store
their sums, and to skip the other rows in both directions.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from . import dense, plain
from .aggregate import aggregate, first_sums, sums_in_blocks
from .dtypes import OptTensor, cast, cast_all
from .prepared import Neighbors
from .products import (
    accumulate,
    product,
    uses_kernel,
    weight_gradients,
    without_zero_rows,
)


class SumLinear(NamedTuple):
    """``aggregate(neighbors, x, ...) @ weight.T + root @ root_weight.T + bias``"""

    neighbors: Neighbors
    x: Tensor
    weight: Tensor
    bias: OptTensor = None
    root_weight: OptTensor = None
    root: OptTensor = None  # None: the first rows of `x`
    edge_weight: OptTensor = None
    row_scale: OptTensor = None
    col_scale: OptTensor = None
    own_scale: OptTensor = None

    def run(self) -> Tensor:
        """The result, in whichever order of the two steps is the cheapest."""
        graph, x, weight = self.neighbors.graph, self.x, self.weight
        is_compiling = torch.compiler.is_compiling()
        is_trimmed = not is_compiling and 2 * self._num_sums() <= graph.num_targets
        is_whole = graph.num_sources == graph.num_targets and not is_trimmed
        if is_whole and self.own_scale is None and 2 * weight.size(0) <= x.size(1):
            return self._linear_first()
        dtype = dense.compute_dtype(weight)
        if is_compiling or not dense.fit(*self._products(x), dtype):
            return self._sum_first()
        if not torch.is_grad_enabled():
            return self._unstored()
        for term in self[6:]:
            if term is not None and term.requires_grad:
                return self._sum_first()
        fields = self.neighbors, x, *cast_all(dtype, *self[2:5]), *self[5:]
        if is_whole and x.requires_grad and self.root is None:
            return _UnstoredSums.apply(*fields)
        if is_trimmed or (x.dtype == dtype and uses_kernel(x, weight.size(0))):
            return _StoredSums.apply(*fields)
        return self._sum_first()

    def _num_sums(self) -> int:
        """The number of rows past which all sums are zero."""
        if self.neighbors.added or self.own_scale is not None:
            return self.neighbors.graph.num_targets
        return self.neighbors.graph.num_reached()

    def _terms(self, transposed: bool, x: Tensor) -> tuple[OptTensor, ...]:
        """The optional arguments of a sum of ``x`` along the edges, or against them."""
        edge_weight, row_scale, col_scale, own_scale = self[6:]
        if transposed:
            row_scale, col_scale = col_scale, row_scale
        own = None if own_scale is None else x
        return edge_weight, row_scale, col_scale, own, own_scale

    def _products(self, sums: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and their weights. The root may have rows to spare."""
        if self.root_weight is None:
            return [sums], [self.weight]
        root = self.x if self.root is None else self.root
        return [sums, root], [self.weight, self.root_weight]

    def _sum_first(self) -> Tensor:
        sums = aggregate(self.neighbors, self.x, *self[6:9], own_scale=self.own_scale)
        xs, weights = self._products(sums)
        return dense.linear([x[: sums.size(0)] for x in xs], weights, self.bias)

    def _linear_first(self) -> Tensor:
        maps: list[Any] = [([self.weight], None)]
        base = self.bias
        if self.root is None and self.root_weight is not None:
            x, base = dense.linears([self.x], [*maps, ([self.root_weight], base)])
        else:
            (x,) = dense.linears([self.x], maps)
            if self.root is not None and self.root_weight is not None:
                base = dense.linear([self.root], [self.root_weight], base)
        return aggregate(self.neighbors, x, *self[6:9], base)

    def _unstored(self) -> Tensor:
        count = self.neighbors.graph.num_targets
        out = dense.Rows(count, dense.compute_dtype(self.weight))
        for rows, block in self.in_blocks():
            out.write(rows, block)
        return out.whole

    def in_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows of the result, where no gradient is needed."""
        x, blocks = self.x, self._row_blocks()
        (_, *root), weights = self._products(x)
        bias, *weights = cast_all(dense.compute_dtype(self.weight), self.bias, *weights)
        terms = self._terms(False, x)
        sums = sums_in_blocks(self.neighbors, False, x, terms, x.dtype, blocks)
        for rows, block in zip(blocks, sums, strict=True):
            xs = [block, *(each[rows] for each in root)]
            yield rows, product(xs, weights, bias, block.size(0))

    def _row_blocks(self) -> list[slice]:
        """A dense graph's sums come all at once, and usually fit the last cache."""
        graph = self.neighbors.graph
        if graph.is_dense() and graph.num_targets * max(self.weight.shape) <= 2**22:
            return [slice(0, graph.num_targets)]
        return dense.row_blocks(self.x, graph.num_targets, self.weight.size(0))

    def _differentiable_gradients(self, grad: Tensor) -> tuple[OptTensor, ...]:
        def run(*tensors: OptTensor) -> Tensor:
            fields = self.neighbors, *cast_all(grad.dtype, *tensors), *self[6:]
            return SumLinear._make(fields)._sum_first()

        return None, *plain.differentiate(run, self[1:6], grad), *[None] * 4


class _UnstoredSums(Function):
    """Takes the fields of a ``SumLinear`` whose targets are its sources."""

    @staticmethod
    def forward(ctx: Any, neighbors: Neighbors, *tensors: Any) -> Tensor:
        ctx.neighbors = neighbors
        ctx.save_for_backward(*tensors)
        return SumLinear(neighbors, *tensors)._unstored()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        layer = SumLinear(ctx.neighbors, *ctx.saved_tensors)
        if torch.is_grad_enabled():
            return layer._differentiable_gradients(grad)
        x, blocks, terms = layer.x, layer._row_blocks(), layer._terms(True, grad)
        has_root, has_bias = layer.root_weight is not None, layer.bias is not None
        weights, at_x = layer._products(x)[1], dense.Rows(len(x), x.dtype)
        at_weight: list[Tensor] = []
        at_rest: list[Tensor] = []
        sums = sums_in_blocks(layer.neighbors, True, grad, terms, grad.dtype, blocks)
        for rows, block in zip(blocks, sums, strict=True):
            own, inputs = grad[rows], [x[rows]]
            grads = [block, own] if has_root else [block]
            at_x.write(rows, product(grads, weights, None, len(own), transposed=True))
            at_weight = accumulate(at_weight, weight_gradients(block, inputs, False))
            parts = weight_gradients(own, inputs * has_root, has_bias)
            at_rest = accumulate(at_rest, parts)
        return _in_order(layer, at_x.whole, at_weight + at_rest, None)


class _StoredSums(Function):
    """Takes the fields of any ``SumLinear``."""

    @staticmethod
    def forward(ctx: Any, neighbors: Neighbors, *tensors: Any) -> Tensor:
        layer, x = SumLinear(neighbors, *tensors), tensors[0]
        terms = layer._terms(False, x)
        sums = first_sums(neighbors, False, x, terms, x.dtype, layer._num_sums())
        ctx.neighbors = neighbors
        ctx.save_for_backward(sums, *tensors)
        return product(*layer._products(sums), layer.bias, neighbors.graph.num_targets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        sums, *tensors = ctx.saved_tensors
        layer, needs = SumLinear(ctx.neighbors, *tensors), ctx.needs_input_grad
        if torch.is_grad_enabled():
            return layer._differentiable_gradients(grad)
        x, count, grad = layer.x, grad.size(0), without_zero_rows(grad)
        inputs, (weight, *root_weight) = layer._products(sums)
        at_x = at_root = None
        if needs[1]:
            at_sums = product([grad], [weight], None, count, transposed=True)
            at_sums = cast(at_sums, x.dtype)
            terms = layer._terms(True, at_sums)
            at_x = first_sums(layer.neighbors, True, at_sums, terms, x.dtype, x.size(0))
            if root_weight and layer.root is None:
                used = grad.size(0)
                at_x[:used].add_(product([grad], root_weight, None, used, True))
        if needs[5]:
            at_root = product([grad], root_weight, None, count, transposed=True)
        at_parameters = weight_gradients(grad, inputs, layer.bias is not None)
        return _in_order(layer, at_x, at_parameters, at_root)


def _in_order(
    layer: SumLinear, at_x: OptTensor, at_parameters: list[Tensor], at_root: OptTensor
) -> tuple[OptTensor, ...]:
    """The gradient of each field, from the results of ``weight_gradients``."""
    at_bias = None if layer.bias is None else at_parameters[-1]
    at_root_weight = None if layer.root_weight is None else at_parameters[1]
    return None, at_x, at_parameters[0], at_bias, at_root_weight, at_root, *[None] * 4
