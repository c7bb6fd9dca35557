"""The convs that sum or average their neighbours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Sequential
from torch_geometric.nn import MeanAggregation

from ...ops import dense
from ...ops.aggregate import aggregate, degree_scale, last_loops
from ...ops.dtypes import OptTensor, cast, wide
from ...ops.graph import Neighbors, relations_of
from ...ops.sum_linear import SumLinear
from ..conv_call import ConvCall
from .linear import apply_all, is_plain

Terms = tuple[OptTensor, OptTensor, OptTensor]  # edge weights, row and column scales


def sage(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor | SumLinear:
    x = apply_all(call.source, conv.lin)[0].relu() if conv.project else call.source
    root = conv.lin_r if conv.root_weight else None
    out = _with_root(conv, call, neighbors, x, conv.lin_l, root)
    return F.normalize(finished(out), dim=-1) if conv.normalize else out


def graph_conv(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor | SumLinear:
    return _with_root(conv, call, neighbors, call.source, conv.lin_rel, conv.lin_root)


def gin(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor | SumLinear:
    x, weight = call.source, _edge_weight(call)
    terms, dtype = _terms(conv, neighbors, x, weight)
    if call.target is not x:
        out = aggregate(neighbors, x, *terms, dtype=dtype)
        return conv.nn(torch.addcmul(out, 1 + conv.eps, call.target))
    own = (1 + conv.eps).to(wide(dtype))
    first, *rest = (
        conv.nn if is_plain(conv.nn, (Sequential,)) and conv.nn else [conv.nn]
    )
    if not (is_plain(first) and dtype == x.dtype):
        return conv.nn(aggregate(neighbors, x, *terms, own_scale=own, dtype=dtype))
    result: Any = SumLinear(
        neighbors, x, first.weight, first.bias, None, None, *terms, own
    )
    for layer in rest:
        result = apply_all(finished(result), layer)[0]
    return result


def gcn(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor | SumLinear:
    neighbors, weight, scale = _gcn_norm(
        conv, call, neighbors, 2 if conv.improved else 1
    )
    x, lin = call.x, conv.lin
    terms, dtype = _terms(conv, neighbors, x, weight, scale)
    if (
        is_plain(lin)
        and lin.bias is None
        and dense.compute_dtype(lin.weight) == lin.weight.dtype == dtype == x.dtype
    ):
        return SumLinear(neighbors, x, lin.weight, conv.bias, None, None, *terms)
    (x,) = apply_all(x, lin)
    if weight is None and scale is None:
        dtype = x.dtype
    if conv.bias is not None:
        dtype = torch.promote_types(dtype, conv.bias.dtype)
    return aggregate(neighbors, x, *terms, conv.bias, dtype=dtype)


def appnp(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    neighbors, weight, scale = _gcn_norm(conv, call, neighbors, 1)
    (weight, row_scale, col_scale), dtype = _terms(
        conv, neighbors, call.x, weight, scale
    )
    if row_scale is None:
        row_scale = call.x.new_ones(call.x.size(0), dtype=wide(dtype))
    terms = weight, row_scale * (1 - conv.alpha), col_scale
    out, base = call.x, conv.alpha * call.x
    for _ in range(conv.K):
        out = aggregate(neighbors, out, *terms, base, dtype=dtype)
    return out


def rgcn(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    weight, edge_type = conv.weight, call.named["edge_type"]
    if conv.num_bases is not None:
        weight = (conv.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    call.check_per_edge("edge_type", edge_type)
    selection = neighbors.selection
    if selection is not None:  # Its degrees are those of all relations together.
        selection = type(selection)(*selection[:3])
    xs, weights = [], [matrix.t() for matrix in weight]
    for graph in relations_of(neighbors.graph, edge_type, conv.num_relations):
        edges = Neighbors(graph, selection)
        xs.append(aggregate(edges, call.source, *_terms(conv, edges, call.source)[0]))
    if conv.root is not None:
        xs, weights = [*xs, call.target], [*weights, conv.root.t()]
    out = dense.linear(xs, weights, conv.bias)
    return out.to(torch.promote_types(out.dtype, torch.get_default_dtype()))  # as PyG


def finished(out: Tensor | SumLinear) -> Tensor:
    return out if isinstance(out, Tensor) else out.run()


def mean_scale(conv: Any, neighbors: Neighbors, dtype: torch.dtype) -> OptTensor:
    if not isinstance(conv.aggr_module, MeanAggregation):
        return None
    return degree_scale(neighbors, -1.0, wide(dtype))


def _with_root(
    conv: Any, call: ConvCall, neighbors: Neighbors, x: Tensor, lin: Any, root: Any
) -> Tensor | SumLinear:
    """``lin(the conv's sum or mean) + root(target)``"""
    terms, dtype = _terms(conv, neighbors, x, _edge_weight(call))
    plain_root = root is None or (is_plain(root) and root.bias is None)
    if is_plain(lin) and plain_root and dtype == x.dtype:
        weight = None if root is None else root.weight
        is_in_x = root is None or x is call.x  # Then the targets are its first rows.
        own = None if is_in_x or call.target is x else call.target
        return SumLinear(neighbors, x, lin.weight, lin.bias, weight, own, *terms)
    out = lin(aggregate(neighbors, x, *terms, dtype=dtype))
    return out if root is None else out + root(call.target)


def _terms(
    conv: Any,
    neighbors: Neighbors,
    x: Tensor,
    weight: OptTensor = None,
    scale: OptTensor = None,
) -> tuple[Terms, torch.dtype]:
    """For the conv's sum or mean of ``scale[i] * weight[ij] * scale[j] * x[j]``.

    Also returns the type that PyG's result has.
    """
    dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    real = wide(dtype)
    row_scale = col_scale = None if scale is None else cast(scale, real)
    if row_scale is not None:
        row_scale = row_scale[: neighbors.graph.num_targets]
    if (mean := mean_scale(conv, neighbors, real)) is not None:
        row_scale = mean if row_scale is None else mean * row_scale
    return (None if weight is None else cast(weight, real), row_scale, col_scale), dtype


def _edge_weight(call: ConvCall) -> OptTensor:
    if call.is_sparse:
        return call.adjacency.values()
    weight = call.named.get("edge_weight")
    if weight is not None:
        weight = weight.flatten()
        call.check_per_edge("edge_weight", weight)
    return weight


def _gcn_norm(
    conv: Any, call: ConvCall, neighbors: Neighbors, fill: float
) -> tuple[Neighbors, OptTensor, OptTensor]:
    """PyG's ``gcn_norm`` as the edges, their weights and each node's degree^-1/2."""
    graph, weight = neighbors.graph, _edge_weight(call)
    if not conv.normalize:
        return neighbors, weight, None
    if conv.add_self_loops:
        # A sparse tensor's own loops add to the new ones; an edge_index's replace them.
        neighbors = neighbors.with_loops(added=True, given=call.is_sparse)
    if weight is None:
        scale, own = degree_scale(neighbors, -0.5, wide(call.x.dtype)), 1.0
    else:
        if conv.add_self_loops:
            given, weight = weight, F.pad(weight, (0, graph.num_targets), value=fill)
            if not call.is_sparse:
                weight = torch.cat([given, weight[last_loops(neighbors)]])
        terms = weight.to(wide(torch.promote_types(weight.dtype, call.x.dtype)))
        total = aggregate(neighbors, terms.new_ones(graph.num_sources, 1), terms)[:, 0]
        empty, own = total == 0, fill**-0.5
        scale = total.masked_fill(empty, 1).rsqrt().masked_fill(empty, 0)
    if call.num_targets is not None:  # The other nodes have at most an added loop.
        others = graph.num_sources - graph.num_targets
        scale = F.pad(scale, (0, others), value=own * conv.add_self_loops)
    return neighbors, weight, scale
