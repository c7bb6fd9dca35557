"""The convs that weight their neighbours by a softmax."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import SumAggregation

from ...ops import dense
from ...ops.attention import ADDITIVE, DOT, SCALAR, attend
from ...ops.dtypes import OptTensor, widen
from ...ops.graph import Neighbors
from ...ops.select import edge_mask
from ..conv_call import ConvCall
from .linear import apply_all, is_plain
from .sums import mean_scale


def gat(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    if conv.lin is not None and not call.is_bipartite:
        att = torch.cat([conv.att_src, conv.att_dst])
        if _projects_last(conv, call):
            return _gat_on_inputs(conv, call, neighbors, att)
        value, scores = _values_and_scores(call.source, conv.lin, att)
        key, query = scores.chunk(2, dim=1)
        query = query if call.num_targets is None else query[: call.num_targets]
    else:
        lin_src, lin_dst = (
            (conv.lin_src, conv.lin_dst) if conv.lin is None else [conv.lin] * 2
        )
        value, key = _values_and_scores(call.source, lin_src, conv.att_src)
        query = _values_and_scores(call.target, lin_dst, conv.att_dst, False)[-1]
    edge = _edge_scores(conv, call, neighbors)
    return _gat_layer(
        conv, call, neighbors, SCALAR, (key, query, value), conv.att_src, edge=edge
    )


def _projects_last(conv: Any, call: ConvCall) -> bool:
    """Whether it is cheaper to sum a GAT's inputs, and to project only the sums."""
    x, lin = call.source, conv.lin
    if not (
        dense.is_tall(x) and conv.heads == 1 and is_plain(lin) and lin.bias is None
    ):
        return False
    if not x.dtype == lin.weight.dtype == dense.compute_dtype(lin.weight):
        return False
    width, has_few_targets = lin.weight.size(0), 2 * call.target.size(0) <= x.size(0)
    return 2 * x.size(1) <= width or (has_few_targets and x.size(1) <= width)


def _gat_on_inputs(
    conv: Any, call: ConvCall, neighbors: Neighbors, att: Tensor
) -> Tensor:
    """With one head, the projection commutes with the weighted sum."""
    x, weight = call.source, conv.lin.weight
    key, query = dense.linear([x], [_score_weights(weight, att)], None).chunk(2, dim=1)
    sides, edge = (
        (key, query[: call.num_targets], x),
        _edge_scores(conv, call, neighbors),
    )
    neighbors = neighbors.with_loops(conv.add_self_loops, not conv.add_self_loops)
    sums = _attend(conv, neighbors, SCALAR, sides, slope=conv.negative_slope, edge=edge)
    out = dense.linear([sums], [weight], conv.bias)
    return out if conv.res is None else out + apply_all(call.target, conv.res)[0]


