"""Each fused conv, with each option, against PyG's own on the kept edges."""

import copy
import re
from unittest import mock

import pytest
import torch
from fused_convs import (
    BACK,
    FUSED,
    F,
    N,
    against_float64,
    appnp,
    assert_close_in_low_precision,
    every_conv,
    gin,
    make_layer,
    random,
)
from helpers import assert_equals_bare, make_edges, output_and_gradients
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    GraphConv,
    ResGatedGraphConv,
    RGCNConv,
    SAGEConv,
    TransformerConv,
)
from torch_geometric.utils import coalesce

from torch_bls.nn.conv_call import ConvCall


class Doubled(SAGEConv):
    def message(self, x_j):
        return 2 * x_j


CASES = [(conv, options) for conv, listed in FUSED.items() for options in listed]
IDS = [f"{conv.__name__}{options}" for conv, options in CASES]


@pytest.fixture
def general_path():
    with mock.patch.object(
        ConvCall, "run", autospec=True, side_effect=ConvCall.run
    ) as run:
        yield run


@pytest.mark.parametrize(("conv", "options"), CASES, ids=IDS)
@pytest.mark.parametrize("rho", [0.5, 1])
def test_options(device, general_path, conv, options, rho):
    layer = make_layer(conv, device, rho=rho, **options)
    x, edge_index = random(N, F, device=device), make_edges(N, device=device)
    mask = assert_equals_bare(layer, x, edge_index)
    assert mask.all() == (rho == 1)
    general_path.assert_not_called()


@pytest.mark.parametrize(
    ("conv", "options"),
    [case for case in CASES if case[0] in (GCNConv, GraphConv, appnp)],
)
def test_edge_weight(device, general_path, conv, options):
    # With two loops on one node, PyG's gradient belongs to no definite one of them.
    edge_index = coalesce(make_edges(N, device=device)).flip(1)
    weight = random(edge_index.size(1), device=device)
    layer = make_layer(conv, device, **options)
    assert_equals_bare(
        layer, random(N, F, device=device), edge_index, edge_weight=weight
    )
    general_path.assert_not_called()


@pytest.mark.parametrize(
    ("conv", "options", "is_fused"),
    [
        (GATConv, {"edge_dim": 3, "heads": 2}, True),
        (GATConv, {"edge_dim": 3, "add_self_loops": False}, True),
        (GATConv, {"edge_dim": 3, **BACK}, True),
        (GATConv, {}, True),
        (GATConv, {"edge_dim": 3, "fill_value": 0.5}, False),
        (GATv2Conv, {"edge_dim": 3}, False),
    ],
)
def test_edge_attr(device, general_path, conv, options, is_fused):
    edge_index = make_edges(N, device=device)
    attr = random(edge_index.size(1), 3, device=device)
    layer = make_layer(conv, device, **options)
    assert_equals_bare(layer, random(N, F, device=device), edge_index, edge_attr=attr)
    assert general_path.called != is_fused
    reason = layer.why_not_fused(random(N, F, device=device), edge_index, attr)
    assert (reason is None) == is_fused


@pytest.mark.parametrize(
    ("conv", "options", "name"),
    [
        (GATConv, {"edge_dim": 1}, "edge_attr"),
        (GATConv, {"edge_dim": 1, "add_self_loops": False}, "edge_attr"),
        (GCNConv, {}, "edge_weight"),
        (GraphConv, {}, "edge_weight"),
        (appnp, {}, "edge_weight"),
    ],
)
def test_nan_on_a_dropped_edge_reaches_nothing(device, conv, options, name):
    layer, x = make_layer(conv, device, **options), random(N, F, device=device)
    edge_index = coalesce(make_edges(N, device=device))
    values = random(edge_index.size(1), device=device).detach()
    values[~layer.select(x, edge_index)] = torch.nan
    assert_equals_bare(layer, x, edge_index, **{name: values.requires_grad_()})


