"""The steps of layer-wise scoring, and how far each reaches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module

from .bls_conv import BLSConv

# By exact type: the convs whose output at a node follows from the edges into it.
ONE_HOP = (
    *(pyg.SAGEConv, pyg.GraphConv, pyg.GINConv, pyg.GINEConv, pyg.RGCNConv),
    *(pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, pyg.AGNNConv, pyg.GCNConv),
    *(pyg.ResGatedGraphConv, pyg.EdgeConv, pyg.NNConv, pyg.GENConv, pyg.PNAConv),
)


class GraphLayer(NamedTuple):
    """A step of :func:`layerwise` that is more than one conv.

    Attributes:
        forward: Called as ``forward(x, edge_index, num_targets=n, **per_edge)`` on a
            subgraph whose edges all end in its first ``n`` nodes. It returns at
            least their rows. On a heterogeneous graph it is called as
            ``forward(x_dict, edge_index_dict, **per_edge)``, and returns a dictionary.
        hops: From how many hops away an edge can change a node's output.
        edge_args: The names of the per-edge tensors that it takes.
    """

    forward: Callable[..., Any]
    hops: int = 1
    edge_args: Sequence[str] = ()


Step: TypeAlias = Module | GraphLayer | Callable[[Tensor], Tensor] | Mapping[str, Any]


def hops_of(conv: Module) -> int:
    inner = conv.conv if isinstance(conv, BLSConv) else conv
    if type(inner) not in ONE_HOP or inner.flow != "source_to_target":
        raise TypeError(
            f"It is not known how far {inner} reaches. Pass it as "
            "GraphLayer(forward, hops), from torch_bls.nn."
        )
    # GCN divides by each neighbour's degree, which depends on that one's selection.
    return 2 if isinstance(inner, pyg.GCNConv) and inner.normalize else 1


def as_layer(conv: pyg.MessagePassing) -> GraphLayer:
    hops = hops_of(conv)
    if not isinstance(conv, BLSConv):  # Wrapped, it is the same but fused.
        conv = BLSConv(conv, rho=1)
    return GraphLayer(conv, hops, [n for n in conv._edge_args if n in conv._names])
