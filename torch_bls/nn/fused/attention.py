"""The convs that weight their neighbours by a softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.aggregate import additive_score, aggregate, dot_score, edge_softmax
from ...ops.dtypes import OptTensor, widen
from ...ops.graph import Neighbors
from ..conv_call import ConvCall
from .sums import mean_scale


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
    out = _attend(conv, neighbors, source, alpha)
    return _finish(conv, call, out.to(conv.att_src.dtype))


def gatv2(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    source, target = _project(conv, call, conv.lin_l, conv.lin_r)
    neighbors = neighbors.with_loops(conv.add_self_loops, not conv.add_self_loops)
    att = conv.att[0].to(source.dtype)
    scores = additive_score(neighbors, source, target, att, conv.negative_slope)
    alpha = edge_softmax(neighbors, edge=scores)
    out = _attend(conv, neighbors, source, alpha)
    return _finish(conv, call, out.to(conv.att.dtype))


def transformer(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    key, query = _project(conv, call, conv.lin_key, conv.lin_query)
    value = conv.lin_value(call.source)
    scores = dot_score(neighbors, key, query * conv.out_channels**-0.5)
    alpha = edge_softmax(neighbors, edge=scores)
    out = _attend(conv, neighbors, widen(value).view_as(key), alpha)
    # Autocast runs a softmax in float32 on a GPU, but not on the CPU.
    if not (out.is_cuda and torch.is_autocast_enabled("cuda")):
        out = out.to(value.dtype)
    if not conv.root_weight:
        return out
    skip = conv.lin_skip(call.target)
    if conv.lin_beta is None:
        return out + skip
    beta = conv.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
    return beta * skip + (1 - beta) * out


def _project(
    conv: Any, call: ConvCall, lin_src: Any, lin_dst: Any
) -> tuple[Tensor, Tensor]:
    shape = -1, conv.heads, conv.out_channels
    source = widen(lin_src(call.source)).view(shape)
    if lin_src is lin_dst and not call.is_bipartite:
        count = call.num_targets
        return source, source if count is None else source[:count]
    return source, widen(lin_dst(call.target)).view(shape)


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
    columns = widen(conv.lin_edge.weight).t().unflatten(1, (conv.heads, -1))
    attr = attr[:, None] if attr.dim() == 1 else attr
    graph, (source, target) = neighbors.graph, call.adjacency.long()
    used = source != target if conv.add_self_loops else torch.ones_like(source).bool()
    if neighbors.keep is not None:
        used = used & graph.to_edges(neighbors.keep)
    attr = attr.where(used[:, None], 0)  # NaN on another edge must reach no gradient.
    scores = widen(attr @ _dot(columns, conv.att_edge)[:, 0].to(attr.dtype))
    if not conv.add_self_loops:
        return graph.to_entries(scores)
    # Whatever the flow, PyG averages by the second row of edge_index.
    terms = torch.cat([scores, used[:, None]], dim=1)
    sums = terms.new_zeros(graph.num_sources, conv.heads + 1).index_add(
        0, target, terms
    )
    mean = sums[:, :-1] / sums[:, -1:].clamp(min=1)
    return graph.to_entries(scores, mean[: graph.num_targets])


def _attend(conv: Any, neighbors: Neighbors, x: Tensor, alpha: Tensor) -> Tensor:
    alpha = F.dropout(alpha, conv.dropout, conv.training)
    out = aggregate(neighbors, x, alpha, mean_scale(conv, neighbors, x.dtype))
    return out.flatten(1) if conv.concat else out.mean(dim=1)


def _finish(conv: Any, call: ConvCall, out: Tensor) -> Tensor:
    if conv.res is not None:
        out = out + conv.res(call.target)
    return out if conv.bias is None else out + conv.bias
