"""Layer-wise scoring of heterogeneous models, against their own full batch."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import activate, make_edges
from pretend_gpu import DEVICE, pretend_gpu
from torch.nn import Dropout, Linear, ModuleDict
from torch.testing import assert_close

from torch_bls import wrap_convs
from torch_bls.nn import GraphLayer, layerwise

SIZES = {"card": 40, "shop": 15, "bank": 0}
PAYS, PAID = ("card", "pays", "shop"), ("shop", "paid", "card")
KNOWS, OWNS = ("card", "knows", "card"), ("bank", "owns", "bank")
METADATA = list(SIZES), [PAYS, PAID, KNOWS, OWNS]


@pytest.fixture
def graph():
    x = {kind: torch.randn(size, 6) for kind, size in SIZES.items()}
    edges = {key: make_edges(SIZES[key[0]], SIZES[key[2]]) for key in METADATA[1][:3]}
    edges[OWNS] = torch.empty(2, 0, dtype=torch.long)
    return x, edges, {key: torch.randn(e.size(1), 3) for key, e in edges.items()}


def typed_conv():
    gat = pyg.GATConv((6, 6), 6, edge_dim=3, add_self_loops=False)
    convs = {PAYS: gat, PAID: pyg.SAGEConv(6, 6), KNOWS: pyg.GCNConv(6, 6)}
    return pyg.HeteroConv(convs, aggr="max")


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.parametrize("chunk_size", [1, 50, 10**6])
@pytest.mark.parametrize("name", ["GraphSAGE", "GAT"])
def test_a_to_hetero_model(graph, name, chunk_size, rho):
    x, edges, attr = graph
    options = {"edge_dim": 3, "add_self_loops": False} if name == "GAT" else {}
    model = getattr(pyg, name)(6, 8, 2, 2, 0.5, norm="batch", jk="cat", **options)
    model = pyg.to_hetero(model, METADATA)
    model = model if rho is None else activate(wrap_convs(model, rho))
    per_edge = {"edge_attr": attr} if name == "GAT" else {}
    found = layerwise([model], x, edges, per_edge, chunk_size=chunk_size)
    assert model.training
    assert_close(found, model.eval()(x, edges, **per_edge))


@pytest.mark.parametrize("chunk_size", [1, 50, 10**6])
def test_steps_of_hetero_convs_and_of_functions_by_type(graph, chunk_size):
    x, edges, attr = graph
    first, second = (activate(wrap_convs(typed_conv(), 0.5)) for _ in range(2))
    encode, head = (
        pyg.HeteroDictLinear(6, 6, list(x)),
        ModuleDict({"card": Linear(6, 2)}),
    )
    steps = [encode, first, torch.tanh, {"shop": Dropout()}, second, head]
    found = layerwise(steps, x, edges, {"edge_attr": attr}, chunk_size=chunk_size)

    attr = {PAYS: attr[PAYS]}
    h = {
        key: h.tanh() for key, h in first(encode(x), edges, edge_attr_dict=attr).items()
    }
    h = second(h, edges, edge_attr_dict=attr)
    assert_close(found, {"card": head["card"](h["card"]), "shop": h["shop"]})


def test_a_conv_never_sees_more_than_a_chunk(graph):
    model, sizes = pyg.to_hetero(pyg.GraphSAGE(6, 8, 2), METADATA), []
    for conv in model.convs[1].values():
        conv.register_forward_pre_hook(lambda _, args: sizes.append(args[1].size(1)))
    layerwise([model], *graph[:2], chunk_size=20)
    assert sum(sizes) == sum(edges.size(1) for edges in graph[1].values())
    assert max(sizes) < 40


def test_a_conv_of_all_types_as_a_graph_layer(graph):
    x, edges, _ = graph
    conv = pyg.HGTConv(6, 8, METADATA)
    assert_close(layerwise([GraphLayer(conv)], x, edges, chunk_size=30), conv(x, edges))
    with pytest.raises(TypeError, match="GraphLayer"):
        layerwise([conv], x, edges)


def test_the_model_may_be_on_another_device_than_the_graph(graph):
    model = pyg.to_hetero(pyg.GraphSAGE(6, 8, 2, jk="cat"), METADATA)
    with pretend_gpu():
        there = copy.deepcopy(model).to(DEVICE)
        found = layerwise([there], *graph[:2], device=DEVICE, chunk_size=100)
    assert_close(found, model(*graph[:2]))


def test_bad_arguments(graph):
    x, edges, attr = graph
    with pytest.raises(TypeError, match="dictionaries by edge type"):
        layerwise([typed_conv()], x, edges[PAYS])
    with pytest.raises(ValueError, match="None of the steps takes 'size_of'"):
        layerwise([typed_conv()], x, edges, {"size_of": attr})
    with pytest.raises(ValueError, match="one row for each edge"):
        layerwise([typed_conv()], x, edges, {"edge_attr": {PAYS: attr[PAYS][1:]}})
    looped = typed_conv()
    looped.convs[PAYS].add_self_loops = True
    with pytest.raises(ValueError, match="add_self_loops=False"):
        layerwise([looped], x, edges)
