import copy
import io
import math
import pickle

import pytest
import torch
from helpers import activate, assert_equals_bare, make_edges
from torch.testing import assert_close
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import (
    GAT,
    GCN,
    GIN,
    MLP,
    ChebConv,
    DirGNNConv,
    GATConv,
    GCNConv,
    GraphSAGE,
    ResGatedGraphConv,
    RGCNConv,
    SAGEConv,
    Sequential,
    TransformerConv,
)

from torch_bls import BLSConv, BLSNet, pseudo_loss, wrap_convs
from torch_bls.nn import PseudoClassifier

N, F = 20, 4


@pytest.fixture
def graph(device):
    return torch.randn(N, F, device=device), make_edges(N, device=device)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("classes", [1, 3])
def test_selection_is_eq_4_and_5(device, graph, flow, classes):
    x, edge_index = graph
    classifier = MLP([F, 8, classes], norm=None)
    layer = activate(BLSConv(SAGEConv(F, 3, flow=flow), 0.3, classifier).to(device))
    p = classifier(x).sigmoid() if classes == 1 else classifier(x).softmax(dim=1)
    pairs = (
        (edge_index if flow == "source_to_target" else edge_index.flip(0)).t().tolist()
    )
    wanted = [e for e, (j, i) in enumerate(pairs) if i == j]
    for node in range(N):
        row = [e for e, (j, i) in enumerate(pairs) if i == node != j]
        gaps = {e: (p[pairs[e][0]] - p[node]).abs().sum().item() for e in row}
        nearest = sorted(gaps.values())[: math.ceil(3 * len(row) / 10)]
        wanted += [e for e in row if gaps[e] <= nearest[-1]]
    assert layer.select(x, edge_index).nonzero().flatten().tolist() == sorted(wanted)


def test_it_keeps_every_edge_until_supervised(device, graph):
    layer = BLSConv(GCNConv(F, 3), rho=0.5).to(device)
    assert layer.select(*graph).all()
    assert_close(layer(*graph), layer.conv(*graph))
    nodes = torch.arange(N, device=device)
    pseudo_loss(layer, nodes % 2, nodes).backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert not layer.select(*graph).all()

    restored = BLSConv(GCNConv(F, 3)).to(device)
    restored.load_state_dict(layer.state_dict())
    assert torch.equal(restored.select(*graph), layer.select(*graph))
    restored.reset_parameters()
    assert restored.select(*graph).all()


def test_rho_can_be_scheduled(device, graph):
    layer = activate(BLSConv(SAGEConv(F, 3)).to(device))
    counts = [int(layer.select(*graph).sum()) for layer.rho in (0.2, 0.6, 1)]
    assert counts[0] < counts[1] < counts[2] == graph[1].size(1)
    assert repr(layer) == "BLSConv(SAGEConv(4, 3, aggr=mean), rho=1)"
    with pytest.raises(ValueError, match="rho"):
        layer.rho = 0


def test_wrapping_draws_no_random_number():
    conv, state = SAGEConv(F, 3), torch.get_rng_state()
    BLSConv(conv)
    assert torch.equal(state, torch.get_rng_state())


def test_options_read_and_write_through(device, graph):
    layer = BLSConv(GCNConv(F, 3))
    assert (layer.in_channels, layer.out_channels, layer.aggr) == (F, 3, "add")
    layer.add_self_loops = False
    assert layer.conv.add_self_loops is False
    directed = DirGNNConv(BLSConv(SAGEConv(F, 3))).to(device)  # sets root_weight
    assert directed.conv_in.conv.root_weight is False
    assert directed(*graph).shape == (N, 3)


def test_a_message_hook_on_the_wrapper_fires(device, graph):
    layer, sizes = activate(BLSConv(SAGEConv(F, 3)).to(device)), []
    layer.register_message_forward_hook(lambda m, i, out: sizes.append(len(out)))
    layer(*graph)
    assert sizes == [layer.select(*graph).sum()]


@pytest.mark.parametrize("conv", [GATConv, TransformerConv])
def test_attention_weights(device, graph, conv):
    x, edge_index = graph
    layer = activate(BLSConv(conv(F, 3, heads=2)).to(device))
    kept = edge_index[:, layer.select(*graph)]
    actual = layer(x, edge_index, return_attention_weights=True)
    assert_close(actual, layer.conv(x, kept, return_attention_weights=True))


@pytest.mark.parametrize("conv", [SAGEConv, GCNConv, GATConv, ResGatedGraphConv])
def test_lazy_channels(device, graph, conv):
    layer = BLSConv(conv(-1, 3)).to(device)
    blank = copy.deepcopy(layer)
    blank.load_state_dict(layer.state_dict())
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    layer(*graph)
    nodes = torch.arange(N, device=device)
    pseudo_loss(layer, nodes % 2, nodes).backward()
    optimizer.step()
    assert layer.classifier.weight.any()
    assert_equals_bare(layer, *graph)
    blank.load_state_dict(layer.state_dict())
    assert_close(blank(*graph), layer(*graph))


def test_batches_of_features_on_one_graph(device, graph):
    layer = activate(BLSConv(GCNConv(F, 3)).to(device))
    assert not assert_equals_bare(
        layer, torch.randn(3, N, F, device=device), graph[1]
    ).all()


