"""The models whose steps are timed, with and without BLS, and their loop."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, ModuleDict, ModuleList
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GAT, GATConv, GraphSAGE, HeteroConv, SAGEConv
from torch_geometric.utils import trim_to_layer

from torch_bls import BLSConv, MetaReweighter, select_meta_set, wrap_convs
from torch_bls.data import neighbor_loader

WIDTH, FANOUTS = 64, [10, 10]


class Layers(Module):
    """Two convs and a linear head. Each layer skips the work that it can."""

    def __init__(self, conv: type[Module], in_channels: int) -> None:
        super().__init__()
        self.convs = ModuleList([conv(in_channels, WIDTH), conv(WIDTH, WIDTH)])
        self.head = Linear(WIDTH, 2)

    def forward(self, x: Tensor, edges: Tensor, *sizes: list[int]) -> Tensor:
        for number, conv in enumerate(self.convs):
            if sizes and isinstance(conv, BLSConv):
                targets, count = (sum(s[: len(self.convs) - number]) for s in sizes)
                x = conv(x, edges[:, :count], num_targets=targets).relu()
                continue
            if sizes:
                x, edges, _ = trim_to_layer(number, *sizes, x, edges)
            x = conv(x, edges).relu()
        return self.head(x)


class Typed(Module):
    """Two layers of a ``SAGEConv`` for each edge type, under ``trim_to_layer``."""

    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.encode = ModuleDict(
            {key: Linear(x.size(1), WIDTH) for key, x in data.x_dict.items()}
        )
        last = [key for key in data.edge_types if key[2] == "transaction"]
        self.convs = ModuleList(
            HeteroConv({key: SAGEConv(WIDTH, WIDTH) for key in keys})
            for keys in (data.edge_types, last)
        )
        self.head = Linear(WIDTH, 2)

    def forward(self, batch: HeteroData) -> Tensor:
        x = {key: self.encode[key](x) for key, x in batch.x_dict.items()}
        edges = batch.edge_index_dict
        sizes = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for number, conv in enumerate(self.convs):
            x, edges, _ = trim_to_layer(number, *sizes, x, edges)
            x = {key: h.relu() for key, h in conv(x, edges).items()}
        return self.head(x["transaction"])


def _model(name: str, data: Any, trimmed: bool) -> tuple[Module, Callable[..., Tensor]]:
    """A model, and how to call it on a batch."""
    if name == "typed":
        return (model := Typed(data)), model
    if name in ("SAGEConv", "GATConv"):
        model = Layers(SAGEConv if name == "SAGEConv" else GATConv, data.num_features)
        return model, lambda b: model(
            b.x, b.edge_index, b.num_sampled_nodes, b.num_sampled_edges
        )
    model = (GraphSAGE if name == "GraphSAGE" else GAT)(data.num_features, WIDTH, 2, 2)
    return model, lambda b: model(
        b.x,
        b.edge_index,
        num_sampled_nodes_per_hop=b.num_sampled_nodes if trimmed else None,
        num_sampled_edges_per_hop=b.num_sampled_edges if trimmed else None,
    )


def steps(data: Data | HeteroData, name: str, kind: str, size: int) -> Iterator[None]:
    """Takes a step, from sampling to the optimizer, each time that it is advanced."""
    model, forward = _model(name, data, trimmed="untrimmed" not in kind)
    key = "transaction" if name == "typed" else None
    nodes, meta = data[key] if key else data, None
    if kind.startswith("BLS"):
        edges = data.edge_index_dict if key else data.edge_index
        meta = select_meta_set(edges, nodes.y, nodes.train_mask, node_type=key)
        reweighter = MetaReweighter(wrap_convs(model, rho=0.5), node_type=key)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    balance = 1 / nodes.y[nodes.train_mask].bincount()
    seeds = (key, nodes.train_mask) if key else nodes.train_mask
    loader = neighbor_loader(
        data, FANOUTS, seeds, size, True, meta, time_attr=key and "time"
    )
    while True:
        for batch in loader:
            optimizer.zero_grad()
            logits, rows = forward(batch), batch[key] if key else batch
            y, count = rows.y, rows.batch_size
            if meta is None:
                loss = F.cross_entropy(logits[:count], y[:count], balance)
            else:
                loss = reweighter(logits, y, rows.train_mask, meta, rows.n_id, count)
            loss.backward()
            optimizer.step()
            yield
