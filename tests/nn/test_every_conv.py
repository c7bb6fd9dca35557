"""Each conv that PyG exports equals itself on the kept edges, or is refused."""

import copy
import inspect

import pytest
import torch
from helpers import activate, make_edges, output_and_gradients
from torch.nn import Linear
from torch.testing import assert_close
from torch_geometric.nn import GCNConv, MessagePassing
from torch_geometric.nn import conv as convs

from torch_bls import BLSConv

N, F = 20, 4
REFUSED = {
    "MessagePassing", "AntiSymmetricConv", "CuGraphGATConv", "CuGraphRGCNConv",
    "CuGraphSAGEConv", "DirGNNConv", "DynamicEdgeConv", "FusedGATConv", "GPSConv",
    "GravNetConv", "HANConv", "HGTConv", "HeteroConv", "HypergraphConv", "MeshCNNConv",
    "SignedConv", "WLConv", "XConv",
}  # fmt: skip
OPTIONS = {
    "in_channels": F, "out_channels": F, "channels": F, "K": 2, "alpha": 0.2,
    "num_layers": 2, "num_relations": 3, "dim": 3, "kernel_size": 2, "filter_size": 2,
    "aggregators": ["mean", "max"], "scalers": ["attenuation"], "edge_dim": 3,
    "deg": torch.tensor([0, 3, 5]), "hidden_channels": 5, "num_node_types": 2,
    "num_edge_types": 3, "edge_type_emb_dim": 2, "edge_attr_emb_dim": 2, "cached": True,
}  # fmt: skip
NETWORKS = {
    "GINConv": lambda: {"nn": Linear(F, F)},
    "GINEConv": lambda: {"nn": Linear(F, F)},
    "EdgeConv": lambda: {"nn": Linear(2 * F, F)},
    "NNConv": lambda: {"nn": Linear(3, F * F)},
    "GeneralConv": lambda: {"in_edge_channels": 3},
    "PointGNNConv": lambda: {
        "mlp_h": Linear(F, 3), "mlp_f": Linear(F + 3, F), "mlp_g": Linear(F, F)
    },
    "RGATConv": lambda: {"attention_mode": "multiplicative-self-attention"},
    "EGConv": lambda: {"num_heads": 2, "num_bases": 2},
    "FAConv": lambda: {"normalize": False},
    "GCN2Conv": lambda: {"theta": 0.5, "layer": 1},
}  # fmt: skip


def construct(name):
    cls = getattr(convs, name)
    wanted = inspect.signature(cls.__init__).parameters
    options = {key: value for key, value in OPTIONS.items() if key in wanted}
    return cls(**options | NETWORKS.get(name, dict)())


def make_inputs(name, edge_index):
    size, device = edge_index.size(1), edge_index.device
    shapes = {
        "x": (N, 2, F) if name == "DNAConv" else (N, F),
        "x_0": (N, F),
        "pos": (N, 3),
    }
    shapes |= {"normal": (N, 3), "edge_weight": (size,), "edge_attr": (size, 3)}
    inputs = {
        key: torch.rand(shape, dtype=torch.float64, device=device)
        for key, shape in shapes.items()
    }
    inputs["x"].requires_grad_()
    inputs["edge_type"] = torch.randint(3, (size,), device=device)
    inputs["node_type"] = torch.randint(2, (N,), device=device)
    return inputs | {"edge_index": edge_index}


@pytest.fixture
def float64():  # Some convs create float tensors of their own.
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", convs.__all__)
def test_conv(device, float64, name):
    if name in REFUSED:
        cls = getattr(convs, name)
        conv = cls.__new__(cls)  # Several need packages that a refusal does not.
        torch.nn.Module.__init__(conv)
        with pytest.raises(TypeError, match=rf"cannot wrap {name}, .+ unwrapped"):
            BLSConv(conv)
        return
    try:
        layer = BLSConv(construct(name)).to(device).eval()
        edge_index = torch.unique(make_edges(N, device=device), dim=1).flip(1)
        inputs = make_inputs(name, edge_index)
        parameters = inspect.signature(layer.conv.forward).parameters
        inputs = {key: inputs.get(key, p.default) for key, p in parameters.items()}
        copy.deepcopy(layer.conv)(**inputs)
    except ImportError as error:
        pytest.skip(str(error))
    layer(**inputs)  # sizes what is lazy, and would fill a cache with every edge

    mask = activate(layer).select(inputs["x"], edge_index)
    assert 0.5 <= mask.double().mean() < 0.7
    kept = {
        key: inputs[key][mask]
        for key in ("edge_weight", "edge_attr", "edge_type")
        if key in inputs
    }
    kept = inputs | kept | {"edge_index": edge_index[:, mask]}
    bare = copy.deepcopy(layer.conv)
    wanted = output_and_gradients(
        lambda: bare(**kept), [inputs["x"], *bare.parameters()]
    )
    leaves = [inputs["x"], *layer.conv.parameters()]
    assert_close(output_and_gradients(lambda: layer(**inputs), leaves), wanted)
    assert_close(output_and_gradients(lambda: layer(*inputs.values()), leaves), wanted)


class Timed(MessagePassing):
    def forward(self, x, edge_index, age, bonus):
        return self.propagate(edge_index, x=x, age=age) + bonus

    def message(self, x_j, age):
        return x_j * age[:, None]


def test_a_users_conv_with_its_own_edge_argument(device):
    edge_index = make_edges(N, count=N - 8, device=device)  # as many edges as nodes
    x, age, bonus = (torch.rand(N, *shape, device=device) for shape in ([F], [], [1]))
    layer = BLSConv(Timed(), edge_args=["age"]).to(device)
    layer(x, edge_index, age, bonus)
    mask = activate(layer).select(x, edge_index)
    assert not mask.all()
    assert_close(
        layer(x, edge_index, age, bonus),
        Timed()(x, edge_index[:, mask], age[mask], bonus),
    )
    with pytest.raises(ValueError, match="no argument 'time'"):
        BLSConv(Timed(), edge_args=["time"])


def test_wrapping_twice_is_refused():
    with pytest.raises(TypeError, match="already"):
        BLSConv(BLSConv(GCNConv(F, F)))
