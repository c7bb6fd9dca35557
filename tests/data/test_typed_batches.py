"""Batches with types, times and labelled edges. .ci/optional adds the real pyg-lib."""

import itertools

import pytest
import torch
import torch_geometric.typing
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NumNeighbors

from torch_bls.data import add_meta_seeds, link_loader, neighbor_loader

needs_pyg_lib = pytest.mark.skipif(
    not torch_geometric.typing.WITH_PYG_LIB, reason="needs pyg-lib"
)
PAYS, PAID = ("card", "pays", "shop"), ("shop", "paid by", "card")
KNOWS, OWNS = ("card", "knows", "card"), ("bank", "owns", "bank")
SIZES = {"card": 30, "shop": 12, "bank": 3}
MODES = list(itertools.product([False, True], ["node", "edge"], ["uniform", "last"]))


@pytest.fixture(params=["ours", pytest.param("PyG", marks=needs_pyg_lib)])
def loaders(request):
    ours = request.param == "ours"
    return (
        (neighbor_loader, link_loader) if ours else (NeighborLoader, LinkNeighborLoader)
    )


def make_graph(hetero, timed=None):
    """Shops have no features, and no bank can be reached. Times do not tie."""
    data = HeteroData() if hetero else Data()
    keys = (PAYS, PAID, KNOWS, OWNS) if hetero else (KNOWS,)
    for key in keys:
        pairs = torch.randperm(SIZES[key[0]] * SIZES[key[2]])[:100]
        edges = part(data, key)
        edges.edge_index = torch.stack([pairs // SIZES[key[2]], pairs % SIZES[key[2]]])
        edges.edge_attr = torch.randn(len(pairs), 2)
        if timed in ("edge", "both"):
            edges.time = torch.randperm(100)[: len(pairs)]
    part(data, "card").x = torch.randn(30, 4)
    for kind in SIZES if hetero else ["card"]:
        part(data, kind).num_nodes = SIZES[kind]
        if timed in ("node", "both"):
            part(data, kind).time = torch.randperm(100)[: SIZES[kind]]
    return data


def part(data, key):
    return data[key] if isinstance(data, HeteroData) else data


def typed(data, key, value):
    return (key, value) if isinstance(data, HeteroData) else value


def edge_types(data):
    return data.edge_types if isinstance(data, HeteroData) else [KNOWS]


def search(data, seeds, time, hops):
    """The edges that lead to the seeds within some hops, all no later than ``time``."""
    reached, found = set(seeds), set()
    for _ in range(hops):
        targets = set(reached)
        for key in edge_types(data):
            edges, sources = part(data, key), part(data, key[0])
            for e, (j, i) in enumerate(edges.edge_index.t().tolist()):
                moments = [
                    store.time[at].item()
                    for store, at, size in [
                        (edges, e, 100),
                        (sources, j, SIZES[key[0]]),
                    ]
                    if (key[2], i) in targets and len(store.get("time", ())) == size
                ]
                if (key[2], i) in targets and all(t <= time for t in moments):
                    found.add((key, e))
                    reached.add((key[0], j))
    return found


def edges_of_tree(batch, tree):
    found = set()
    for key in edge_types(batch):
        edges = part(batch, key)
        source, target = (
            part(batch, kind).batch[ends]
            for kind, ends in zip(key[::2], edges.edge_index, strict=True)
        )
        assert source.equal(target)
        found |= {(key, e) for e in edges.e_id[target == tree].tolist()}
    return found


def assert_same_batches(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        for a, b in zip(own.stores, other.stores, strict=True):
            assert set(a) - {"batch_size"} == set(b) - {"batch_size"}
            assert_close({key: a[key] for key in b}, dict(b))


@pytest.mark.parametrize(
    ("hetero", "timed"),
    [(False, "node"), (False, "edge"), (True, "node"), (True, "edge"), (True, "both")],
)
@pytest.mark.parametrize(
    ("graph_clock", "seed_clock"),
    [(torch.long, torch.long), (torch.float, torch.int), (torch.int, torch.double)],
)
def test_a_seed_gets_its_whole_past_and_no_more(hetero, timed, graph_clock, seed_clock):
    data = make_graph(hetero, timed)
    data.apply(lambda time: ((time - 60) / 2).to(graph_clock), "time")
    seeds, times = torch.randint(30, (6,)), (torch.rand(6) * 30 - 15).to(seed_clock)
    [batch] = neighbor_loader(
        data, [-1] * 3, typed(data, "card", seeds), input_time=times, time_attr="time"
    )
    for tree, (seed, time) in enumerate(
        zip(seeds.tolist(), times.tolist(), strict=True)
    ):
        assert edges_of_tree(batch, tree) == search(data, [("card", seed)], time, 3)


def test_times_are_compared_exactly():
    for now, step in (1_700_000_000_000_000_000, 1), (1.7e9, 1e-6):
        dtype = torch.long if step == 1 else torch.double
        time = torch.tensor([now, now - step, now, now + step], dtype=dtype)
        edges = torch.tensor([[1, 2, 3], [0, 0, 0]])
        data = Data(edge_index=edges, time=time, num_nodes=4)
        [batch] = neighbor_loader(data, [-1], torch.tensor([0]), time_attr="time")
        assert batch.n_id.tolist() == [0, 1, 2]


def test_the_latest_neighbors_do_not_depend_on_the_order_of_edges():
    data, drawn = make_graph(False, "edge"), []
    data.time //= 40
    for graph in data, data.edge_subgraph(torch.randperm(100)):
        [batch] = neighbor_loader(
            *(graph, [2, 2]),
            input_time=torch.ones(30),
            time_attr="time",
            temporal_strategy="last",
        )
        drawn.append((batch.n_id, batch.edge_index, batch.edge_attr))
    assert_close(*drawn)


def test_each_edge_type_has_its_own_fanouts_and_types_may_be_empty():
    data = make_graph(True)
    fanouts = NumNeighbors({PAID: [2, 0], PAYS: [5, 1]}, default=[0, 0])
    [batch] = neighbor_loader(data, fanouts, ("card", torch.arange(4)))
    degree = data[PAID].edge_index[1].bincount()[:4]
    assert batch[PAID].num_sampled_edges == [degree.clamp(max=2).sum(), 0]
    assert batch[PAYS].num_sampled_edges == [0, batch["shop"].num_nodes]
    assert batch[KNOWS].edge_index.shape == batch[OWNS].edge_index.shape == (2, 0)
    assert batch["bank"].num_sampled_nodes == [0, 0, 0]
    assert_close(batch["card"].x, data["card"].x[batch["card"].n_id])
    assert_close(batch[PAYS].edge_attr, data[PAYS].edge_attr[batch[PAYS].e_id])
    batch.validate()


@needs_pyg_lib
@pytest.mark.parametrize(("hetero", "timed", "strategy"), MODES)
def test_timed_batches_equal_those_of_pyg_lib(hetero, timed, strategy):
    data, key = make_graph(hetero, timed), PAYS if hetero else KNOWS
    fanouts = [3, 2, 2] if strategy == "last" else [-1, -1]
    times = torch.randint(100, (100,))
    options = {"time_attr": "time", "temporal_strategy": strategy, "batch_size": 7}
    for input_time in [times[:30], None][: 1 + (timed == "node")]:
        seeds = typed(data, "card", None)
        assert_same_batches(
            *(
                make(data, fanouts, seeds, input_time=input_time, **options)
                for make in (neighbor_loader, NeighborLoader)
            )
        )
    assert_same_batches(
        *(
            make(data, fanouts, typed(data, key, None), times % 2, times, **options)
            for make in (link_loader, LinkNeighborLoader)
        )
    )


@needs_pyg_lib
@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("disjoint", [False, True])
def test_whole_neighborhoods_equal_those_of_pyg_lib(hetero, disjoint):
    data = make_graph(hetero)
    for key in edge_types(data):  # PyG's sort by target is not stable.
        edges = part(data, key)
        edges.edge_index = edges.edge_index[:, edges.edge_index[1].argsort()]
    fanouts = (
        dict.fromkeys(data.edge_types, (-1, -1)) | {KNOWS: [0, -1]}
        if hetero
        else [-1, -1]
    )
    options = {"disjoint": disjoint, "batch_size": 7, "is_sorted": True}
    seeds = typed(data, "card", torch.arange(30) % 3 > 0)
    assert_same_batches(
        *(f(data, fanouts, seeds, **options) for f in (neighbor_loader, NeighborLoader))
    )
    for key in edge_types(data):
        links = typed(data, key, None)
        makers = link_loader, LinkNeighborLoader
        assert_same_batches(*(f(data, fanouts, links, **options) for f in makers))


@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("source", ["node", "input", "node and input", "meta_time"])
def test_meta_nodes_are_sampled_at_their_own_times(loaders, hetero, source):
    data = make_graph(hetero, "node" if "node" in source else "edge")
    seeds, times = torch.tensor([3, 4, 3, 8]), torch.tensor([99, 50, 40, 70])
    meta, meta_time, expected = torch.tensor([8, 3]), None, {3: 40, 8: 70}
    if source == "node":
        times, expected = None, {i: int(part(data, "card").time[i]) for i in (3, 8)}
    elif source == "node and input":
        meta, expected = (
            torch.tensor([1, 3]),
            {1: int(part(data, "card").time[1]), 3: 40},
        )
    elif source == "meta_time":
        meta_time, expected = torch.tensor([20, 60]), {3: 60, 8: 20}
    options = {"input_time": times, "time_attr": "time", "batch_size": 2}
    loader = loaders[0](data, [-1, -1], typed(data, "card", seeds), **options)
    for batch in add_meta_seeds(loader, meta, meta_time):
        cards = part(batch, "card")
        assert cards.batch_size == 2
        assert cards.n_id[:4].tolist() == [*seeds[cards.input_id].tolist(), *expected]
        for tree, (node, time) in enumerate(expected.items(), start=2):
            assert edges_of_tree(batch, tree) == search(data, [("card", node)], time, 2)


@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("timed", [None, "edge"])
@pytest.mark.parametrize("chosen", [None, torch.arange(10, 25)])
def test_meta_edges_ride_along(loaders, hetero, timed, chosen):
    data, key = make_graph(hetero, timed), PAYS if hetero else KNOWS
    edges, labels = part(data, key), torch.randint(2, (100,))
    rows, own = torch.arange(15) if chosen is None else chosen, []
    loader = loaders[1](
        *(data, [-1, -1], typed(data, key, edges.edge_index[:, rows]), labels[rows]),
        edge_label_time=edges.time[rows] if timed else None,
        time_attr=timed and "time",
        input_id=chosen,
        batch_size=4,
        shuffle=True,
    )
    add_meta_seeds(loader, torch.tensor([11]))
    for batch in add_meta_seeds(loader, torch.tensor([14, 12])):
        links = part(batch, key)
        ids, count = links.input_id, links.batch_size
        own += ids[:count].tolist()
        assert ids[count:].tolist() == [12, 14]
        assert links.edge_label.equal(labels[ids])
        for side, kind in enumerate(key[::2]):
            ends = part(batch, kind).n_id[links.edge_label_index[side]]
            assert ends.equal(edges.edge_index[side, ids])
        for tree, e in enumerate(ids.tolist() if timed else []):
            ends = zip(key[::2], edges.edge_index[:, e].tolist(), strict=True)
            assert edges_of_tree(batch, tree) == search(data, ends, edges.time[e], 2)
    assert sorted(own) == rows.tolist()


def test_negative_edges_are_no_later_than_their_seeds():
    data = make_graph(True, "node")
    times = torch.randint(60, 100, (100,))
    options = {"time_attr": "time", "neg_sampling": "binary", "batch_size": 100}
    [batch] = link_loader(data, [2], PAYS, None, times, **options)
    assert batch[PAYS].edge_label.tolist() == [1] * 100 + [0] * 100
    cards = batch["card"]
    assert (cards.time <= times[cards.batch])[100:].all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"edge_label_index": None}, ValueError, "one of the types"),
        ({"edge_label_index": ("card", "to", "shop")}, ValueError, "one of the types"),
        ({"edge_label_index": (PAYS, torch.full((2, 1), 12))}, IndexError, "12 nodes"),
        ({"edge_label_index": (PAYS, torch.arange(3))}, ValueError, r"\[2, M\]"),
        ({"edge_label": torch.ones(3)}, ValueError, "'edge_label' must have a row"),
        ({"time_attr": "time"}, ValueError, "Pass both"),
        ({"num_neighbors": {PAYS: [1]}}, ValueError, "got None for .*paid by"),
        ({"num_neighbors": {("a", "b", "c"): [1]}}, ValueError, "the graph lacks"),
        ({"num_neighbors": NumNeighbors({PAYS: [1]}, [1, 1])}, ValueError, "equally"),
        ({"replace": True}, ValueError, "replace=True"),
        ({"meta": torch.tensor([100])}, IndexError, "'meta' .* 100"),
        ({"meta": torch.tensor([1]), "neg_sampling": "binary"}, ValueError, "neg_samp"),
        (
            {"meta": torch.tensor([1]), "input_id": torch.arange(5, 105)},
            ValueError,
            "not in 'input_id'",
        ),
    ],
)
def test_bad_arguments(arguments, error, message):
    usual = {"num_neighbors": [2], "edge_label_index": PAYS}
    with pytest.raises(error, match=message):
        link_loader(make_graph(True, "edge"), **usual | arguments)


def test_a_type_of_unknown_size_is_refused():
    data = make_graph(True)
    del data["shop"]
    with pytest.raises(ValueError, match=r"Set data\['shop'\].num_nodes"):
        neighbor_loader(data, [2], "card")
