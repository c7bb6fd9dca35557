import pytest
import torch
import torch_geometric.nn as pyg
from helpers import activate, make_edges, output_and_gradients
from torch.nn import Linear
from torch.testing import assert_close

from torch_bls import BLSConv, BLSNet
from torch_bls.nn import GraphLayer, layerwise
from torch_bls.nn.graph_layer import ONE_HOP

PNA = ["mean", "max"], ["amplification"], torch.tensor([1, 4, 5])
CONVS = [
    (lambda: pyg.SAGEConv(4, 4), None),
    (lambda: pyg.SAGEConv(4, 4, aggr="max"), None),
    (lambda: pyg.GraphConv(4, 4), "edge_weight"),
    (lambda: pyg.GINConv(Linear(4, 4)), None),
    (lambda: pyg.GINEConv(Linear(4, 4)), "edge_attr"),
    (lambda: pyg.RGCNConv(4, 4, 2), "edge_type"),
    (lambda: pyg.GATConv(4, 2, heads=2, residual=True), None),
    (lambda: pyg.GATConv(4, 4, edge_dim=4), "edge_attr"),
    (lambda: pyg.GATv2Conv(4, 4), None),
    (lambda: pyg.GATv2Conv(4, 4, share_weights=True), None),
    (lambda: pyg.TransformerConv(4, 4, beta=True), None),
    (lambda: pyg.AGNNConv(), None),
    (lambda: pyg.GCNConv(4, 4), None),
    (lambda: pyg.GCNConv(4, 4, improved=True), None),
    (lambda: pyg.GCNConv(4, 4, improved=True), "edge_weight"),
    (lambda: pyg.GCNConv(4, 4, add_self_loops=False), None),
    (lambda: pyg.GCNConv(4, 4, normalize=False), "edge_weight"),
    (lambda: pyg.ResGatedGraphConv(4, 4), None),
    (lambda: pyg.EdgeConv(Linear(8, 4)), None),
    (lambda: pyg.NNConv(4, 4, Linear(4, 16)), "edge_attr"),
    (lambda: pyg.GENConv(4, 4, norm="layer"), None),
    (lambda: pyg.PNAConv(4, 4, *PNA), None),
]


def inputs(device, name=None, targets=40):
    edge_index = make_edges(40, targets, count=90, device=device)
    count = edge_index.size(1)
    values = {
        "edge_weight": torch.rand(count).double(),
        "edge_attr": torch.randn(count, 4).double(),
        "edge_type": torch.randint(2, (count,)),
    }
    per_edge = {} if name is None else {name: values[name].to(device)}
    return torch.randn(40, 4, device=device).double(), edge_index, per_edge


def selecting(conv):
    return activate(BLSConv(conv, classifier=Linear(4, 1)))


def test_every_listed_conv_is_tested():
    assert {type(make()) for make, _ in CONVS} == set(ONE_HOP)


