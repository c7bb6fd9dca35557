"""One measurement on a stored graph, in a process of its own. Prints JSON."""

import functools
import json
import sys
import time

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.index import index2ptr
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import to_torch_csr_tensor

from torch_bls import wrap_convs
from torch_bls.nn import layerwise
from torch_bls.ops import select_neighbors

from ..timing import high_water, race
from .sampling import MODES, measure
from .training import Layers, steps

Figures = dict[str, float]


def step(data: Data, name: str, kinds: list[str], size: int, rounds: int) -> Figures:
    """The median milliseconds of each contender. They take turns of 0.2 s."""
    loops = {kind: steps(data, name, kind, size) for kind in kinds}
    return race({k: functools.partial(next, loop) for k, loop in loops.items()}, rounds)


def training(data: Data, name: str, kind: str, size: int, seeds: int) -> Figures:
    """Steps for their peak of memory."""
    for _ in zip(range(0, seeds, size), steps(data, name, kind, size), strict=False):
        pass
    return {}


@torch.no_grad()
def scoring(data: Data, kind: str) -> Figures:
    """From an ``edge_index`` that the model has not seen to every node's logits.

    PyG's CSR tensor is built before the clock starts.
    """
    model = Layers(SAGEConv, data.num_features).eval()
    if kind == "BLS":
        for conv in wrap_convs(model, 0.5).convs:  # as after training
            torch.nn.init.normal_(conv.classifier.weight)
            conv.supervised.fill_(True)
    steps = [model.convs[0], torch.relu, model.convs[1], torch.relu, model.head]
    if kind == "PyG, CSR":
        adjacency = to_torch_csr_tensor(data.edge_index.flip(0), size=len(data.x))
    start = time.perf_counter()
    if kind == "BLS":
        layerwise(steps, data.x, data.edge_index)
    elif kind == "PyG, CSR":
        model(data.x, adjacency)
    else:
        model(data.x, data.edge_index)
    return {"seconds": time.perf_counter() - start}


def sampling(data: Data, is_ours: bool) -> dict[str, Figures]:
    modes = MODES["DGraph" if isinstance(data, Data) else "payments"]
    return {mode: measure(data, options, is_ours) for mode, options in modes.items()}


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
    stored = torch.load(path, weights_only=True)
    data = (Data if "x" in stored else HeteroData).from_dict(stored)
    figures = globals()[job](data, *args)
    print(json.dumps(figures | {"MB": high_water(), "imports": imports}))
