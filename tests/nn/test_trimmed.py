"""Fused layers on a mini-batch, where most rows have no edges and get no gradient."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GCNConv, GINConv, GraphConv, SAGEConv

from torch_bls import BLSConv
from torch_bls.ops.graph import declare_sorted, graph_of

NODES, REACHED, SEEDS, WIDTH = 2500, 700, 130, 9
CONVS = {
    "sage": lambda: SAGEConv(WIDTH, 20),
    "narrowing sage": lambda: SAGEConv(WIDTH, 2),
    "projecting sage": lambda: SAGEConv(WIDTH, 20, project=True),
    "sage without root": lambda: SAGEConv(WIDTH, 20, root_weight=False, bias=False),
    "graph conv": lambda: GraphConv(WIDTH, 20),
    "gin": lambda: GINConv(torch.nn.Linear(WIDTH, 20), eps=0.5),
    "gcn": lambda: GCNConv(WIDTH, 20),
    "gcn without loops": lambda: GCNConv(WIDTH, 20, add_self_loops=False),
    "gat": lambda: GATConv(WIDTH, 20),
    "gat with options": lambda: GATConv(
        WIDTH, 20, concat=False, add_self_loops=False, residual=True, aggr="mean"
    ),
}


def sampled_edges(count=3000):
    targets = torch.randint(REACHED, (count,)).sort().values
    return declare_sorted(torch.stack([torch.randint(NODES, (count,)), targets]))


@pytest.mark.parametrize("name", CONVS)
@pytest.mark.parametrize("form", ["all rows", "num_targets", "pair"])
@pytest.mark.parametrize("used", [0, SEEDS, 1000], ids="{} rows with a gradient".format)
def test_values_and_gradients_equal_pygs(name, form, used):
    if form == "pair" and name.startswith(("gcn", "gat")):
        form = "constant input"
    layer, edges = BLSConv(CONVS[name](), 0.5), sampled_edges()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    layer.supervised.fill_(True)
    bare = copy.deepcopy(layer.conv).double()
    xs = [torch.randn(NODES, WIDTH) for _ in range(1 + (form == "pair"))]
    count = 1000 if form == "num_targets" else None
    grad = torch.randn(used, layer(xs[0], edges).size(1))
    kept = edges[:, layer.select(tuple(xs) if form == "pair" else xs[0], edges)]
    assert 0 < kept.size(1) < edges.size(1)

    def results(conv, run, dtype):
        inputs = [x.to(dtype).requires_grad_(form != "constant input") for x in xs]
        out = run(tuple(inputs) if form == "pair" else inputs[0])
        leaves = [t for t in (*inputs, *conv.parameters()) if t.requires_grad]
        grads = torch.autograd.grad(
            out[:used], leaves, grad.to(dtype), materialize_grads=True
        )
        return [tensor.float() for tensor in (out, *grads)]

    found = results(
        layer.conv, lambda x: layer(x, edges, num_targets=count), torch.float
    )
    wanted = results(bare, lambda x: bare(x, kept)[:count], torch.double)
    assert_close(found, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("name", ["sage", "narrowing sage", "projecting sage"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_close_to_float32(name, autocast):
    layer, edges = BLSConv(CONVS[name](), 1), sampled_edges()
    x = torch.randn(NODES, WIDTH).bfloat16().float()
    bare = copy.deepcopy(layer.conv)

    def results(conv, x):
        with torch.autocast("cpu", enabled=autocast and conv is layer):
            out = conv(x.requires_grad_(), edges)
        leaves = [x, *getattr(conv, "conv", conv).parameters()]
        return out, *torch.autograd.grad(out[:SEEDS].square().sum(), leaves)

    dtype = torch.float32 if autocast else torch.bfloat16
    found = results(layer.to(dtype), x.to(dtype, copy=True))
    assert found[0].dtype == torch.bfloat16
    for ours, theirs in zip(found, results(bare, x), strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("name", ["sage", "projecting sage", "gat"])
def test_second_derivatives_equal_pygs(name):
    layer, edges = BLSConv(CONVS[name](), 1).double(), sampled_edges()
    x = torch.randn(NODES, WIDTH, dtype=torch.double, requires_grad=True)

    def curvature(run):
        loss = run(x, edges)[:SEEDS].sin().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.conv.parameters()])

    assert_close(curvature(layer), curvature(layer.conv))


@pytest.mark.parametrize(
    ("targets", "reached"), [([], 0), ([0], 1), ([3, 1], 4), ([5], 6)]
)
def test_a_graph_knows_its_last_target(targets, reached):
    edges = torch.tensor([[2] * len(targets), targets], dtype=torch.long)
    assert graph_of(edges, 6, 6, True).num_reached() == reached
