import collections
import itertools
import pickle

import pytest
import torch
import torch_geometric.typing
from helpers import activate, make_edges
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE, to_hetero

from torch_bls import BLSNet, MetaReweighter, select_meta_set, wrap_convs
from torch_bls.data import (
    CSRSampler,
    add_meta_seeds,
    neighbor_loader,
    synthetic_fraud_graph,
)
from torch_bls.ops import kernels

needs_pyg_lib = pytest.mark.skipif(
    not torch_geometric.typing.WITH_PYG_LIB, reason="needs pyg-lib"
)


def pyg_loader(data, num_neighbors, input_nodes=None, meta=None, **options):
    loader = NeighborLoader(data, num_neighbors, input_nodes, **options)
    return loader if meta is None else add_meta_seeds(loader, meta)


@pytest.fixture(params=[neighbor_loader, pytest.param(pyg_loader, marks=needs_pyg_lib)])
def make_loader(request):
    return request.param


@pytest.fixture
def graph():
    edge_index = make_edges(60, count=150)
    count = edge_index.size(1)
    return Data(
        torch.randn(60, 4),
        edge_index,
        torch.randn(count, 2),
        edge_type=torch.randint(2, (count,)),
    )


@pytest.fixture
def frauds():
    data = synthetic_fraud_graph(600, degree=6)
    return data, select_meta_set(data.edge_index, data.y, data.train_mask)


def test_a_batch_carries_the_data_of_its_nodes_and_edges(make_loader, graph):
    seeds = []
    for batch in make_loader(graph, [3, 2], batch_size=16, shuffle=True):
        assert_close(batch.x, graph.x[batch.n_id])
        assert_close(batch.edge_attr, graph.edge_attr[batch.e_id])
        assert_close(batch.n_id[batch.edge_index], graph.edge_index[:, batch.e_id])
        seeds += batch.n_id[: batch.batch_size].tolist()
    assert sorted(seeds) == list(range(60)) != seeds


def test_attributes_of_any_kind_follow_the_graph_as_it_changes(graph):
    loader = neighbor_loader(graph, [2], torch.arange(9))
    graph.learned = torch.randn(60, 3, requires_grad=True)
    graph.strided, graph.array = torch.randn(3, 60).t(), torch.randn(60).numpy()
    graph.n_id, graph.constant, graph.x = (
        torch.arange(60) + 100,
        torch.ones(3),
        -graph.x,
    )
    [batch] = loader
    for name in "x", "learned", "strided", "array":
        assert_close(batch[name], torch.as_tensor(graph[name])[batch.n_id - 100])
    assert batch.learned.requires_grad
    assert batch.constant is graph.constant


def test_the_sampler_also_serves_a_link_loader(graph):
    for batch in LinkLoader(graph, CSRSampler(graph, [2]), batch_size=40):
        links = batch.n_id[batch.edge_label_index]
        assert_close(links, graph.edge_index[:, batch.input_id])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_the_layers_neither_hash_nor_sort_a_batch(graph, monkeypatch, options):
    model = activate(BLSNet(4, 8, conv="sage", rho=0.5))
    [batch] = neighbor_loader(graph, [3, 3], torch.arange(9), **options)
    sizes = batch.num_sampled_nodes, batch.num_sampled_edges
    wanted = model(batch.x, batch.edge_index.clone(), None, *sizes)
    for name in "compress", "fingerprint":
        monkeypatch.setattr(kernels, name, None)
    assert_close(model(batch.x, batch.to("cpu").edge_index, None, *sizes), wanted)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_transform_may_reorder_the_edges(graph, in_place):
    def flip(batch):
        flipped = batch.edge_index.flip(1)
        batch.edge_index = batch.edge_index.copy_(flipped) if in_place else flipped
        return batch

    model = activate(BLSNet(4, 8, conv="sage", rho=0.5))
    [batch] = neighbor_loader(graph, [-1], transform=flip)
    batch = pickle.loads(pickle.dumps(batch.to("cpu")))
    assert_close(model(batch.x, batch.edge_index), model(graph.x, graph.edge_index))


def test_the_draws_follow_torchs_seed(graph):
    def draw(seed):
        torch.manual_seed(seed)
        return [batch.e_id.tolist() for batch in neighbor_loader(graph, [1], None, 30)]

    assert draw(0) == draw(0) != draw(1)