@pytest.mark.parametrize("conv", [*FUSED, Doubled], ids=lambda conv: conv.__name__)
def test_the_order_of_edges_never_matters(device, conv):
    layer, edge_index = make_layer(conv, device), make_edges(N, device=device)
    layer.classifier.weight.data[:, 1:] = 0
    x = random(N, F, device=device).detach()
    x[:, 0] = x[:, 0].round()  # So there are two pseudo labels, and many ties.
    shuffled = edge_index[:, torch.randperm(edge_index.size(1))]
    assert not layer.select(x, edge_index).all()
    assert_close(layer(x, shuffled), layer(x, edge_index))


@pytest.mark.parametrize(
    ("conv", "options", "is_fused"),
    [
        (SAGEConv, {}, True),
        (GraphConv, {}, True),
        (gin, {}, True),
        (GATConv, {"add_self_loops": False, "residual": True, "heads": 2}, True),
        (GATv2Conv, {"add_self_loops": False, "residual": True}, True),
        (TransformerConv, {}, True),
        (GATConv, {}, False),
        (GATv2Conv, {}, False),
    ],
)
def test_bipartite(device, general_path, conv, options, is_fused):
    widths = (F, F) if conv is gin else (F, 3)
    x = random(N, widths[0], device=device), random(12, widths[1], device=device)
    layer = make_layer(conv, device, widths, **options)
    assert not assert_equals_bare(layer, x, make_edges(N, 12, device=device)).all()
    assert general_path.called != is_fused


@pytest.mark.parametrize(
    "options",
    [{}, BACK, {"num_bases": 2, "aggr": "sum"}, {"root_weight": False, "bias": False}],
)
def test_relations(device, general_path, options):
    edge_index = make_edges(N, device=device)
    layer = make_layer(RGCNConv, device, num_relations=3, **options)
    x, edge_type = random(N, F, device=device), torch.randint_like(edge_index[0], 3)
    assert_equals_bare(layer, x, edge_index, edge_type=edge_type)
    general_path.assert_not_called()


