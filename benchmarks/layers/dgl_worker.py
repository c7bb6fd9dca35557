"""DGL's side of the benchmark, for a Python that has DGL and perhaps no PyG.

Each line of input is a JSON list: a layer to build, or nothing, which runs the
layer once. Each line of output gives the milliseconds that it took.
"""

import json
import sys
import time
from collections.abc import Callable

import dgl
import numpy as np
import torch
from dgl import nn
from torch import Tensor


class GraphConv(torch.nn.Module):
    """PyG's layer of that name. DGL's is a GCN."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.neighbors = torch.nn.Linear(width, width)
        self.root = torch.nn.Linear(width, width, bias=False)

    def forward(self, graph: dgl.DGLGraph, x: Tensor) -> Tensor:
        return self.neighbors(dgl.ops.copy_u_sum(graph, x)) + self.root(x)


CONVS = {
    "SAGE": lambda w: nn.SAGEConv(w, w, "mean"),
    "GCN": lambda w: nn.GraphConv(w, w, allow_zero_in_degree=True),
    "GIN": lambda w: nn.GINConv(torch.nn.Linear(w, w)),
    "GraphConv": GraphConv,
    "GAT": lambda w: nn.GATConv(w, w, 1, allow_zero_in_degree=True),
    "GATv2": lambda w: nn.GATv2Conv(w, w, 1, allow_zero_in_degree=True),
    "APPNP": lambda w: nn.APPNPConv(3, 0.1),
}


def build(path: str, num_nodes: int, name: str, width: int) -> Callable[[], None]:
    graph = dgl.graph(tuple(torch.from_numpy(np.load(path))), num_nodes=num_nodes)
    if name in ("GCN", "GAT", "GATv2", "APPNP"):
        graph = dgl.add_self_loop(graph)
    graph.create_formats_()
    conv, x = CONVS[name](width), torch.randn(num_nodes, width, requires_grad=True)
    grad = torch.randn_like(x)

    def run() -> None:
        conv(graph, x).view_as(x).backward(grad)
        x.grad = None

    return run


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    print(json.dumps([dgl.__version__, list(CONVS)]), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        if job := json.loads(line):
            step = build(*job)
        else:
            step()
        print(1000 * (time.perf_counter() - start), flush=True)
