"""Each fused conv, with each option, against PyG's own on the kept edges."""

import copy
from unittest import mock

import pytest
import torch
from helpers import activate, assert_equals_bare, make_edges, output_and_gradients
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn import (
    APPNP,
    MLP,
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    ResGatedGraphConv,
    RGCNConv,
    SAGEConv,
    TransformerConv,
)
from torch_geometric.utils import coalesce

from torch_bls import BLSConv
from torch_bls.nn.conv_call import ConvCall

N, F = 20, 5
BACK = {"flow": "target_to_source"}


class Doubled(SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def gin(width, out, **options):
    width = width if isinstance(width, int) else width[0]
    return GINConv(MLP([width, 7, out], norm=None, act="tanh"), **options)


def appnp(width, out, **options):
    return APPNP(3, 0.2, **options)


ATTENTION = [
    {},
    BACK,
    {"heads": 3},
    {"heads": 2, "concat": False, "residual": True},
    {"add_self_loops": False, "negative_slope": -0.5, "bias": False},
    {"aggr": "mean"},
    {"edge_dim": 3},
]
NORMALIZED = [
    {},
    BACK,
    {"add_self_loops": False},
    {"normalize": False},
    {"aggr": "mean"},
]
FUSED = {
    SAGEConv: [
        {},
        BACK,
        {"aggr": "sum", "normalize": True},
        {"root_weight": False, "bias": False},
        {"project": True},
    ],
    GraphConv: [{}, BACK, {"aggr": "mean", "bias": False}],
    gin: [{}, BACK, {"eps": 0.3, "train_eps": True}, {"aggr": "mean"}],
    GCNConv: [*NORMALIZED, {"improved": True, "bias": False}, {"cached": True}],
    appnp: NORMALIZED,
    GATConv: ATTENTION,
    GATv2Conv: [*ATTENTION, {"share_weights": True}],
    TransformerConv: [
        {},
        BACK,
        {"heads": 3, "beta": True},
        {"heads": 2, "concat": False, "root_weight": False},
    ],
}
CASES = [(conv, options) for conv, listed in FUSED.items() for options in listed]
IDS = [f"{conv.__name__}{options}" for conv, options in CASES]
every_conv = pytest.mark.parametrize("conv", FUSED, ids=lambda conv: conv.__name__)


@pytest.fixture
def general_path():
    with mock.patch.object(
        ConvCall, "run", autospec=True, side_effect=ConvCall.run
    ) as run:
        yield run


def random(*shape, device, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, device=device, requires_grad=True)


def make_layer(conv, device, width=F, rho=0.5, dtype=torch.float64, **options):
    inner = conv(width, 6, **options)
    for parameter in inner.parameters():  # Biases start at zero, which hides faults.
        torch.nn.init.uniform_(parameter, -1, 1)
    layer = BLSConv(inner, rho).to(device, dtype)
    if conv is appnp:  # lazy
        layer.select(
            torch.zeros(1, F, device=device), torch.zeros(2, 0, device=device).long()
        )
    return activate(layer)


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


@every_conv
@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_low_precision(device, conv, mode):
    dtype = torch.float32 if mode == "autocast" else torch.bfloat16
    layer = make_layer(conv, device, dtype=dtype)
    x, edge_index = (
        random(N, F, device=device, dtype=dtype),
        make_edges(N, device=device),
    )
    mask = layer.select(x, edge_index)
    with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
        assert torch.equal(layer.select(x, edge_index), mask)
        out, wanted = layer(x, edge_index), layer.conv(x, edge_index[:, mask])
    assert_close(out, wanted, rtol=0.05, atol=0.1)
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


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


@every_conv
def test_a_dense_graph(device, conv):
    """Large enough for the kernels to reorder rows and to scatter."""
    edge_index = make_edges(2100, count=80_000, device=device)
    options = {"heads": 11} if conv in (GATConv, GATv2Conv, TransformerConv) else {}
    width = F if conv is appnp else 70
    layer = make_layer(conv, device, width, **options)
    assert_equals_bare(layer, random(2100, width, device=device), edge_index)