def test_layer_wise_inference_uses_the_trained_classifier(device, graph):
    x, edge_index = graph
    edge_index = edge_index[:, (edge_index[0] != edge_index[1]) & (edge_index[1] < 9)]
    layer = BLSConv(SAGEConv(F, 3), rho=0.5).to(device)
    layer(x, edge_index)
    pseudo_loss(layer, (x[:, 0] > 0).long(), torch.arange(N, device=device)).backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert_close(layer((x, x[:9]), edge_index), layer(x, edge_index)[:9])


def test_featureless_nodes_keep_every_edge_and_say_so(device, graph):
    edge_index = graph[1]
    layer = BLSConv(RGCNConv(N, 3, num_relations=2)).to(device)
    with pytest.warns(UserWarning, match="floating-point features"):
        out = layer(None, edge_index, edge_index[0] % 2)
    assert_close(out, layer.conv(None, edge_index, edge_index[0] % 2))


def test_inference_mode_then_training(device, graph):
    layer = activate(BLSConv(GATConv(F, 3)).to(device))
    with torch.inference_mode():
        out, fresh = layer(*graph), layer(graph[0], graph[1].clone())
    assert torch.equal(out, fresh)
    assert_equals_bare(layer, *graph)


def test_torch_func(device, graph):
    x, edge_index = graph
    layer = activate(BLSConv(GATConv(F, 3)).to(device))
    kept = edge_index[:, layer.select(*graph)]
    actual = torch.func.grad(lambda x: layer(x, edge_index).square().sum())(x)
    assert_close(
        actual, torch.func.grad(lambda x: layer.conv(x, kept).square().sum())(x)
    )


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copying_in_the_middle_of_a_step(device, graph, clone):
    model = activate(BLSNet(F, 8).to(device))
    out = model(*graph)
    assert torch.equal(clone(model)(*graph), out)


@pytest.mark.parametrize("conv", [SAGEConv, GCNConv, GATConv])
def test_gnn_explainer(device, graph, conv):
    layer = activate(BLSConv(conv(F, 2)).to(device))
    model = Sequential("x, edge_index", [(layer, "x, edge_index -> x")])
    config = {
        "mode": "multiclass_classification",
        "task_level": "node",
        "return_type": "raw",
    }
    explainer = Explainer(
        model, GNNExplainer(epochs=3), "model", config, edge_mask_type="object"
    )
    before, kept = model(*graph), layer.select(*graph)
    importance = explainer(*graph).edge_mask
    assert not importance[~kept].any()
    assert importance[kept & (graph[1][0] != graph[1][1])].all()
    assert_close(model(*graph), before)


@pytest.mark.parametrize("kind", [GraphSAGE, GAT, GCN, GIN])
def test_wrap_convs_keeps_weights_and_checkpoints(device, graph, kind):
    bare = kind(F, 8, 2, out_channels=2).to(device)
    model = wrap_convs(copy.deepcopy(bare), rho=0.3)
    assert [conv.rho for conv in model.convs] == [0.3, 0.3]
    assert_close(model(*graph), bare(*graph))

    file = io.BytesIO()
    torch.save(bare.state_dict(), file)
    file.seek(0)
    other = activate(wrap_convs(kind(F, 8, 2, out_channels=2).to(device)))
    other.load_state_dict(torch.load(file, weights_only=True))
    assert_close(other(*graph), bare(*graph))


@pytest.mark.parametrize("key", ["supervised", "rho"])
def test_an_incomplete_checkpoint_is_still_an_error(key):
    layer = BLSConv(GCNConv(F, 3))
    state = layer.state_dict()
    del state[key]
    with pytest.raises(RuntimeError, match=key):
        layer.load_state_dict(state)


def test_a_checkpoint_holds_rho_exactly(device, graph):
    layer = activate(BLSConv(GCNConv(F, 3), 0.07).to(device))
    restored = BLSConv(GCNConv(F, 3), 0.9).to(device)
    restored.load_state_dict(layer.state_dict())
    assert torch.equal(restored(*graph), layer(*graph))
    restored.load_state_dict(layer.bfloat16().state_dict())
    assert restored.rho == 0.07


def test_trim_to_layer(device):
    edge_index = torch.tensor(
        [[1, 2, 3, 4, 5, 6, 4, 5], [0, 0, 0, 1, 1, 2, 2, 3]], device=device
    )
    x = torch.randn(7, F, device=device)
    model = activate(wrap_convs(GraphSAGE(F, 8, 2).to(device)))
    whole = model(x, edge_index)
    hops = {"num_sampled_nodes_per_hop": [1, 3, 3], "num_sampled_edges_per_hop": [3, 5]}
    assert_close(model(x, edge_index, **hops)[0], whole[0])


@pytest.mark.parametrize("conv", [GCNConv(F, 3), ChebConv(F, 3, 2)])
def test_bad_input(device, graph, conv):
    x, edge_index = graph
    layer = activate(BLSConv(conv).to(device))
    with pytest.raises(IndexError, match="out of range for 5 nodes"):
        layer(x[:5], edge_index)
    with pytest.raises(IndexError, match="index -1"):
        layer(x, edge_index - 1)
    with pytest.raises(ValueError, match=r"\[2, E\]"):
        layer(x, edge_index.t())
    with pytest.raises(TypeError, match="int32 or int64"):
        layer(x, edge_index.float())
    with pytest.raises(ValueError, match="'edge_weight' must have one row"):
        layer(x, edge_index, x[:, 0])
    with pytest.raises(ValueError, match="got 3 source"):
        layer(x[:, :3], edge_index)
    with pytest.raises(ValueError, match="at least 2"):
        PseudoClassifier(F, num_classes=1)
