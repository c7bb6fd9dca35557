"""The convs that are timed, and a training step of one."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, nn
from torch_geometric.utils import sort_edge_index

from torch_bls import BLSConv
from torch_bls.nn import PseudoClassifier

from ..shapes import GRAPHS, Graph

CONVS: dict[str, Callable[[int], nn.MessagePassing]] = {
    "SAGE": lambda w: nn.SAGEConv(w, w),
    "GCN": lambda w: nn.GCNConv(w, w),
    "GIN": lambda w: nn.GINConv(torch.nn.Linear(w, w)),
    "GraphConv": lambda w: nn.GraphConv(w, w),
    "GAT": lambda w: nn.GATConv(w, w),
    "GATv2": lambda w: nn.GATv2Conv(w, w),
    "Transformer": lambda w: nn.TransformerConv(w, w),
    "RGCN": lambda w: nn.RGCNConv(w, w, num_relations=3),
    "APPNP": lambda w: nn.APPNP(K=3, alpha=0.1),
    "Cheb": lambda w: nn.ChebConv(w, w, K=2),
    "GEN": lambda w: nn.GENConv(w, w),
}
Step = Callable[[], None]


@functools.lru_cache(maxsize=16)
def sorted_graph(name: str, scale: float) -> Graph:
    """By target, which is the order that every contender likes best."""
    edge_index, num_nodes = GRAPHS[name](scale)
    return sort_edge_index(edge_index, sort_by_row=False).contiguous(), num_nodes


class Workload:
    """Edges by target, features that need a gradient, and the output's gradient."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        width: int,
        device: str,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        torch.manual_seed(0)
        self.name, self.edge_index, self.num_nodes = name, graph[0].to(device), graph[1]
        self.conv = CONVS[name](width).to(device, dtype)
        self.x = torch.randn(graph[1], width).to(device, dtype).requires_grad_()
        self.grad = torch.randn_like(self.x)

    def step(self, forward: Callable[..., Tensor], edges: Tensor) -> Step:
        types = [(edges[0] + edges[1]) % 3] if self.name == "RGCN" else []

        def run() -> None:
            forward(self.x, edges, *types).backward(self.grad)
            self.x.grad = None

        return run

    def wrapped(self, rho: float) -> BLSConv:
        """The conv in a BLSConv whose pseudo classifier is as after training."""
        width = self.x.size(1)
        classifier = PseudoClassifier(width).to(self.x)
        torch.nn.init.normal_(classifier.weight, std=width**-0.5)
        layer = BLSConv(self.conv, rho, classifier).to(self.x.device)
        layer.supervised.fill_(True)
        return layer


def as_edge_index(edges: Tensor, num_nodes: int) -> EdgeIndex:
    """For edges that are sorted by target."""
    return EdgeIndex(
        edges, sparse_size=(num_nodes,) * 2, sort_order="col"
    ).fill_cache_()
