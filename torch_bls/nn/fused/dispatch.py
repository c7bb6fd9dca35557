"""Deciding whether a fused layer gives exactly what the conv would."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch_geometric.nn import (
    APPNP,
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    MeanAggregation,
    RGCNConv,
    SAGEConv,
    SumAggregation,
    TransformerConv,
)

from ...ops.graph import Neighbors
from ...ops.library import KERNELS
from ..conv_call import ConvCall
from ..conv_wrapper import MESSAGE_HOOKS
from . import attention, sums

# By exact type: a subclass may do anything.
FUSED: dict[type, Callable[..., Tensor]] = {
    SAGEConv: sums.sage,
    GraphConv: sums.graph_conv,
    GINConv: sums.gin,
    GCNConv: sums.gcn,
    APPNP: sums.appnp,
    RGCNConv: sums.rgcn,
    TransformerConv: attention.transformer,
    GATConv: attention.gat,
    GATv2Conv: attention.gatv2,
}
_HOOKS = [
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
]
_METHODS = [
    "forward",
    "message",
    "aggregate",
    "update",
    "edge_update",
    "message_and_aggregate",
]


def fused_forward(call: ConvCall) -> Callable[[Neighbors], Tensor] | None:
    """The call as a function of the kept edges, or ``None`` for the general path."""
    layer = FUSED.get(type(call.conv))
    if layer is None or not (_is_plain(call) and _has_plain_input(call)):
        return None
    if not _has_fused_options(call):
        return None
    return functools.partial(layer, call.conv, call)


def _is_hooked(module: Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


def _is_plain(call: ConvCall) -> bool:
    """Whether nothing watches or alters the steps that fusing would skip."""
    conv = call.conv
    if type(conv.aggr_module) not in (SumAggregation, MeanAggregation):
        return False
    if conv.explain or _is_hooked(conv) or _is_hooked(conv.aggr_module):
        return False
    if any(getattr(conv, name) for name in MESSAGE_HOOKS):
        return False
    if any(getattr(torch_module, f"_global{name}") for name in _HOOKS):
        return False
    if any(name in conv.__dict__ for name in _METHODS):
        return False
    return torch.compiler.is_compiling() or not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _has_plain_input(call: ConvCall) -> bool:
    source, target, adjacency = call.source, call.target, call.adjacency
    if target.device.type not in KERNELS or call.conv.node_dim not in (0, -2):
        return False
    if source.dim() != 2 or target.dim() != 2 or source.layout != torch.strided:
        return False
    # What is malformed is left to the conv, which has its own messages.
    if len(call.args) + len(call.kwargs) != len(call.named):
        return False
    if any(name not in call.names for name in call.kwargs):
        return False
    size = source.size(0), target.size(0)
    if call.named.get("size") is not None and tuple(call.named["size"]) != size:
        return False
    forward = call.conv.flow == "source_to_target"
    if not call.is_sparse:
        return forward or not call.is_bipartite
    coalesced = adjacency.layout != torch.sparse_coo or adjacency.is_coalesced()
    return forward and coalesced and adjacency.shape == size[::-1]


def _has_fused_options(call: ConvCall) -> bool:
    conv = call.conv
    if isinstance(conv, (GATConv, GATv2Conv, TransformerConv)):
        return _has_fused_attention(call)
    if isinstance(conv, RGCNConv):
        has_types = call.named.get("edge_type") is not None
        return has_types and conv.num_blocks is None and not call.is_sparse
    if call.is_sparse and not conv.fuse:  # Then only some convs read the values.
        return False
    if isinstance(conv, (GCNConv, APPNP)):
        if isinstance(conv, APPNP) and call.num_targets is not None:
            return False
        drops_edges = isinstance(conv, APPNP) and conv.training and conv.dropout > 0
        merges_loops = call.is_sparse and conv.aggr == "mean"
        return isinstance(call.x, Tensor) and not (drops_edges or merges_loops)
    return True


def _has_fused_attention(call: ConvCall) -> bool:
    conv, has_attr = call.conv, call.named.get("edge_attr") is not None
    if call.named.get("return_attention_weights") is not None:
        return False
    if isinstance(conv, TransformerConv):  # It reads a sparse tensor's values too.
        return conv.lin_edge is None and not has_attr and not call.is_sparse
    if conv.add_self_loops and call.is_bipartite:
        return False
    if conv.lin_edge is not None and call.is_sparse:
        return False
    if isinstance(conv, GATv2Conv):  # Edge features before its LeakyReLU take [E, F].
        return not has_attr
    if conv.lin_edge is None or not has_attr:
        return True
    mean_loops = isinstance(conv.fill_value, str) and conv.fill_value == "mean"
    return (mean_loops or not conv.add_self_loops) and not _is_hooked(conv.lin_edge)
