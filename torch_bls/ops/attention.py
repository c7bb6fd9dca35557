"""Differentiable attention over selected edges, with no per-edge tensor at all.

The backward pass keeps two numbers for each target and head, and computes each
edge's weight again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import kernels, plain
from .dense import row_blocks
from .dtypes import OptTensor, by_rows, distinct, wide
from .kernels import ADDITIVE, DOT, SCALAR
from .prepared import Neighbors
from .traced import graph_operator

__all__ = ["ADDITIVE", "DOT", "SCALAR", "attend"]


def _kernel_arguments(
    neighbors: Neighbors, transposed: bool, job: tuple[Any, ...]
) -> tuple[Any, ...]:
    score, heads, key, _, value, *_, edge, _, _, seed = job
    shares = score == SCALAR or (key is value and not transposed)
    row_bytes = value.size(1) // heads * value.element_size() * (1 if shares else 2)
    edges = neighbors.arguments(
        transposed, row_bytes, edge is not None or seed is not None
    )
    return *edges, *(
        by_rows(a) if isinstance(a, Tensor) and a.dim() else a for a in job
    )


def _empty_forward(
    neighbors: Neighbors, _: int, heads: int, *rest: Any
) -> list[Tensor]:
    value, rows = rest[2], neighbors.graph.num_targets
    softmax = value.new_empty(rows, 2 * heads, dtype=wide(value.dtype))
    return [
        softmax,
        *(value.new_empty(rows, value.size(1)) for _ in range(1 + rest[-1])),
    ]


@graph_operator(
    f"attend_edges({kernels.ATTENTION}, Tensor? bias, bool with_plain) -> Tensor[]",
    _empty_forward,
)
def _forward(neighbors: Neighbors, *args: Any) -> list[Tensor]:
    arguments = _kernel_arguments(neighbors, False, args[:-2])
    out, unbiased, softmax = kernels.attend(*arguments, *args[-2:])
    return [softmax, out] if unbiased is None else [softmax, out, unbiased]


@graph_operator(
    f"attend_edges_backward({kernels.ATTENTION}, Tensor softmax, Tensor unbiased,"
    " Tensor grad) -> Tensor[]",
    lambda _, *args: [t.new_empty(t.shape) for t in args[2:7] if t is not None],
)
def _backward(neighbors: Neighbors, *args: Any) -> list[Tensor]:
    """The gradients of key, query and value, and of ``att`` or ``edge``."""
    job, (softmax, unbiased, grad) = args[:-3], args[-3:]
    score, _, key, query, _, att = job[:6]
    grad = by_rows(grad)
    scalars = by_rows(query) if score == SCALAR else None
    terms = kernels.attention_terms(softmax, unbiased, grad, scalars)

    def run(transposed: bool) -> tuple[Any, ...]:
        arguments = _kernel_arguments(neighbors, transposed, job)
        return kernels.attend_backward(*arguments, grad, terms)

    grad_key, grad_value, grad_edge, grad_query = run(True)
    if grad_query is None:
        grad_query = run(False)[0]
    if att is None:
        return [grad_key, grad_query, grad_value] + [grad_edge] * (
            grad_edge is not None
        )
    # LeakyReLU(z) = z * LeakyReLU'(z), so the two sums also give the gradient of att.
    grad_att = torch.zeros_like(att)
    for side, sums in ((key, grad_key), (query, grad_query)):
        for rows in row_blocks(side):
            grad_att += (side[rows] * sums[rows]).sum(0, dtype=att.dtype)
            sums[rows].mul_(att)
    return [grad_key, grad_query, grad_value, grad_att]


class _Attend(Function):
    @staticmethod
    def forward(
        ctx: Any, neighbors: Neighbors, options: tuple[Any, ...], *tensors: Any
    ) -> Tensor:
        """Without a key, the value is the key."""
        ctx.neighbors, ctx.options = neighbors, options
        # The caller may change `out` in place, so the backward pass gets its own.
        softmax, out, *unbiased = _forward(
            neighbors, *_job(options, *tensors), options[-1]
        )
        ctx.save_for_backward(*tensors, softmax, *unbiased)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[OptTensor, ...]:
        *tensors, softmax, unbiased = ctx.saved_tensors
        neighbors, options = ctx.neighbors, ctx.options
        if torch.is_grad_enabled():
            grads = plain.differentiate(
                lambda *inputs: plain.attend(neighbors, *_job(options, *inputs)),
                tensors,
                grad,
            )
            return None, None, *grads
        key, _, _, att, edge, _, bias = tensors
        job = _job(options, *tensors)[:-1]
        grad_key, grad_query, grad_value, *more = _backward(
            neighbors, *job, softmax, unbiased, grad
        )
        if key is None:
            grad_value = grad_value.add_(grad_key)
        return (
            None,
            None,
            None if key is None else grad_key,
            grad_query,
            grad_value,
            None if att is None else more[0],
            None if edge is None else more[0],
            None,
            None if bias is None else grad.sum(0, keepdim=True),
        )


def _job(options: tuple[Any, ...], *tensors: OptTensor) -> tuple[Any, ...]:
    """The arguments of ``plain.attend``."""
    score, heads, slope, dropout, _ = options
    key, query, value, att, edge, seed, bias = tensors
    key = value if key is None else key
    return score, heads, key, query, value, att, edge, slope, dropout, seed, bias


def attend(
    neighbors: Neighbors,
    score: int,
    heads: int,
    key: Tensor,
    query: Tensor,
    value: Tensor,
    *,
    att: OptTensor = None,
    edge: OptTensor = None,
    slope: float = 1.0,
    dropout: float = 0.0,
    bias: OptTensor = None,
) -> Tensor:
    """``out[i] = sum_j dropout(softmax_j(score[ij])) * value[j] + bias`` for each head.

    ``value`` is ``[N, heads * channels]``. The score is one of:

    - ``SCALAR``: ``LeakyReLU(query[i] + key[j] + edge[ij])``, each ``[..., heads]``;
    - ``ADDITIVE``: ``att . LeakyReLU(query[i] + key[j])``;
    - ``DOT``: ``query[i] . key[j]``.
    """
    real = wide(value.dtype)
    dtype = real if score == SCALAR else value.dtype
    tensors = distinct(
        None if key is value and score != SCALAR else key.to(dtype),
        query.to(dtype),
        value,
        None if att is None else att.reshape(1, -1).to(real),
        None if edge is None else edge.to(real),
        torch.randint(2**62, (), device=value.device) if dropout > 0 else None,
        None if bias is None else bias.to(value.dtype)[None],
    )
    needs_grad = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in tensors
    )
    options = score, heads, float(slope), float(dropout), needs_grad
    return _Attend.apply(neighbors, options, *tensors)
