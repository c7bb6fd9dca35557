"""The kernels that follow selected edges, in plain torch, with ``[E, F]`` tensors.

They are the oracle of the tests, the stand-in where kernels are missing, and the
source of second derivatives. ``csrc/kernels.h`` gives the formulas.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter, softmax

from .dtypes import OptTensor, widen
from .kernels import SCALAR
from .prepared import Neighbors
from .reference import distances, entries, is_near


def edges(neighbors: Neighbors) -> tuple[Tensor, Tensor, Tensor]:
    """The source, target and slot of each edge that counts."""
    graph, selection = neighbors.graph, neighbors.selection
    j, i, position = entries(*graph.by_target[:2])
    keep = torch.ones_like(i, dtype=torch.bool)
    if selection is not None:
        distance = distances(j, i, selection.source, selection.target)
        keep = is_near(distance, selection.threshold[i])
    keep = keep.masked_fill((i == j) & graph.loops, neighbors.given)
    added = torch.arange(graph.num_targets * neighbors.added, device=i.device)
    slot = graph.by_target.ids()[position[keep]], graph.num_edges + added
    return torch.cat([j[keep], added]), torch.cat([i[keep], added]), torch.cat(slot)


def degree(neighbors: Neighbors) -> Tensor:
    return edges(neighbors)[1].bincount(minlength=neighbors.graph.num_targets).float()


def mask(neighbors: Neighbors) -> Tensor:
    slot = edges(neighbors)[2]
    return slot.new_zeros(neighbors.num_slots, dtype=torch.bool).index_fill(
        0, slot, True
    )


def aggregate(
    neighbors: Neighbors,
    transposed: bool,
    x: Tensor,
    weight: OptTensor,
    row_scale: OptTensor,
    col_scale: OptTensor,
    base: OptTensor,
    base_scale: OptTensor,
    dtype: torch.dtype,
) -> Tensor:
    j, i, slot = edges(neighbors)
    size = neighbors.graph.num_targets
    if transposed:
        i, j, size = j, i, neighbors.graph.num_sources
    message = widen(x)[j]
    for factor, at in ((weight, slot), (col_scale, j)):
        message = message if factor is None else message * factor[at, None]
    out = scatter(message, i, dim_size=size)
    out = out if row_scale is None else out * row_scale[:, None]
    if base is not None:
        out = out + (base if base_scale is None else base_scale * base)
    return out.to(dtype)


def edge_dots(neighbors: Neighbors, source: Tensor, target: Tensor) -> Tensor:
    j, i, slot = edges(neighbors)
    dots = (widen(source)[j] * widen(target)[i]).sum(1)
    return dots.new_zeros(neighbors.num_slots).index_copy(0, slot, dots)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & 0xFFFFFFFF
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
    return bits ^ bits >> 16


def attend(
    neighbors: Neighbors,
    score: int,
    heads: int,
    key: Tensor,
    query: Tensor,
    value: Tensor,
    att: OptTensor,
    edge: OptTensor,
    slope: float,
    dropout: float,
    seed: OptTensor,
    bias: OptTensor,
) -> Tensor:
    j, i, slot = edges(neighbors)
    size = neighbors.graph.num_targets
    k, q, v = (
        widen(part)[at].unflatten(1, (heads, -1))
        for part, at in ((key, j), (query, i), (value, j))
    )
    if score == SCALAR:
        z = F.leaky_relu((k + q)[..., 0] + (0 if edge is None else edge[slot]), slope)
    elif att is not None:
        z = (F.leaky_relu(k + q, slope) * att.view(heads, -1)).sum(-1)
    else:
        z = (k * q).sum(-1)
    alpha = softmax(z, i, num_nodes=size)
    if seed is not None:  # as in csrc/dropout.h
        salt = (seed >> 32) + torch.arange(heads, device=i.device) * 0x9E3779B1
        kept = _mix(_mix(slot + seed)[:, None] ^ salt) >> 8 >= int(dropout * 2**24)
        alpha = alpha * kept * (1 / (1 - dropout) if dropout < 1 else 0)
    out = scatter(alpha[..., None] * v, i, dim_size=size).flatten(1)
    return (out if bias is None else out + bias).to(value.dtype)


def differentiate(
    function: Callable[..., Any], inputs: Sequence[OptTensor], *grads: Tensor
) -> list[OptTensor]:
    """The gradients of ``function(*inputs)``, as ``create_graph=True`` needs them."""
    # An alias of its own gives each input a partial derivative, if two are related.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    found = iter(
        torch.autograd.grad(
            function(*inputs), wanted, grads, create_graph=True, allow_unused=True
        )
    )
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]
