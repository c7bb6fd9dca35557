"""PyG's most used convs on the aggregation kernels, with the convs' own parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import MeanAggregation

from ..ops.aggregate import additive_score, aggregate, degree, edge_softmax
from ..ops.graph import Neighbors
from .conv_call import ConvCall

OptTensor = Tensor | None


def sage(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    x = conv.lin(call.source).relu() if conv.project else call.source
    out = conv.lin_l(_propagate(conv, neighbors, x, _weights(call, neighbors)))
    if conv.root_weight:
        out = out + conv.lin_r(call.target)
    return F.normalize(out, dim=-1) if conv.normalize else out


def graph_conv(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    out = _propagate(conv, neighbors, call.source, _weights(call, neighbors))
    return conv.lin_rel(out) + conv.lin_root(call.target)


def gin(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    out = _propagate(conv, neighbors, call.source, _weights(call, neighbors))
    return conv.nn(torch.addcmul(out, 1 + conv.eps, call.target))


def gcn(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    neighbors, weight, scale = _gcn_norm(
        conv, call, neighbors, 2 if conv.improved else 1
    )
    out = _propagate(conv, neighbors, conv.lin(call.x), weight, scale)
    return out if conv.bias is None else out + conv.bias


def appnp(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    neighbors, weight, scale = _gcn_norm(conv, call, neighbors, 1)
    out = call.x
    for _ in range(conv.K):
        out = _propagate(conv, neighbors, out, weight, scale)
        out = torch.add(conv.alpha * call.x, out, alpha=1 - conv.alpha)
    return out


def gat(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    lin_src, lin_dst = (
        (conv.lin_src, conv.lin_dst) if conv.lin is None else [conv.lin] * 2
    )
    source, target = _project(conv, call, lin_src, lin_dst)
    if source is target:
        both = _dot(source, torch.cat([conv.att_src, conv.att_dst]))
        scores = both[:, 0], both[:, 1]
    else:
        scores = _dot(source, conv.att_src)[:, 0], _dot(target, conv.att_dst)[:, 0]
    edge = _edge_scores(conv, call, neighbors)
    neighbors = neighbors.with_loops(conv.add_self_loops, not conv.add_self_loops)
    alpha = edge_softmax(neighbors, *scores, edge, conv.negative_slope)
    return _attend(conv, call, neighbors, source, alpha, conv.att_src.dtype)


def gatv2(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    source, target = _project(conv, call, conv.lin_l, conv.lin_r)
    neighbors = neighbors.with_loops(conv.add_self_loops, not conv.add_self_loops)
    att = conv.att[0].to(source.dtype)
    scores = additive_score(neighbors, source, target, att, conv.negative_slope)
    alpha = edge_softmax(neighbors, edge=scores)
    return _attend(conv, call, neighbors, source, alpha, conv.att.dtype)


def _widen(x: Tensor) -> Tensor:
    """The kernels compute in float32 or float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _propagate(
    conv: Any,
    neighbors: Neighbors,
    x: Tensor,
    weight: OptTensor,
    scale: OptTensor = None,
) -> Tensor:
    """The conv's sum or mean of ``scale[i] * weight[ij] * scale[j] * x[j]``."""
    dtype = x.dtype
    for factor in (weight, scale):
        dtype = dtype if factor is None else torch.promote_types(dtype, factor.dtype)
    x = _widen(x.to(dtype))
    if weight is not None:
        weight = weight.to(x.dtype)[:, None]
    row_scale = col_scale = None if scale is None else scale.to(x.dtype)
    if (mean := _mean_scale(conv, neighbors, x.dtype)) is not None:
        row_scale = mean if row_scale is None else mean * row_scale
    out = aggregate(neighbors, x[:, None], weight, row_scale, col_scale)
    return out.squeeze(1).to(dtype)


def _edge_weight(call: ConvCall) -> OptTensor:
    if call.is_sparse:
        return call.adjacency.values()
    weight = call.named.get("edge_weight")
    if weight is not None:
        weight = weight.flatten()
        call.check_per_edge("edge_weight", weight)
    return weight


def _weights(call: ConvCall, neighbors: Neighbors) -> OptTensor:
    weight = _edge_weight(call)
    return None if weight is None else neighbors.graph.to_entries(weight)


