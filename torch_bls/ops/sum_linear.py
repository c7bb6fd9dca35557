"""A sum over the neighbours and the linear maps after it, as one step.

Each block of sums is multiplied while it is in the cache, and is never stored. The
backward pass needs no sums from the forward pass either: with ``H = A.T @ grad``,
the gradient of ``x`` is ``H @ W`` and that of ``W`` is ``H.T @ x``.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from . import dense, plain
from .aggregate import aggregate, sums_in_blocks
from .dtypes import OptTensor
from .prepared import Neighbors


class SumLinear(NamedTuple):
    """``aggregate(neighbors, x, ...) @ weight.T + root @ root_weight.T + bias``"""

    neighbors: Neighbors
    x: Tensor
    weight: Tensor
    bias: OptTensor = None
    root: OptTensor = None
    root_weight: OptTensor = None
    edge_weight: OptTensor = None
    row_scale: OptTensor = None
    col_scale: OptTensor = None
    own_scale: OptTensor = None

    def run(self) -> Tensor:
        """The result, in whichever order of the two steps is the cheapest."""
        graph, x, dtype = self.neighbors.graph, self.x, dense.compute_dtype(self.weight)
        is_square = graph.num_sources == graph.num_targets
        if is_square and self.own_scale is None and 2 * len(self.weight) <= x.size(1):
            return self._linear_first()
        if not torch.compiler.is_compiling() and self._fits():
            if not torch.is_grad_enabled():
                return self._whole()
            constants = not any(t is not None and t.requires_grad for t in self[6:])
            is_own_root = self.root is None or self.root is x
            if is_square and x.requires_grad and constants and is_own_root:
                learnt = self.weight, self.bias, self.root_weight
                cast = (None if t is None else t.to(dtype) for t in learnt)
                return _SumLinear.apply(self.neighbors, x, *cast, *self[6:])
        return self._sum_first()

    def _fits(self) -> bool:
        """Whether the shapes and types agree. If not, torch has the message."""
        casts = dense.compute_dtype(self.weight) != self.weight.dtype
        return all(
            x.size(1) == weight.size(1) and (casts or x.dtype == weight.dtype)
            for x, weight in zip(*self._products(self.x), strict=True)
        )

    def _products(self, sums: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        if self.root is None or self.root_weight is None:
            return [sums], [self.weight]
        return [sums, self.root], [self.weight, self.root_weight]

    def _sum_first(self) -> Tensor:
        sums = aggregate(self.neighbors, self.x, *self[6:9], own_scale=self.own_scale)
        return dense.linear(*self._products(sums), self.bias)

    def _linear_first(self) -> Tensor:
        maps: list[Any] = [([self.weight], None)]
        base = self.bias
        if self.root is self.x and self.root_weight is not None:
            x, base = dense.linears([self.x], [*maps, ([self.root_weight], base)])
        else:
            (x,) = dense.linears([self.x], maps)
            if self.root is not None and self.root_weight is not None:
                base = dense.linear([self.root], [self.root_weight], base)
        return aggregate(self.neighbors, x, *self[6:9], base)

    def _whole(self) -> Tensor:
        out = dense.Rows(
            self.neighbors.graph.num_targets, dense.compute_dtype(self.weight)
        )
        for rows, block in self.in_blocks():
            out.write(rows, block)
        return out.whole

    def in_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows of the result, where no gradient is needed."""
        x, dtype = self.x, dense.compute_dtype(self.weight)
        blocks = _row_blocks(self.neighbors, x, self.weight)
        terms = *self[6:9], None if self.own_scale is None else x, self.own_scale
        (_, *root), weights = self._products(x)
        weights = [dense.for_forward(w.to(dtype), dense.is_tall(x)) for w in weights]
        bias = None if self.bias is None else self.bias.to(dtype)
        sums = sums_in_blocks(self.neighbors, False, x, terms, x.dtype, blocks)
        for rows, block in zip(blocks, sums, strict=True):
            yield rows, dense.product([block, *(r[rows] for r in root)], weights, bias)


def _row_blocks(neighbors: Neighbors, x: Tensor, weight: Tensor) -> list[slice]:
    """A dense graph's sums come all at once, and usually fit the last cache."""
    graph = neighbors.graph
    if graph.is_dense() and graph.num_targets * max(weight.shape) <= 2**22:
        return [slice(0, graph.num_targets)]
    return dense.row_blocks(x, graph.num_targets, len(weight))


def _on_own_root(neighbors: Neighbors, x: Tensor, *rest: Any) -> SumLinear:
    weight, bias, root_weight, *terms = rest
    return SumLinear(neighbors, x, weight, bias, x, root_weight, *terms)


class _SumLinear(Function):
    @staticmethod
    def forward(ctx: Any, neighbors: Neighbors, *tensors: Any) -> Tensor:
        ctx.neighbors = neighbors
        ctx.save_for_backward(*tensors)
        return _on_own_root(neighbors, *tensors)._whole()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        tensors, neighbors = ctx.saved_tensors, ctx.neighbors
        x, weight, bias, root_weight, edge_weight, row_scale, col_scale, own_scale = (
            tensors
        )
        if torch.is_grad_enabled():
            return None, *plain.differentiate(
                lambda x, *rest: _on_own_root(
                    neighbors, x.to(grad.dtype), *rest
                )._sum_first(),
                tensors,
                grad,
            )
        has_root, blocks = (
            root_weight is not None,
            _row_blocks(neighbors, x, weight),
        )
        weights = [weight.t(), root_weight.t()] if has_root else [weight.t()]
        own = None if own_scale is None else grad
        terms = edge_weight, col_scale, row_scale, own, own_scale
        at_x, at_weights = (
            dense.Rows(len(x), x.dtype),
            dense.WeightGradients(grad.dtype),
        )
        sums, at_bias = (
            sums_in_blocks(neighbors, True, grad, terms, grad.dtype, blocks),
            [],
        )
        for rows, block in zip(blocks, sums, strict=True):
            own_rows = grad[rows]
            grads = [block, own_rows] if has_root else [block]
            at_x.write(rows, dense.product(grads, weights, None))
            at_weights.add(grads, [x[rows]])
            if bias is not None:
                at_bias.append(own_rows.sum(0))
        grad_bias = None
        if at_bias:
            grad_bias = at_bias[0] if len(at_bias) == 1 else torch.stack(at_bias).sum(0)
        grad_root = at_weights.sums[1] if has_root else None
        return None, at_x.whole, at_weights.sums[0], grad_bias, grad_root, *[None] * 4
