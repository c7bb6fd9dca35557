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
    """A step of :func:`layerwise` that reads edges, but is not a single known conv.

    Use it for a conv with a skip connection, or for a conv of your own.

    Attributes:
        forward: It is called as ``forward(x, edge_index, num_targets=n, **per_edge)``
            on a subgraph whose edges all end in its first ``n`` nodes, and returns at
            least their rows. On a heterogeneous graph it is called as
            ``forward(x_dict, edge_index_dict, **per_edge)``, and returns a dictionary.
        hops: The number of hops from which an edge can change a node's output.
        edge_args: The names of the per-edge tensors that ``forward`` takes.

    Example:
        >>> from torch_geometric.nn import SAGEConv
        >>> from torch_bls.nn import GraphLayer, layerwise
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300, num_features=8)
        >>> conv = SAGEConv(8, 8)
        >>> def residual(x, edge_index, num_targets):
        ...     return x + conv(x, edge_index)
        >>> layerwise([GraphLayer(residual, hops=1)], data.x, data.edge_index).shape
        torch.Size([300, 8])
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
