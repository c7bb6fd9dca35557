"""The convs that sum or average their neighbours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import MeanAggregation

from ...ops.aggregate import aggregate, degree
from ...ops.dtypes import OptTensor, wide, widen
from ...ops.graph import Neighbors
from ..conv_call import ConvCall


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


def rgcn(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    weight = conv.weight
    if conv.num_bases is not None:
        weight = (conv.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    call.check_per_edge("edge_type", call.named["edge_type"])
    edge_type = neighbors.graph.to_entries(call.named["edge_type"])
    out = torch.zeros(len(call.target), conv.out_channels, device=weight.device)
    for relation, matrix in enumerate(weight):
        keep = edge_type == relation
        keep = keep if neighbors.keep is None else keep & neighbors.keep
        edges = Neighbors(neighbors.graph, keep)
        out = out + _propagate(conv, edges, call.source, None) @ matrix
    if conv.root is not None:
        out = out + call.target @ conv.root
    return out if conv.bias is None else out + conv.bias


def mean_scale(conv: Any, neighbors: Neighbors, dtype: torch.dtype) -> OptTensor:
    if not isinstance(conv.aggr_module, MeanAggregation):
        return None
    return degree(neighbors).to(dtype).clamp_(min=1).reciprocal_()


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
    x = widen(x.to(dtype))
    if weight is not None:
        weight = weight.to(x.dtype)[:, None]
    row_scale = col_scale = None if scale is None else scale.to(x.dtype)
    if row_scale is not None:
        row_scale = row_scale[: neighbors.graph.num_targets]
    if (mean := mean_scale(conv, neighbors, x.dtype)) is not None:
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
        total = degree(neighbors).to(wide(call.x.dtype))
    else:
        terms = widen(weight)[:, None]
        total = aggregate(neighbors, terms.new_ones(graph.num_sources, 1, 1), terms)
    total = total.flatten()
    if call.num_targets is not None:  # The other nodes have at most an added loop.
        own = conv.add_self_loops * (1 if weight is None else fill)
        total = F.pad(total, (0, graph.num_sources - graph.num_targets), value=own)
    empty = total == 0
    scale = total.masked_fill(empty, 1).rsqrt().masked_fill(empty, 0)
    like = weight if weight is not None and weight.is_floating_point() else call.x
    return neighbors, weight, scale.to(like.dtype)


def _last_given_loop(neighbors: Neighbors, weight: Tensor, default: Tensor) -> Tensor:
    csr = neighbors.graph.by_target
    _, _, begin, end = csr.bounds
    edge = csr.id[end - 1]  # Every row has its added loop, so none is empty.
    return torch.where(end > begin, torch.cat([weight, default])[edge], default)