@pytest.mark.parametrize(("make", "name"), CONVS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_equals_the_full_batch(device, make, name, wrapped):
    x, edge_index, per_edge = inputs(device, name)
    convs = [selecting(make()) if wrapped else make() for _ in "ab"]
    first, a, b, head = (
        m.to(device).double() for m in (Linear(4, 4), *convs, Linear(4, 2))
    )
    hidden = a(first(x), edge_index, **per_edge).tanh()
    expected = head(b(hidden, edge_index, **per_edge))
    steps = [first, a, torch.tanh, b, head]
    assert_close(layerwise(steps, x, edge_index, per_edge, chunk_size=25), expected)


@pytest.mark.parametrize("has_hub", [False, True])
def test_two_hops_cost_a_bounded_multiple_of_the_graph(device, has_hub):
    edge_index = make_edges(3000, count=6000, device=device)
    if has_hub:  # Half of the edges end in it, and it reaches every chunk.
        edge_index[1, :3000], edge_index[0, 3000:4000] = 7, 7
    x = torch.randn(3000, 4, device=device).double()
    conv, sizes = selecting(pyg.GCNConv(4, 4)).to(x), []
    expected = conv(x, edge_index)
    conv.register_forward_pre_hook(lambda _, args: sizes.append(args[1].size(1)))
    assert_close(layerwise([conv], x, edge_index, chunk_size=10), expected)
    assert len(sizes) == 1 if has_hub else len(sizes) >= 32
    assert sum(sizes) < 4 * edge_index.size(1)


@pytest.mark.parametrize(("make", "name"), [*CONVS, (lambda: pyg.APPNP(2, 0.1), None)])
def test_num_targets_gives_the_first_rows(device, make, name):
    x, edge_index, per_edge = inputs(device, name, targets=12)
    layer = selecting(make()).to(device).double()
    leaves = [x.requires_grad_(), *layer.conv.parameters()]
    assert_close(
        output_and_gradients(
            lambda: layer(x, edge_index, num_targets=12, **per_edge), leaves
        ),
        output_and_gradients(lambda: layer(x, edge_index, **per_edge)[:12], leaves),
    )


def test_num_targets_refuses_what_it_cannot_do(device):
    x, edge_index, _ = inputs(device)
    layer = BLSConv(pyg.SAGEConv(4, 4)).to(device).double()
    with pytest.raises(IndexError, match="out of range for 12 nodes"):
        layer(x, edge_index, num_targets=12)
    with pytest.raises(ValueError, match="between 0 and the number of nodes"):
        layer(x, edge_index, num_targets=41)
    with pytest.raises(ValueError, match="feature matrix"):
        layer((x, x), edge_index, num_targets=40)


@pytest.mark.parametrize("conv", ["sage", "gcn", "gat"])
def test_a_network_is_scored_without_dropout_and_keeps_its_mode(device, conv):
    x, edge_index, per_edge = inputs("cpu", "edge_type")
    model = activate(BLSNet(4, 8, conv=conv, num_relations=2, dropout=0.5)).double()
    expected = model.eval()(x, edge_index, **per_edge)
    assert_close(
        model.train().to(device).inference(x, edge_index, **per_edge), expected
    )
    assert all(module.training for module in model.modules())


def test_no_chunk_holds_more_than_its_size_and_one_row():
    edge_index, seen = make_edges(500, count=3000), []

    def watch(x, edges, num_targets):
        seen.append(num_targets + edges.size(1))
        return x

    layerwise([GraphLayer(watch)], torch.ones(500, 1), edge_index, chunk_size=100)
    assert sum(seen) == 500 + edge_index.size(1)
    assert max(seen) <= 100 + edge_index[1].bincount().max()


def test_a_conv_of_unknown_reach_needs_its_hops():
    x, edge_index, _ = inputs("cpu")
    conv = selecting(pyg.APPNP(2, 0.1)).double()
    with pytest.raises(TypeError, match="GraphLayer"):
        layerwise([conv], x, edge_index)
    actual = layerwise([GraphLayer(conv, hops=3)], x, edge_index, chunk_size=8)
    assert_close(actual, conv(x, edge_index))


@pytest.mark.parametrize("size", [0, 3])
def test_a_graph_without_edges(size):
    x, edge_index = torch.randn(size, 4), torch.empty(2, 0, dtype=torch.long)
    conv = pyg.SAGEConv(4, 2)
    assert_close(layerwise([conv], x, edge_index), conv(x, edge_index))


def test_per_edge_values_are_not_dropped_in_silence():
    x, edge_index, per_edge = inputs("cpu", "edge_weight")
    with pytest.raises(ValueError, match="None of the steps takes 'edge_weight'"):
        layerwise([pyg.SAGEConv(4, 4)], x, edge_index, per_edge)
    with pytest.raises(ValueError, match="one row for each edge"):
        layerwise([pyg.GCNConv(4, 4)], x, edge_index, {"edge_weight": torch.ones(3)})
