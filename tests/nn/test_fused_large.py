"""Fused convs on graphs that take the paths for many rows or many edges."""

import pytest
import torch
from fused_convs import (
    against_float64,
    appnp,
    assert_close_in_low_precision,
    assert_close_overall,
    every_conv,
    make_layer,
    random,
)
from helpers import activate, assert_equals_bare, make_edges, output_and_gradients
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    SAGEConv,
    TransformerConv,
)

from torch_bls import BLSConv
from torch_bls.nn import inference

TALL = 2**13 + 2**11 + 7  # rows: two blocks and a rest
CONVS = {
    "sage": lambda a, b: SAGEConv(a, b),
    "gcn": lambda a, b: GCNConv(a, b),
    "gin": lambda a, b: GINConv(
        torch.nn.Sequential(
            torch.nn.Linear(a, b), torch.nn.Tanh(), torch.nn.Linear(b, b)
        ),
        0.3,
    ),
    "gat": lambda a, b: GATConv(a, b // 2, heads=2),
    "gatv2": lambda a, b: GATv2Conv(a, b),
}
each_conv = pytest.mark.parametrize("name", CONVS)


@every_conv
def test_a_dense_graph(device, conv):
    """Large enough for the kernels to work in blocks."""
    edge_index = make_edges(2100, count=80_000, device=device)
    options = {"heads": 11} if conv in (GATConv, GATv2Conv, TransformerConv) else {}
    width = 5 if conv is appnp else 70
    layer = make_layer(conv, device, width, **options)
    assert_equals_bare(layer, random(2100, width, device=device), edge_index)


@each_conv
@pytest.mark.parametrize(("width", "needs_grad"), [(20, True), (20, False), (50, True)])
def test_many_rows(device, name, width, needs_grad):
    layer = activate(BLSConv(CONVS[name](width, 24), 0.5)).to(device)
    x = torch.randn(TALL, width, device=device, requires_grad=needs_grad)
    edge_index = make_edges(TALL, count=3 * TALL, device=device)
    assert_close_overall(*against_float64(layer, x, edge_index), 1e-3)


@each_conv
@pytest.mark.parametrize("mode", [torch.bfloat16, torch.float16, "autocast"])
def test_many_rows_in_low_precision(device, name, mode):
    dtype = torch.float32 if mode == "autocast" else mode
    layer = activate(BLSConv(CONVS[name](20, 24), 0.5)).to(device, dtype)
    layer.conv.negative_slope = 0.9  # Rounding flips scores across a sharp kink.
    x = torch.randn(TALL, 20, device=device, dtype=dtype, requires_grad=True)
    edge_index = make_edges(TALL, count=3 * TALL, device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
        actual, wanted = against_float64(layer, x, edge_index)
        assert actual[0].dtype == layer.conv(x, edge_index).dtype
    assert_close_in_low_precision(actual, wanted)


@each_conv
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_of_features_that_are_halves_already(device, name, dtype):
    layer = BLSConv(CONVS[name](6, 6), 1).to(device)
    layer.conv.negative_slope = 0.9
    x = torch.randn(30, 6, device=device, dtype=dtype, requires_grad=True)
    edge_index = make_edges(30, device=device)
    with torch.autocast(device.type, dtype):
        actual, exact = against_float64(layer, x, edge_index)
        assert_close(actual[0], layer.conv(x, edge_index), rtol=0.05, atol=0.05)
    assert_close_in_low_precision(actual, exact)


@each_conv
def test_a_gradient_penalty_on_many_rows(device, name):
    layer = BLSConv(CONVS[name](4, 4), 1).to(device, torch.float64)
    x, edge_index = (
        random(TALL, 4, device=device),
        make_edges(TALL, count=TALL, device=device),
    )

    def penalty(conv):
        return output_and_gradients(
            lambda: torch.autograd.grad(
                conv(x, edge_index).square().sum(), x, create_graph=True
            ),
            [x, *layer.conv.parameters()],
        )

    assert_close(penalty(layer), penalty(layer.conv))


def hook(linear):
    linear.register_forward_hook(lambda module, args, out: out.tanh())


def subclass(linear):
    class Shifted(type(linear)):
        def forward(self, x):
            return super().forward(x + 1)

    linear.__class__ = Shifted


def parametrise(linear):
    weight_norm(linear).parametrizations.weight.original0.data *= 3


@each_conv
@pytest.mark.parametrize("change", [hook, subclass, parametrise])
def test_a_changed_linear_layer_takes_effect(device, name, change):
    x, edge_index = torch.randn(TALL, 6, device=device), make_edges(TALL, device=device)
    conv = CONVS[name](6, 6).to(device)
    layer = BLSConv(conv, 1)
    for linear in [m for m in conv.modules() if type(m).__name__ == "Linear"]:
        before = layer(x, edge_index)
        change(linear)
        assert layer.why_not_fused(x, edge_index) is None
        assert_close(layer(x, edge_index), conv(x, edge_index), rtol=1e-4, atol=1e-4)
        assert not torch.allclose(layer(x, edge_index), before, rtol=0, atol=1e-4)


@every_conv
def test_the_output_may_be_changed_in_place(device, conv):
    layer, edge_index = make_layer(conv, device), make_edges(20, device=device)
    x = random(20, 5, device=device)
    grads = [
        torch.autograd.grad(relu(layer(x, edge_index)).sum(), x)
        for relu in (torch.relu, torch.relu_)
    ]
    assert_close(*grads)


@pytest.mark.parametrize("conv", [GATConv, GATv2Conv, TransformerConv])
def test_attention_saves_nothing_for_each_edge(device, conv):
    layer, sizes = make_layer(conv, device, heads=2, dropout=0.2), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()), id
    ):
        layer(random(20, 5, device=device), make_edges(20, count=2000, device=device))
    assert 0 < max(sizes) <= 20 * 12


@pytest.mark.parametrize("name", ["sage", "gcn"])
def test_a_whole_graph_is_scored_without_subgraphs(monkeypatch, name):
    monkeypatch.setattr(inference, "sample_subgraph", None)
    layer, seen = activate(BLSConv(CONVS[name](20, 24), 0.5)), []
    x, edge_index = torch.randn(TALL, 20), make_edges(TALL, count=3 * TALL)
    steps = [layer, lambda rows: seen.append(len(rows)) or rows.relu()]
    scores = inference.layerwise(steps, x, edge_index, chunk_size=1000)
    kept = edge_index[:, layer.select(x, edge_index)]
    assert_close(scores, layer.conv(x, kept).relu(), rtol=1e-4, atol=1e-4)
    assert max(seen) < sum(seen) == TALL
