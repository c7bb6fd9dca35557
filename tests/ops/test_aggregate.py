import pytest
import torch
from helpers import make_edges
from torch.autograd import gradcheck, gradgradcheck

from torch_bls.ops.aggregate import additive_score, aggregate, dot_score, edge_softmax
from torch_bls.ops.graph import Graph, Neighbors, graph_of

E = 20 + 8 + 6  # edges, the extras of make_edges, and added loops
CASES = {
    "aggregate": (aggregate, [(6, 2, 3), (E, 2), (6,), (6,)]),
    "dot": (dot_score, [(6, 2, 3), (6, 2, 3)]),
    "score": (lambda *args: additive_score(*args, 0.2), [(6, 2, 3), (6, 2, 3), (2, 3)]),
    "softmax": (lambda *args: edge_softmax(*args, 0.2), [(6, 2), (6, 2), (E, 2)]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dense", [False, True])
def test_first_and_second_derivatives(device, monkeypatch, name, dense):
    monkeypatch.setattr(Graph, "is_dense", lambda _: dense and device.type == "cpu")
    graph = graph_of(make_edges(6, count=20, device=device), 6, 6, loops=True)
    neighbors = Neighbors(graph, torch.rand(E, device=device) < 0.7)
    function, shapes = CASES[name]
    inputs = [
        torch.randn(s, dtype=torch.float64, device=device).requires_grad_()
        for s in shapes
    ]
    options = {"fast_mode": True, "nondet_tol": 1e-10}
    assert gradcheck(lambda *args: function(neighbors, *args), inputs, **options)
    assert gradgradcheck(lambda *args: function(neighbors, *args), inputs, **options)
