"""The other ways to run a conv, each on a graph that it has prepared."""

import atexit
import copy
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import (
    add_self_loops,
    degree,
    sort_edge_index,
    to_torch_csr_tensor,
)

from ..timing import Elsewhere
from .convs import Step, Workload, as_edge_index

SUMS = "SAGE", "GCN", "GIN", "GraphConv"


def pyg(work: Workload, form: str) -> Step:
    """A GCN is cached, and a GAT gets its self loops beforehand."""
    conv, edges = copy.deepcopy(work.conv), work.edge_index
    if work.name in ("GAT", "GATv2"):
        conv.add_self_loops = False
        edges = add_self_loops(edges, num_nodes=work.num_nodes)[0]
        edges = sort_edge_index(edges, sort_by_row=False).contiguous()
    if form == "EdgeIndex":
        edges = as_edge_index(edges, work.num_nodes)
    elif form == "CSR":
        edges = to_torch_csr_tensor(
            edges.flip(0), size=work.num_nodes, is_coalesced=True
        ).to(work.x.dtype)
    if form != "compiled":
        conv.cached = True
        return work.step(conv, edges)
    compiled = torch.compile(conv, dynamic=True)
    weight = []
    if work.name == "GCN":
        conv.normalize = False
        edges, *weight = gcn_norm(edges, num_nodes=work.num_nodes, dtype=work.x.dtype)
    return work.step(lambda *args: compiled(*args, *weight), edges)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, transposed: Tensor, x: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed @ grad


def csr_product(work: Workload) -> Step:
    """torch's product with a normalised matrix, whose transpose is kept."""
    conv, edges, size = work.conv, work.edge_index, work.num_nodes
    weight = torch.ones_like(edges[0], dtype=work.x.dtype)
    if work.name == "GCN":
        edges, weight = gcn_norm(edges, weight, size)
    elif work.name == "SAGE":
        weight = weight / degree(edges[1], size)[edges[1]]
    elif work.name == "GIN":
        edges, weight = add_self_loops(edges, weight, num_nodes=size)
    pair = []
    for index in (edges.flip(0), edges):
        csr = to_torch_csr_tensor(index, weight, size)
        parts = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
        pair.append(torch.sparse_csr_tensor(*parts, csr.shape, check_invariants=False))

    def forward(x: Tensor, _: Tensor) -> Tensor:
        sums = _Product.apply(*pair, x)
        if work.name == "GIN":
            return conv.nn(sums)
        if work.name == "GCN":
            return torch.addmm(conv.bias, sums, conv.lin.weight.t())
        linear, root = (m for m in conv.children() if hasattr(m, "weight"))
        return linear(sums) + root(x)

    return work.step(forward, edges)


class DGL:
    """DGL in a process of its own, which times its own steps."""

    def __init__(self, python: str) -> None:
        self._process = subprocess.Popen(
            [
                python,
                Path(__file__).with_name("dgl_worker.py"),
                str(torch.get_num_threads()),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"DGLBACKEND": "pytorch"},
        )
        atexit.register(self._process.kill)
        self.version, self.convs = json.loads(self._process.stdout.readline())

    def _ask(self, *job: object) -> float:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(job), file=self._process.stdin, flush=True)
        milliseconds = Elsewhere(self._process.stdout.readline())
        # Its idle threads would go on spinning through the next contender's turn.
        self._process.send_signal(signal.SIGSTOP)
        return milliseconds

    def step(self, work: Workload) -> Callable[[], float]:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, work.edge_index.int().numpy())
            self._ask(file.name, work.num_nodes, work.name, work.x.size(1))
        return self._ask