def test_bipartite_against_the_flow(device):
    x = random(N, F, device=device), random(12, F, device=device)
    layer = make_layer(SAGEConv, device, root_weight=False, **BACK)
    edge_index = coalesce(make_edges(N, 12, device=device))
    mask = layer.select(x, edge_index)
    kept, degree = edge_index[0, mask].bincount(), edge_index[0].bincount()
    assert torch.equal(kept, (degree + 1) // 2)


@pytest.mark.parametrize(
    "conv", [*FUSED, ResGatedGraphConv], ids=lambda conv: conv.__name__
)
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_input(device, general_path, conv, layout):
    source, target = coalesce(make_edges(N, device=device), sort_by_row=False)
    values = torch.rand(len(source), dtype=torch.float64, device=device)

    def adjacency(mask):
        index = torch.stack([target, source])[:, mask]
        return (
            torch.sparse_coo_tensor(index, values[mask], (N, N))
            .coalesce()
            .to_sparse(layout=layout)
        )

    layer, x = make_layer(conv, device), random(N, F, device=device)
    mask = layer.select(x, adjacency(source >= 0))
    assert torch.equal(mask, layer.select(x, torch.stack([source, target])))
    leaves = [x, *layer.conv.parameters()]
    actual = output_and_gradients(lambda: layer(x, adjacency(source >= 0)), leaves)
    assert_close(
        actual, output_and_gradients(lambda: layer.conv(x, adjacency(mask)), leaves)
    )
    assert general_path.called == (conv in (TransformerConv, ResGatedGraphConv))


@pytest.mark.parametrize(
    "conv", [*FUSED, ResGatedGraphConv, Doubled], ids=lambda conv: conv.__name__
)
@pytest.mark.parametrize("form", ["int32", "EdgeIndex", "transposed", "empty"])
def test_forms_of_edge_index(device, conv, form):
    edge_index = make_edges(N, device=device)
    forms = {
        "int32": edge_index.int(),
        "EdgeIndex": EdgeIndex(edge_index, sparse_size=(N, N)).sort_by("col")[0],
        "transposed": edge_index.t().contiguous().t(),
        "empty": edge_index[:, :0],
    }
    assert_equals_bare(
        make_layer(conv, device), random(N, F, device=device), forms[form]
    )


def with_hook(register, hook):
    def make(*channels):
        conv = SAGEConv(*channels)
        register(conv)(hook)
        return conv

    return make


def patched(*channels):
    conv = SAGEConv(*channels)
    conv.message = lambda x_j: -x_j
    return conv


@pytest.mark.parametrize(
    "conv",
    [
        Doubled,
        patched,
        lambda *channels: SAGEConv(*channels, aggr="max"),
        lambda *channels: SAGEConv(*channels, aggr=["mean", "sum"]),
        with_hook(lambda c: c.register_forward_hook, lambda m, i, out: out + 1),
        with_hook(lambda c: c.register_message_forward_hook, lambda m, i, out: out * 3),
        with_hook(
            lambda c: c.aggr_module.register_forward_hook, lambda m, i, out: -out
        ),
    ],
)
def test_what_fusing_would_miss_takes_the_general_path(device, general_path, conv):
    x, edge_index = random(N, F, device=device), make_edges(N, device=device)
    assert_equals_bare(make_layer(conv, device), x, edge_index)
    general_path.assert_called()
    reasons = "subclass|replaced|neither a sum|hook"
    assert re.search(reasons, make_layer(conv, device).why_not_fused(x, edge_index))


@every_conv
@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_low_precision(device, conv, mode):
    dtype = torch.float32 if mode == "autocast" else torch.bfloat16
    layer = make_layer(conv, device, dtype=dtype)
    layer.conv.negative_slope = 0.9  # Rounding flips scores across a sharp kink.
    x, edge_index = (
        random(N, F, device=device, dtype=dtype),
        make_edges(N, device=device),
    )
    mask = layer.select(x, edge_index)
    with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
        assert torch.equal(layer.select(x, edge_index), mask)
        actual, exact = against_float64(layer, x, edge_index)
        assert_close(actual[0], layer.conv(x, edge_index[:, mask]), rtol=0.05, atol=0.1)
    assert_close_in_low_precision(actual, exact)


@pytest.mark.parametrize("conv", [GATConv, GATv2Conv, TransformerConv])
def test_attention_dropout(device, general_path, conv):
    layer = make_layer(conv, device, dropout=0.4)
    x, edge_index = random(N, F, device=device), make_edges(N, device=device)
    mask = assert_equals_bare(layer.eval(), x, edge_index)
    general_path.assert_not_called()
    copies = torch.arange(3000, device=device)[:, None] * N
    many = x.detach().repeat(3000, 1)
    ours = layer.train()(many, (edge_index[:, None] + copies).flatten(1))
    theirs = layer.conv(many, (edge_index[:, None, mask] + copies).flatten(1))
    moments = [torch.std_mean(out.view(3000, N, -1), dim=0) for out in (ours, theirs)]
    assert_close(*moments, rtol=0.1, atol=0.03)


@every_conv
def test_gradient_penalty(device, conv):
    layer = make_layer(conv, device)
    x, edge_index = random(N, F, device=device), make_edges(N, device=device)
    bare, kept = copy.deepcopy(layer.conv), edge_index[:, layer.select(x, edge_index)]

    def slope(out):
        return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]

    actual = output_and_gradients(
        lambda: slope(layer(x, edge_index)), [x, *layer.conv.parameters()]
    )
    assert_close(
        actual,
        output_and_gradients(lambda: slope(bare(x, kept)), [x, *bare.parameters()]),
    )


@pytest.mark.parametrize(
    "conv", [*FUSED, ResGatedGraphConv], ids=lambda conv: conv.__name__
)
def test_compile(device, compiler, conv):
    layer = make_layer(conv, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for size, layer.rho in [(N, 0.5), (N + 3, 0.3)]:
        x, edge_index = (
            random(size, F, device=device),
            make_edges(size, count=7 * size, device=device),
        )
        assert_equals_bare(layer, x, edge_index, run=compiled)
