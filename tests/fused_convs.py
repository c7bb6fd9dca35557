"""The convs that are fused, with the options that they are tested with."""

import copy

import pytest
import torch
from helpers import activate
from torch_geometric.nn import (
    APPNP,
    MLP,
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    SAGEConv,
    TransformerConv,
)

from torch_bls import BLSConv

N, F = 20, 5
BACK = {"flow": "target_to_source"}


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
every_conv = pytest.mark.parametrize("conv", FUSED, ids=lambda conv: conv.__name__)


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


def assert_close_overall(actual, wanted, tolerance):
    """Sums over many rows are compared by their scale, not number by number."""
    for a, b in zip([actual[0], *actual[1]], [wanted[0], *wanted[1]], strict=True):
        assert (a.double() - b).norm() <= tolerance * (b.norm() + 1)


def against_float64(layer, x, edge_index):
    bare, exact = copy.deepcopy(layer.conv).double(), x.detach().double()
    kept = edge_index[:, layer.select(x, edge_index)]
    leaves = [exact.requires_grad_(x.requires_grad), *bare.parameters()]
    signal = torch.randn_like(bare(exact, kept))
    results = []
    for out, inputs in (
        (layer(x, edge_index), [x, *layer.conv.parameters()]),
        (bare(exact, kept), leaves),
    ):
        inputs = [leaf for leaf in inputs if leaf.requires_grad]
        results.append((out, torch.autograd.grad(out, inputs, signal.to(out.dtype))))
    return results


def assert_close_in_low_precision(actual, wanted):
    # Some gradients nearly cancel, and are accurate only beside the others.
    joined = [
        (out, [of_x, torch.cat([out.new_zeros(0), *map(torch.flatten, others)])])
        for out, (of_x, *others) in (actual, wanted)
    ]
    assert_close_overall(*joined, 0.02)
