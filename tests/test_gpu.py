"""What only a GPU can show: streams, graph capture, and no needless waiting."""

import contextlib
import warnings

import pytest
import torch
from helpers import activate, make_csr, make_edges
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv

from torch_bls import BLSConv, BLSNet, MetaReweighter, select_meta_set
from torch_bls.data import synthetic_fraud_graph
from torch_bls.ops import select_neighbors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextlib.contextmanager
def synchronisations():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [
        f"{w.filename}:{w.lineno}"
        for w in caught
        if "called a synchronizing" in str(w.message)
    ]


def test_selection_in_a_cuda_graph():
    rowptr, col = make_csr([3, 100, 5000, 0], 4, "cuda")
    prob = torch.rand(4, device="cuda")
    select_neighbors(rowptr, col, prob, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = select_neighbors(rowptr, col, prob, 0.5)
    prob.uniform_()
    graph.replay()
    assert torch.equal(
        mask.cpu(), select_neighbors(rowptr.cpu(), col.cpu(), prob.cpu(), 0.5)
    )


@pytest.mark.parametrize("inference", [False, True])
def test_selection_never_waits_on_a_known_graph(inference):
    with torch.inference_mode(inference):
        args = (
            *make_csr([3, 100, 5000, 0], 4, "cuda"),
            torch.rand(4, device="cuda"),
            0.5,
        )
        select_neighbors(*args)
        with synchronisations() as found:
            select_neighbors(*args)
    assert found == []


def test_selection_runs_on_the_current_stream():
    rowptr, col = make_csr([50] * 100, 100, "cuda")
    prob, late = torch.zeros(100, device="cuda"), torch.rand(100, device="cuda")
    wanted = select_neighbors(rowptr, col, late, 0.5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        mask = select_neighbors(rowptr, col, prob.copy_(late), 0.5)
    torch.cuda.synchronize()
    assert torch.equal(mask, wanted)


def test_a_graph_built_on_one_stream_serves_another():
    layer = activate(BLSConv(SAGEConv(8, 8), 0.5)).cuda()
    x, edge_index = torch.randn(30, 8, device="cuda"), make_edges(30, device="cuda")
    wanted = layer(x, edge_index.clone())
    torch.cuda.synchronize()
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            out = layer(x, edge_index)
        torch.cuda.synchronize()
        assert torch.equal(out, wanted)


@torch.no_grad()
def test_a_captured_layer_outlives_its_edges():
    layer = activate(BLSConv(SAGEConv(8, 8), 0.5)).cuda().eval()
    x, edge_index = torch.randn(30, 8, device="cuda"), make_edges(30, device="cuda")
    wanted, graph = layer(x, edge_index), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, edge_index)
    del edge_index
    litter = [torch.zeros(128, dtype=torch.int32, device="cuda") for _ in range(99)]
    graph.replay()
    del litter
    assert torch.equal(out, wanted)


def test_mixed_devices_are_refused():
    rowptr, col = make_csr([2], 1, "cuda")
    with pytest.raises(ValueError, match="one device"):
        select_neighbors(rowptr, col, torch.rand(1), 0.5)


@pytest.mark.parametrize("conv", [SAGEConv, GCNConv, GATConv, GATv2Conv])
def test_a_fused_layer_never_waits_on_a_known_graph(conv):
    layer = activate(BLSConv(conv(8, 8))).cuda()
    x, edge_index = torch.randn(30, 8, device="cuda"), make_edges(30, device="cuda")
    layer(x, edge_index)
    with synchronisations() as found:
        layer(x.requires_grad_(), edge_index).sum().backward()
    assert found == []


@pytest.mark.parametrize("rule", ["suspicion", "paper"])
def test_a_training_step_waits_once(rule):
    data = synthetic_fraud_graph(1000).cuda()
    edge_type = torch.randint(2, (data.num_edges,), device="cuda")
    model = BLSNet(16, num_relations=2).cuda()
    meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    reweighter = MetaReweighter(model, rule=rule)
    for _ in range(25):
        with synchronisations() as found:
            logits = model(data.x, data.edge_index, edge_type)
            reweighter(logits, data.y, data.train_mask, meta).backward()
    assert len(found) == 1, found  # to raise on logits that are not finite
