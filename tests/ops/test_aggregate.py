import pytest
import torch
from helpers import make_edges
from kernel_cases import make_cases, make_neighbors
from torch.autograd import gradcheck, gradgradcheck

from torch_bls.ops import graph as adapter
from torch_bls.ops.aggregate import aggregate

OPTIONS = {"fast_mode": True, "nondet_tol": 1e-10}


@pytest.mark.parametrize("name", ["sum", "weighted", "scalar", "additive", "dot"])
def test_first_and_second_derivatives(device, name):
    neighbors = make_neighbors(device, [3, 0, 9, 5], 6)
    function, _, inputs = make_cases(neighbors, torch.float64, 2, 3)[name]
    assert gradcheck(function, inputs, **OPTIONS)
    assert gradgradcheck(function, inputs, **OPTIONS)


@pytest.mark.parametrize("learnt_scales", [False, True])
def test_derivatives_of_the_scales(device, learnt_scales):
    neighbors = make_neighbors(device, [3, 0, 9, 5], 4)
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=learnt)
        for shape, learnt in (((4, 3), True), (4, learnt_scales), (1, True))
    ]

    def function(x, scale, own):
        return aggregate(neighbors, x, None, scale, scale, own_scale=own)

    assert gradcheck(function, inputs, **OPTIONS)
    assert gradgradcheck(function, inputs, **OPTIONS)


def test_compiled_code_shares_the_graph_and_survives_its_eviction(device, compiler):
    edge_index = make_edges(9, device=device)
    x = torch.randn(9, 2, device=device, requires_grad=True)

    def run(x, edge_index):
        return aggregate(adapter.Neighbors(adapter.graph_of(edge_index, 9, 9, True)), x)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    compiled(x, edge_index).sum().backward()
    with torch.profiler.profile() as profile:
        out = compiled(x, edge_index)
    names = {event.name for event in profile.events()}
    assert "torch_bls::aggregate" in names
    assert not names & {"aten::clone", "torch_bls::compress"}
    for count in range(20):
        adapter.graph_of(edge_index[:, :count], 9, 9, True)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], x.grad)
