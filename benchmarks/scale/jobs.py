"""One measurement on a stored graph, in a process of its own. Prints JSON."""

import json
import statistics
import sys
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, ModuleList
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import NodeSamplerInput
from torch_geometric.utils import to_torch_csr_tensor, trim_to_layer

from torch_bls import BLSConv, MetaReweighter, select_meta_set, wrap_convs
from torch_bls.data import neighbor_loader
from torch_bls.nn import layerwise
from torch_bls.ops import select_neighbors

from ..timing import high_water, race, time_once

WIDTH, FANOUTS = 64, [10, 10]
Figures = dict[str, float]


class SAGE(Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.convs = ModuleList([SAGEConv(in_channels, WIDTH), SAGEConv(WIDTH, WIDTH)])
        self.head = Linear(WIDTH, 2)

    def forward(
        self, x: Tensor, edges: Tensor, sizes: Sequence[list[int]] = ()
    ) -> Tensor:
        """Given a batch's sizes by hop, each layer skips the work that it can."""
        for number, conv in enumerate(self.convs):
            if sizes and isinstance(conv, BLSConv):
                targets, count = (sum(s[: len(self.convs) - number]) for s in sizes)
                x = conv(x, edges[:, :count], num_targets=targets).relu()
                continue
            if sizes:
                x, edges, _ = trim_to_layer(number, *sizes, x, edges)
            x = conv(x, edges).relu()
        return self.head(x)


def _train(data: Data, kind: str, batch_size: int, seeds: Tensor) -> None:
    model, meta = SAGE(data.num_features), None
    if kind == "BLS":
        reweighter = MetaReweighter(wrap_convs(model))
        meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    balance = 1 / data.y[data.train_mask].bincount()
    loader = neighbor_loader(data, FANOUTS, seeds, batch_size, True, meta)
    for batch in loader:
        optimizer.zero_grad()
        sizes, count = (
            (batch.num_sampled_nodes, batch.num_sampled_edges),
            batch.batch_size,
        )
        logits = model(batch.x, batch.edge_index, () if kind == "PyG" else sizes)
        if kind == "BLS":
            loss = reweighter(
                logits, batch.y, batch.train_mask, meta, batch.n_id, count
            )
        else:
            loss = F.cross_entropy(logits[:count], batch.y[:count], balance)
        loss.backward()
        optimizer.step()


def epoch(data: Data, batch_size: int, kind: str) -> Figures:
    """Includes choosing the meta set and building the loader."""
    torch.optim.Adam([torch.zeros(1)]).step()  # Its first use imports for a second.
    ms = time_once(lambda: _train(data, kind, batch_size, data.train_mask))
    return {"seconds": ms / 1000}


@torch.no_grad()
def scoring(data: Data, kind: str) -> Figures:
    """From an ``edge_index`` that the model has not seen to every node's logits."""
    model = SAGE(data.num_features).eval()
    if kind == "BLS":
        for conv in wrap_convs(model).convs:  # as after training
            torch.nn.init.normal_(conv.classifier.weight)
            conv.supervised.fill_(True)
    steps = [model.convs[0], torch.relu, model.convs[1], torch.relu, model.head]
    start = time.perf_counter()
    if kind == "BLS":
        layerwise(steps, data.x, data.edge_index)
    elif kind == "PyG, CSR":
        model(data.x, to_torch_csr_tensor(data.edge_index.flip(0), size=len(data.x)))
    else:
        model(data.x, data.edge_index)
    return {"seconds": time.perf_counter() - start}


def sampling(data: Data, kind: str, batch_size: int, fanouts: list[int]) -> Figures:
    """One epoch's draws, without gathering features; the median of three."""
    make = neighbor_loader if kind == "ours" else NeighborLoader
    start = time.perf_counter()
    sampler = make(data, fanouts).node_sampler
    setup = time.perf_counter() - start
    seeds = data.train_mask.nonzero().flatten()
    batches = seeds[torch.randperm(len(seeds))].split(batch_size)

    def draw() -> None:
        for batch in batches:
            sampler.sample_from_nodes(NodeSamplerInput(None, batch))

    ms = statistics.median(time_once(draw) for _ in range(3))
    return {"setup": setup, "seconds": ms / 1000}


def steps(data: Data) -> Figures:
    """Fifty training steps, after which memory no longer grows."""
    seeds = data.train_mask.nonzero().flatten()
    _train(data, "BLS", 1024, seeds[torch.randperm(len(seeds))[: 50 * 1024]])
    return {}


def selection(data: Data) -> Figures:
    row, order = data.edge_index[1].sort()
    rowptr, col = index2ptr(row, data.num_nodes), data.edge_index[0][order]
    prob = torch.rand(data.num_nodes)
    runs = {
        "gather": lambda: prob[col],
        "select": lambda: select_neighbors(rowptr, col, prob, 0.5),
    }
    return race(runs)


if __name__ == "__main__":
    path, job, *args = json.loads(sys.argv[1])
    torch.manual_seed(0)
    imports = high_water()
    figures = globals()[job](Data(**torch.load(path, weights_only=True)), *args)
    print(json.dumps(figures | {"MB": high_water(), "imports": imports}))
