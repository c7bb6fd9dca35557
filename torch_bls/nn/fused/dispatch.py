"""Deciding whether a fused layer gives exactly what the conv would."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch_geometric.nn import (
    APPNP,
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    MeanAggregation,
    MessagePassing,
    RGCNConv,
    SAGEConv,
    SumAggregation,
    TransformerConv,
)

from ...ops.graph import MAX_SIZE, Neighbors
from ...ops.library import describe, has_kernels
from ...ops.sum_linear import SumLinear
from ..conv_call import ConvCall
from ..conv_wrapper import MESSAGE_HOOKS
from . import attention, sums
from .linear import HOOKS, is_hooked, is_plain

Blocks = Iterable[tuple[slice, Tensor]]

# By exact type: a subclass may do anything.
FUSED: dict[type, Callable[..., Tensor | SumLinear]] = {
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
_GLOBAL_HOOKS = [f"_global{name}" for name in HOOKS]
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
    if obstacle(call) is not None:
        return None
    layer = FUSED[type(call.conv)]
    return lambda neighbors: sums.finished(layer(call.conv, call, neighbors))


def fused_blocks(call: ConvCall) -> Callable[[Neighbors], Blocks] | None:
    """As :func:`fused_forward`, without gradient and in runs of rows.

    It is ``None`` unless the layer needs no ``[N, F]`` tensor of its own on the way.
    """
    conv, x = call.conv, call.source
    if type(conv) not in (SAGEConv, GraphConv, GCNConv) or obstacle(call) is not None:
        return None
    if isinstance(conv, SAGEConv) and (conv.project or conv.normalize):
        return None
    if not all(is_plain(m) for m in conv.children() if m is not conv.aggr_module):
        return None
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return None

    def run(neighbors: Neighbors) -> Blocks:
        out = FUSED[type(conv)](conv, call, neighbors)
        return (
            [(slice(0, len(out)), out)] if isinstance(out, Tensor) else out.in_blocks()
        )

    return run


def obstacle(call: ConvCall) -> str | None:
    """Why the call cannot be fused, or ``None`` if it can."""
    conv = call.conv
    if type(conv) not in FUSED:
        if isinstance(conv, tuple(FUSED)):
            return f"{type(conv).__name__} is a subclass, which may do anything"
        return f"{type(conv).__name__} has no fused form"
    return _in_conv(conv) or _in_input(call) or _in_options(call)


def _in_conv(conv: MessagePassing) -> str | None:
    """Whatever watches or alters the steps that fusing would skip."""
    if type(conv.aggr_module) not in (SumAggregation, MeanAggregation):
        return "its aggregation is neither a sum nor a mean"
    if conv.explain:
        return "it runs under an explainer"
    if is_hooked(conv) or is_hooked(conv.aggr_module):
        return "the conv or its aggregation has a hook"
    for name in MESSAGE_HOOKS:
        if getattr(conv, name):
            return "the conv has a hook on a step of its message passing"
    for name in _GLOBAL_HOOKS:
        if getattr(torch_module, name):
            return "a hook is registered for all modules"
    for name in _METHODS:
        if name in conv.__dict__:
            return f"its method '{name}' has been replaced"
    if not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return "it runs under torch.func or forward-mode differentiation"
    return None


def _in_input(call: ConvCall) -> str | None:
    if not call.has_features:
        return "it has no floating-point features at one end of its edges"
    source, target, adjacency = call.source, call.target, call.adjacency
    if not has_kernels(target.device):
        if torch.compiler.is_compiling():
            return "the device has no kernels"
        return f"'{target.device}' runs {describe(target.device)}"
    if source.dim() != 2 or target.dim() != 2 or source.layout != torch.strided:
        return "its features are not a dense [N, F] matrix"
    if call.conv.node_dim not in (0, -2):
        return "its 'node_dim' is not that of the rows"
    # What is malformed is left to the conv, which has its own messages.
    repeated = len(call.args) + len(call.kwargs) != len(call.named)
    if repeated or any(name not in call.names for name in call.kwargs):
        return "the arguments do not fit the conv's signature"
    size = source.size(0), target.size(0)
    if call.named.get("size") is not None and tuple(call.named["size"]) != size:
        return "'size' differs from the numbers of rows of the features"
    if call.conv.flow != "source_to_target" and (call.is_sparse or call.is_bipartite):
        return "flow='target_to_source' meets sparse or bipartite input"
    if adjacency.layout == torch.sparse_coo and not adjacency.is_coalesced():
        return "the sparse tensor is not coalesced"
    if call.is_sparse and adjacency.shape != size[::-1]:
        return "the sparse tensor's shape differs from the numbers of rows"
    return None


def _in_options(call: ConvCall) -> str | None:
    conv = call.conv
    if isinstance(conv, (GATConv, GATv2Conv, TransformerConv)):
        return _in_attention(call)
    if isinstance(conv, RGCNConv):
        if conv.num_blocks is not None:
            return "it has 'num_blocks'"
        if call.is_sparse or call.named.get("edge_type") is None:
            return "it needs an 'edge_index' and an 'edge_type'"
        nodes = max(call.source.size(0), call.target.size(0))
        if (conv.num_relations + 1) * nodes > MAX_SIZE:
            return "it has 2**31 or more pairs of a node and a relation"
    elif call.is_sparse and not conv.fuse:  # Then only some convs read the values.
        return "it has sparse input, and 'fuse' is off"
    elif isinstance(conv, (GCNConv, APPNP)):
        if isinstance(conv, APPNP) and call.num_targets is not None:
            return "it reaches several hops, and has 'num_targets'"
        if isinstance(conv, APPNP) and conv.training and conv.dropout > 0:
            return "it drops edges at random in training"
        if call.is_sparse and conv.aggr == "mean":
            return "it takes a mean of sparse input"
        if not isinstance(call.x, Tensor):
            return "it has bipartite input"
    return None


def _in_attention(call: ConvCall) -> str | None:
    conv, has_attr = call.conv, call.named.get("edge_attr") is not None
    if call.named.get("return_attention_weights") is not None:
        return "it has 'return_attention_weights'"
    if isinstance(conv, TransformerConv):  # It reads a sparse tensor's values too.
        if conv.lin_edge is not None or has_attr or call.is_sparse:
            return "it has edge features or sparse input"
        return None
    if conv.add_self_loops and call.is_bipartite:
        return "it has add_self_loops=True on bipartite input"
    if conv.lin_edge is not None and call.is_sparse:
        return "it has edge features in a sparse tensor"
    if isinstance(conv, GATv2Conv):  # Edge features before its LeakyReLU take [E, F].
        return "it has edge features" if has_attr else None
    if conv.lin_edge is None or not has_attr:
        return None
    mean_loops = isinstance(conv.fill_value, str) and conv.fill_value == "mean"
    if conv.add_self_loops and not mean_loops:
        return "its 'fill_value' is not 'mean'"
    if not is_plain(conv.lin_edge):
        return "its 'lin_edge' is hooked, parametrised, lazy or a subclass"
    return None