def gatv2(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    if conv.lin_l is conv.lin_r and not call.is_bipartite:
        (value,) = apply_all(call.source, conv.lin_l)
        query = value if call.num_targets is None else value[: call.num_targets]
    else:
        (value,), (query,) = _project(call, [conv.lin_l], [conv.lin_r])
    sides = value, query, value
    return _gat_layer(conv, call, neighbors, ADDITIVE, sides, conv.att, att=conv.att)


def transformer(conv: Any, call: ConvCall, neighbors: Neighbors) -> Tensor:
    at_targets = (
        [conv.lin_query, conv.lin_skip] if conv.root_weight else [conv.lin_query]
    )
    (key, value), (query, *skips) = _project(
        call, [conv.lin_key, conv.lin_value], at_targets
    )
    out = _attend(conv, neighbors, DOT, (key, query * conv.out_channels**-0.5, value))
    # Autocast runs a softmax in float32 on a GPU, but not on the CPU.
    if out.is_cuda and torch.is_autocast_enabled("cuda"):
        out = widen(out)
    if not skips:
        return out
    if conv.lin_beta is None:
        return out + skips[0]
    beta = conv.lin_beta(torch.cat([out, skips[0], out - skips[0]], dim=-1)).sigmoid()
    return beta * skips[0] + (1 - beta) * out


def _project(
    call: ConvCall, at_sources: list[Any], at_targets: list[Any]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    if call.target is not call.source:
        return apply_all(call.source, *at_sources), apply_all(call.target, *at_targets)
    both = apply_all(call.source, *at_sources, *at_targets)
    return both[: len(at_sources)], both[len(at_sources) :]


def _score_weights(weight: Tensor, att: Tensor) -> Tensor:
    """``[K * H, F]``: a layer's ``[H * C, F]`` weight, followed by ``[K, H, C]``."""
    by_head = weight.unflatten(0, att.shape[1:])
    return (att[..., None] * by_head).sum(2).flatten(0, 1)


def _values_and_scores(
    x: Tensor, lin: Any, att: Tensor, needs_values: bool = True
) -> tuple[Tensor, ...]:
    """``lin(x)``, and its ``[N, K * H]`` products with ``[K, H, C]``."""
    if is_plain(lin) and lin.bias is None:
        weights = [lin.weight] * needs_values + [_score_weights(lin.weight, att)]
        return dense.linears([x], [([weight], None) for weight in weights])
    value = lin(x)
    by_head = value.unflatten(1, att.shape[1:]).to(att.dtype)
    return value, torch.einsum("nhc,khc->nkh", by_head, att).flatten(1)


def _edge_scores(conv: Any, call: ConvCall, neighbors: Neighbors) -> OptTensor:
    """GAT's term for edge features, which is linear in them."""
    attr = call.named.get("edge_attr")
    if attr is None or conv.lin_edge is None:
        return None
    call.check_per_edge("edge_attr", attr)
    attr = attr[:, None] if attr.dim() == 1 else attr
    used = edge_mask(neighbors.with_loops(False, not conv.add_self_loops))[:, None]
    attr = attr.where(used, 0)  # NaN on another edge must reach no gradient.
    scores = widen(attr @ _score_weights(conv.lin_edge.weight, conv.att_edge).t())
    if not conv.add_self_loops:
        return scores
    # Whatever the flow, PyG averages by the second row of edge_index.
    graph, terms = neighbors.graph, torch.cat([scores, used], dim=1)
    sums = terms.new_zeros(graph.num_sources, conv.heads + 1)
    sums = sums.index_add(0, call.adjacency[1].long(), terms)[: graph.num_targets]
    return torch.cat([scores, sums[:, :-1] / sums[:, -1:].clamp(min=1)])


def _attend(
    conv: Any,
    neighbors: Neighbors,
    score: int,
    sides: tuple[Tensor, ...],
    **options: Any,
) -> Tensor:
    dropout = conv.dropout if conv.training else 0.0
    out = attend(neighbors, score, conv.heads, *sides, dropout=dropout, **options)
    if (mean := mean_scale(conv, neighbors, out.dtype)) is not None:
        out = (out * mean[:, None]).to(out.dtype)
    if conv.concat or conv.heads == 1:
        return out
    return out.unflatten(1, (conv.heads, -1)).mean(dim=1)


def _gat_layer(
    conv: Any,
    call: ConvCall,
    neighbors: Neighbors,
    score: int,
    sides: tuple[Tensor, ...],
    like: Tensor,
    **options: Any,
) -> Tensor:
    """What GAT and GATv2 share. The result has the type of ``like``, as in PyG."""
    neighbors = neighbors.with_loops(conv.add_self_loops, not conv.add_self_loops)
    bias, is_sum = conv.bias, isinstance(conv.aggr_module, SumAggregation)
    if is_sum and (conv.concat or conv.heads == 1) and sides[-1].dtype == like.dtype:
        options, bias = {**options, "bias": bias}, None
    out = _attend(conv, neighbors, score, sides, slope=conv.negative_slope, **options)
    out = out.to(like.dtype)
    if conv.res is not None:
        out = out + apply_all(call.target, conv.res)[0]
    return out if bias is None else out + bias
