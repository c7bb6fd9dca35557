"""What only shows after many steps, or with several threads."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import activate, make_edges
from torch.testing import assert_close
from torch_geometric.nn import ChebConv

from torch_bls import BLSConv, BLSNet, MetaReweighter

STATM = Path("/proc/self/statm")


def in_use():
    """Live tensors, and resident megabytes."""
    gc.collect()
    tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
    return tensors, int(STATM.read_text().split()[1]) * 4096 / 1e6


@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's count of memory")
def test_a_thousand_new_graphs_leave_memory_flat(device):
    model = BLSNet(4, 8, 1, "gat", num_relations=2).to(device)
    reweighter, optimizer = MetaReweighter(model), torch.optim.SGD(model.parameters())

    def train(steps):
        for _ in range(steps):
            edges = make_edges(300, count=8000, device=device)  # 130 kB, and its CSRs
            x, y = torch.randn(300, 4, device=device), edges[0, :300] % 2
            nodes = torch.arange(300, device=device)
            optimizer.zero_grad()
            logits = model(x, edges, edges[1] % 2)
            reweighter(logits, y, nodes, nodes[:60], n_id=nodes).backward()
            optimizer.step()
        return in_use()

    (tensors, megabytes), (tensors_after, megabytes_after) = train(50), train(1000)
    assert tensors_after <= tensors
    assert megabytes_after < megabytes + 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: BLSNet(8, 16, conv="gat"),
        lambda: BLSNet(8, 16, conv="gcn").eval().inference,
        lambda: BLSConv(ChebConv(8, 4, K=2)),
    ],
    ids=["fused", "layer by layer", "general"],
)
def test_two_threads_share_a_model_and_a_graph(device, make):
    run = make()
    activate(getattr(run, "__self__", run)).to(device).eval()
    graphs = [make_edges(200, count=3000, device=device) for _ in range(5)]
    inputs = [(torch.randn(200, 8, device=device), graphs[i % 5]) for i in range(60)]

    @torch.inference_mode()
    def score(pair):
        return run(*pair)

    with ThreadPoolExecutor(2) as pool:  # first, so that they race to build the graphs
        together = list(pool.map(score, inputs))
    assert_close(together, [score((x, edges.clone())) for x, edges in inputs])