def test_workers_draw_anew_in_each_epoch(graph):
    loader = neighbor_loader(graph, [1], num_workers=1, meta=torch.tensor([1]))
    [first], [second] = loader, loader
    assert first.e_id.tolist() != second.e_id.tolist()


@pytest.mark.parametrize("conv", ["sage", "gcn", "gat"])
@pytest.mark.parametrize("hops", [1, 2, 4])
def test_trimming_changes_no_logit_and_no_gradient(make_loader, graph, conv, hops):
    model = activate(BLSNet(4, 8, conv=conv, num_relations=2))
    batch = next(iter(make_loader(graph, [3] * hops, batch_size=4)))
    inputs = batch.x, batch.edge_index, batch.edge_type
    whole = model(*inputs)[:4]
    trimmed = model(*inputs, batch.num_sampled_nodes, batch.num_sampled_edges)
    assert_close(trimmed, whole)
    gradients = (
        torch.autograd.grad(out.square().sum(), model.layers[0].join.weight)
        for out in (trimmed, whole)
    )
    assert_close(*gradients)


def test_meta_nodes_ride_along_but_train_once_in_an_epoch(make_loader, frauds):
    data, meta = frauds
    loader = make_loader(data, [-1, -1], data.train_mask, meta=meta, batch_size=50)
    model = activate(BLSNet(16, 8, conv="sage"))
    whole = model(data.x, data.edge_index)
    reweighter, trained = MetaReweighter(model), collections.Counter()
    for batch in loader:
        sizes = batch.num_sampled_nodes, batch.num_sampled_edges
        seeds = batch.n_id[: sizes[0][0]]
        assert torch.isin(meta, seeds).all()
        assert len(seeds.unique()) == len(seeds)
        logits = model(batch.x, batch.edge_index, None, *sizes)
        if make_loader is neighbor_loader:  # pyg-lib's edge order breaks ties otherwise
            assert_close(logits, whole[seeds])
        reweighter(
            logits, batch.y, batch.train_mask, meta, batch.n_id, batch.batch_size
        )
        trained.update(seeds[: batch.batch_size][reweighter.weights > 0].tolist())
    assert trained == dict.fromkeys(data.train_mask.nonzero().flatten().tolist(), 1)