def _gcn_norm(
    conv: Any, call: ConvCall, neighbors: Neighbors, fill: float
) -> tuple[Neighbors, OptTensor, OptTensor]:
    """PyG's ``gcn_norm`` as the edges, their weights and each node's degree^-1/2."""
    graph, weight, loops = neighbors.graph, _edge_weight(call), None
    if conv.normalize and conv.add_self_loops:
        # A sparse tensor's own loops add to the new ones; an edge_index's replace them.
        neighbors = neighbors.with_loops(added=True, given=call.is_sparse)
        if weight is not None:
            loops = weight.new_full((graph.num_targets,), fill)
            if not call.is_sparse:
                loops = _last_given_loop(neighbors, weight, loops)
    if weight is not None:
        weight = graph.to_entries(weight, loops)
    if not conv.normalize:
        return neighbors, weight, None

    if weight is None:
        total = degree(neighbors).to(torch.promote_types(call.x.dtype, torch.float32))
    else:
        wide = _widen(weight)
        total = aggregate(
            neighbors, wide.new_ones(graph.num_sources, 1, 1), wide[:, None]
        )
    empty = total == 0
    scale = total.masked_fill(empty, 1).rsqrt().masked_fill(empty, 0).flatten()
    floating = weight is not None and weight.is_floating_point()
    return neighbors, weight, scale.to(weight.dtype if floating else call.x.dtype)  # type: ignore[union-attr]


def _last_given_loop(neighbors: Neighbors, weight: Tensor, default: Tensor) -> Tensor:
    csr = neighbors.graph.by_target
    _, _, begin, end = csr.bounds
    edge = csr.id[end - 1]  # Every row has its added loop, so none is empty.
    return torch.where(end > begin, torch.cat([weight, default])[edge], default)


def _project(
    conv: Any, call: ConvCall, lin_src: Any, lin_dst: Any
) -> tuple[Tensor, Tensor]:
    shape = -1, conv.heads, conv.out_channels
    source = _widen(lin_src(call.source)).view(shape)
    if lin_src is lin_dst and not call.is_bipartite:
        return source, source
    return source, _widen(lin_dst(call.target)).view(shape)


def _dot(x: Tensor, att: Tensor) -> Tensor:
    """``[N, H, C]`` with ``[K, H, C]`` to ``[N, K, H]``, in one pass over ``x``."""
    heads = att.size(1)
    eye = torch.eye(heads, dtype=x.dtype, device=x.device)
    blocks = (eye[:, :, None] * att.to(x.dtype)[:, None]).flatten(2).flatten(0, 1)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.flatten(1), blocks).unflatten(1, (-1, heads))


def _edge_scores(conv: Any, call: ConvCall, neighbors: Neighbors) -> OptTensor:
    """GAT's term for edge features, which is linear in them."""
    attr = call.named.get("edge_attr")
    if attr is None or conv.lin_edge is None:
        return None
    call.check_per_edge("edge_attr", attr)
    columns = _widen(conv.lin_edge.weight).t().unflatten(1, (conv.heads, -1))
    attr = attr[:, None] if attr.dim() == 1 else attr
    scores = _widen(attr @ _dot(columns, conv.att_edge)[:, 0].to(attr.dtype))
    graph = neighbors.graph
    entries = graph.to_entries(scores)
    if not conv.add_self_loops:
        return entries
    proper = neighbors.with_loops(added=False, given=False)
    total = aggregate(
        proper, scores.new_ones(graph.num_sources, conv.heads, 1), entries
    )
    mean = total[:, :, 0] / degree(proper).clamp(min=1)[:, None]
    return entries.index_put((graph.by_target.bounds[0],), mean)


def _attend(
    conv: Any,
    call: ConvCall,
    neighbors: Neighbors,
    x: Tensor,
    alpha: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    alpha = F.dropout(alpha, conv.dropout, conv.training)
    out = aggregate(neighbors, x, alpha, _mean_scale(conv, neighbors, x.dtype)).to(
        dtype
    )
    out = out.flatten(1) if conv.concat else out.mean(dim=1)
    if conv.res is not None:
        out = out + conv.res(call.target)
    return out if conv.bias is None else out + conv.bias


def _mean_scale(conv: Any, neighbors: Neighbors, dtype: torch.dtype) -> OptTensor:
    if not isinstance(conv.aggr_module, MeanAggregation):
        return None
    return degree(neighbors).to(dtype).clamp_(min=1).reciprocal_()