def test_mini_batches_learn_though_many_hold_no_fraud(make_loader, frauds):
    data, meta = frauds
    loader = make_loader(
        data, [3, 3], data.train_mask, meta=meta, batch_size=8, shuffle=True
    )
    model = BLSNet(16, 8, conv="sage")
    reweighter = MetaReweighter(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    without_fraud = 0
    for batch in itertools.chain(loader, loader):
        optimizer.zero_grad()
        logits = model(batch.x, batch.edge_index)
        reweighter(
            logits, batch.y, batch.train_mask, meta, batch.n_id, batch.batch_size
        ).backward()
        optimizer.step()
        without_fraud += not batch.y[: batch.batch_size].any()
    assert without_fraud > len(loader)
    score = model.inference(data.x, data.edge_index).diff().flatten()
    assert score[data.y_true == 1].mean() > score[data.y_true == 0].quantile(0.7)


def test_a_repeated_seed_gets_a_row_and_a_weight_each_time(frauds):
    data, meta = frauds
    seeds = data.train_mask.nonzero().flatten()[[0, 1, 0, 2, 0]]
    [batch] = neighbor_loader(data, [-1, -1], seeds, meta=meta)
    model = activate(BLSNet(16, 8, conv="sage"))
    whole, reweighter = model(data.x, data.edge_index), MetaReweighter(model)
    logits = model(batch.x, batch.edge_index)
    assert_close(logits[:5], whole[seeds])
    reweighter(logits, batch.y, batch.train_mask, meta, batch.n_id, batch.batch_size)
    assert reweighter.weights[0] == reweighter.weights[2] == reweighter.weights[4] > 0


def test_repeated_seeds_leave_the_edges_right(make_loader, graph):
    seeds, meta = torch.tensor([4, 4, 2, 4, 1]), torch.tensor([2, 9])
    [batch] = make_loader(graph, [-1, -1], seeds, meta=meta, batch_size=5)
    assert_close(batch.n_id[batch.edge_index], graph.edge_index[:, batch.e_id])
    assert_close(batch.n_id[: batch.batch_size], seeds[batch.input_id])
    assert set(seeds[batch.input_id].tolist()) == {1, 2, 4}


def test_a_new_meta_set_replaces_the_old(make_loader, graph):
    loader = make_loader(graph, [0], torch.tensor([5]), meta=torch.tensor([7, 8]))
    [batch] = add_meta_seeds(loader, torch.arange(60) == 9)
    assert batch.n_id.tolist() == [5, 9]


@pytest.mark.parametrize("in_worker", [False, True])
def test_a_new_meta_set_reaches_persistent_workers(make_loader, graph, in_worker):
    loader = make_loader(
        *(graph, [0], torch.tensor([5])),
        meta=torch.tensor([7]),
        num_workers=1,
        persistent_workers=True,
        filter_per_worker=in_worker,
    )
    assert [batch.n_id.tolist() for batch in loader] == [[5, 7]]
    add_meta_seeds(loader, torch.tensor([9]))
    assert [batch.n_id.tolist() for batch in loader] == [[5, 9]]


def test_heterogeneous_batches(make_loader, frauds):
    source, meta = frauds
    uses = torch.stack([torch.arange(600), torch.randint(40, (600,))])
    data = HeteroData()
    data["account"].update({key: source[key] for key in ("x", "y", "train_mask")})
    data["device"].x = torch.randn(40, 16)
    data["account", "uses", "device"].edge_index = uses
    data["device", "of", "account"].edge_index = uses.flip(0)
    model = wrap_convs(to_hetero(GraphSAGE(16, 8, 2, 2), data.metadata()))
    reweighter = MetaReweighter(model, node_type="account")
    seeds = "account", source.train_mask
    for batch in make_loader(data, [3, 3], seeds, meta=meta, batch_size=60):
        own = batch["account"]
        logits = model(batch.x_dict, batch.edge_index_dict)
        reweighter(logits, own.y, own.train_mask, meta, own.n_id, own.batch_size)
        assert len(reweighter.weights) == 60
        assert_close(reweighter.weights.sum(), torch.tensor(1.0))


TIMED = {
    "time_attr": "edge_type",
    "input_nodes": torch.arange(60) < 2,
    "input_time": torch.ones(2),
}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_neighbors": 5}, ValueError, "for each hop"),
        ({"num_neighbors": [-2]}, ValueError, "for each hop"),
        ({"input_nodes": torch.tensor([60])}, IndexError, "'input_nodes' .* 60"),
        ({"meta": torch.tensor([-1])}, IndexError, "'meta' .* -1"),
        ({"meta": torch.ones(3, dtype=torch.bool)}, ValueError, "As a mask"),
        ({"data": (None, None)}, TypeError, "Data or a HeteroData"),
        ({"num_neighbors": {("a", "b", "c"): [1]}}, ValueError, "HeteroData"),
        ({"replace": True}, ValueError, "replace=True is not supported"),
        ({"subgraph_type": "induced"}, ValueError, "subgraph_type='induced'"),
        ({"directed": False}, ValueError, "directed=False"),
        ({"weight_attr": "edge_type"}, ValueError, "weight_attr="),
        ({"fanout": 3}, TypeError, "fanout"),
        ({"temporal_strategy": "first"}, ValueError, "'uniform' or 'last'"),
        ({"temporal_strategy": "last"}, ValueError, "needs a 'time_attr'"),
        ({"time_attr": "day"}, ValueError, "'day', which no node or edge has"),
        ({"time_attr": "x"}, ValueError, "one time for each of the 60 nodes"),
        ({"time_attr": "edge_type"}, ValueError, "Pass their 'input_time'"),
        ({"input_time": torch.ones(60)}, ValueError, "needs a 'time_attr'"),
        (TIMED | {"input_time": torch.ones(60)}, ValueError, "each of the 2 input"),
        (TIMED | {"input_time": torch.ones(2) * torch.nan}, ValueError, "NaN"),
        (TIMED | {"meta": torch.tensor([9])}, ValueError, "Pass 'meta_time'"),
        (TIMED | {"meta_time": torch.ones(1)}, ValueError, "needs a 'meta' set"),
        ({"data": Data(torch.ones(2, 1), torch.tensor([[0], [2]]))}, IndexError, "2"),
    ],
)
def test_bad_arguments(graph, arguments, error, message):
    with pytest.raises(error, match=message):
        neighbor_loader(**{"data": graph, "num_neighbors": [2]} | arguments)
