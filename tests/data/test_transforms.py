import math
from collections import defaultdict
from itertools import pairwise

import pytest
import torch
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

from torch_bls.data import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore:.*Early stopping criterion")

FEATURES = [T.AddDegrees(), T.AddEdgeTypeCounts(3), T.AddEdgeIntervals()]
LABEL_FREE = [
    *FEATURES,
    T.FlagMissing(),
    T.ImputeMissing(max_iter=2),
    T.RemoveBackground(0.5),
    T.FlagBackground(),
    T.BackgroundRelations(),
    T.AddReverseEdges(num_types=3, flag=True),
    T.EncodeEdgeTime(),
]
every_transform = pytest.mark.parametrize(
    "transform", [*LABEL_FREE, T.TemporalSplit(0.4, 0.3)], ids=repr
)


def assert_same(first, second, but=None):
    first, second = ((g,) if isinstance(g, Data) else g for g in (first, second))
    for graphs in zip(first, second, strict=True):
        pair = [{key: v for key, v in graph if key != but} for graph in graphs]
        assert_close(*pair, rtol=0, atol=0, equal_nan=True)


def rows(data, *keys):
    """Each edge as a tuple of its ends and attributes."""
    columns = [*data.edge_index.tolist(), *(data[key].tolist() for key in keys)]
    return list(zip(*columns, strict=True))


@every_transform
def test_the_input_is_left_alone(timed_graph, transform):
    before = timed_graph.clone()
    first = transform(timed_graph)
    assert_same(timed_graph, before)
    assert_same(transform(timed_graph), first)


@pytest.mark.parametrize("transform", LABEL_FREE, ids=repr)
def test_labels_are_not_read(timed_graph, transform):
    expected = transform(timed_graph)
    del timed_graph.y
    assert_same(transform(timed_graph), expected, but="y")


@every_transform
def test_other_kinds_of_edge_index(timed_graph, transform):
    expected, edges = transform(timed_graph), timed_graph.edge_index
    for timed_graph.edge_index in (edges.int(), EdgeIndex(edges, sparse_size=(40, 40))):
        assert_same(transform(timed_graph), expected, but="edge_index")


@pytest.mark.parametrize("transform", LABEL_FREE, ids=repr)
def test_a_graph_without_edges(timed_graph, transform):
    data = transform(timed_graph.edge_subgraph(timed_graph.edge_time < 0))
    assert data.num_edges == 0
    assert not data.x[:, 4:].isnan().any()


@every_transform
def test_a_heterogeneous_graph_is_refused(transform):
    with pytest.raises(TypeError, match="to_homogeneous"):
        transform(HeteroData())


def test_flags():
    data = Data(x=torch.tensor([[math.nan, 3], [-1, 0]]))
    assert T.FlagMissing(-1)(data).x.tolist() == [[-1, 3, 1, 0], [-1, 0, 1, 0]]
    assert T.FlagMissing(0)(data).x.tolist() == [[0, 3, 1, 0], [0, 0, 1, 0]]
    assert T.FlagMissing(0, None)(data).x.tolist() == [[0, 3, 1, 0], [-1, 0, 0, 0]]
    column = Data(x=torch.tensor([-1, 2]))
    assert T.FlagMissing(0.5)(column).x.tolist() == [[0.5, 1], [2, 0]]


@pytest.mark.parametrize("width", [1, 4])
def test_imputing_equals_scikit_learn(timed_graph, width, monkeypatch):
    monkeypatch.setattr(T.missing, "_CHUNK", 7)
    timed_graph.x = timed_graph.x[:, :width]
    x = timed_graph.x.cpu().double()
    x[x == -1] = torch.nan
    imputer = IterativeImputer().fit(x[timed_graph.train_mask.cpu()].numpy())
    expected = torch.cat([torch.tensor(imputer.transform(x.numpy())), x.isnan()], 1)
    assert_close(T.ImputeMissing()(timed_graph).x.cpu(), expected.float())


def test_the_imputer_learns_from_training_nodes_only(timed_graph):
    train, imputer = timed_graph.train_mask, T.ImputeMissing(max_iter=2, max_nodes=15)
    expected, other = imputer(timed_graph).x, timed_graph.clone()
    other.x[~train] = 100
    assert_close(imputer(other).x[train], expected[train])
    assert_close(imputer.fit(other)(Data(x=timed_graph.x)).x, expected)
    with pytest.raises(ValueError, match="fitted on 4 features"):
        imputer(Data(x=other.x[:, :2]))

    other.x[train, 0] = -1
    assert not T.ImputeMissing(max_iter=2)(other).x[train, 0].any()


def test_removing_background(timed_graph):
    background, before = timed_graph.background_mask, set(range(40))
    for share in (0, 0.25, 0.5, 1):
        data = T.RemoveBackground(share)(timed_graph)
        ids = data.original_id.tolist()
        assert len(ids) == 40 - 12 * share
        assert set((~background).nonzero()[:, 0].tolist()) <= set(ids) <= before
        assert torch.equal(data.y, timed_graph.y[ids])
        assert [(ids[i], ids[j], t) for i, j, t in rows(data, "edge_time")] == [
            row for row in rows(timed_graph, "edge_time") if set(row[:2]) <= set(ids)
        ]
        before = set(ids)
    twice = T.RemoveBackground(1)(T.RemoveBackground(0.5)(timed_graph))
    assert twice.original_id.tolist() == ids


def test_background_flag_and_relations():
    edges = torch.tensor([[0, 0, 2, 2], [1, 2, 0, 3]])
    data = Data(edge_index=edges, background_mask=torch.arange(4) > 1, num_nodes=4)
    assert T.FlagBackground()(data).x.tolist() == [[0], [0], [1], [1]]
    assert T.BackgroundRelations("kind")(data).kind.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "cls", [T.RemoveBackground, T.FlagBackground, T.BackgroundRelations]
)
def test_background_is_never_guessed_from_labels(timed_graph, cls):
    del timed_graph.background_mask
    with pytest.raises(ValueError, match="reveal which nodes are held out"):
        cls()(timed_graph)


def test_reverse_edges(timed_graph):
    own = rows(timed_graph, "edge_time", "edge_type")
    data = T.AddReverseEdges(num_types=3, flag=True)(timed_graph)
    assert rows(data, "edge_time", "edge_type", "edge_reversed", "edge_attr") == [
        *[(i, j, t, kind, False, [0]) for i, j, t, kind in own],
        *[(j, i, t, kind + 3, True, [1]) for i, j, t, kind in own if i != j],
    ]
    for transform in FEATURES:  # They see through reverse edges.
        assert_close(transform(data).x[:, 4:], transform(timed_graph).x[:, 4:])
    with pytest.raises(ValueError, match="already"):
        T.AddReverseEdges()(data)


def test_reverse_edges_with_as_many_nodes_as_edges():
    ring = Data(x=torch.eye(2), edge_index=torch.tensor([[0, 1], [1, 0]]))
    data = T.AddReverseEdges(num_types=1)(ring)
    assert (data.num_nodes, data.edge_type.tolist()) == (2, [0, 0, 1, 1])


def test_degrees_and_counts_by_type(timed_graph):
    counts = torch.zeros(40, 2, 3, device=timed_graph.x.device)
    for i, j, kind in rows(timed_graph, "edge_type"):
        counts[j, 0, kind] += 1
        counts[i, 1, kind] += 1
    for log, scale in [(False, torch.clone), (True, torch.log1p)]:
        assert_close(T.AddDegrees(log)(timed_graph).x[:, 4:], scale(counts.sum(2)))
        by_type = T.AddEdgeTypeCounts(3, log)(timed_graph)
        assert_close(by_type.x[:, 4:], scale(counts.flatten(1)))


def interval_oracle(data):
    times = defaultdict(list)
    for i, j, t in rows(data, "edge_time"):
        times[j, 0].append(t)
        times[i, 1].append(t)
    out = [[[0.0] * 4] * 2 for _ in range(data.num_nodes)]
    for (node, side), own in times.items():
        if gaps := [b - a for a, b in pairwise(sorted(own))]:
            out[node][side] = [sum(gaps) / len(gaps), min(gaps), max(gaps), 1]
    return torch.tensor(out, device=data.y.device).flatten(1)


def test_intervals(timed_graph):
    expected = interval_oracle(timed_graph)
    assert_close(T.AddEdgeIntervals(log=False)(timed_graph).x[:, 4:], expected)
    logged = T.AddEdgeIntervals()(timed_graph).x[:, 4:]
    assert_close(logged[:, 4:7], expected[:, 4:7].log1p())
    assert_close(logged[:, 7], expected[:, 7])


def test_time_encoding(timed_graph):
    edges = rows(timed_graph, "edge_time")
    # The greatest age of all is at a node that is not a training node.
    late = next(n for n, e in enumerate(edges) if not timed_graph.train_mask[e[1]])
    timed_graph.edge_time[late] += 100
    edges = rows(timed_graph, "edge_time")
    ages = [max(u for _, k, u in edges if k == j) - t for _, j, t in edges]
    limit = max(
        a for a, e in zip(ages, edges, strict=True) if timed_graph.train_mask[e[1]]
    )
    assert limit < max(ages)
    expected = [[math.cos(math.pi * r * a / limit) for r in (1, 2, 4)] for a in ages]
    encode = T.EncodeEdgeTime(3, resolution=4)
    assert_close(encode(timed_graph).edge_attr.cpu(), torch.tensor(expected))

    timed_graph.edge_time = timed_graph.edge_time.double() / 8 - 2e8 - 100
    timed_graph.edge_attr = timed_graph.edge_type
    both = encode(timed_graph).edge_attr
    assert_close(both[:, 1:].cpu(), torch.tensor(expected))
    assert_close(both[:, 0], timed_graph.edge_type.float())


def assert_split_by_time(data, graphs, time):
    edges, y = rows(data, "edge_time"), data.y.tolist()
    keys, start, known = ["train_mask", "val_mask", "test_mask"], -math.inf, {}
    for own, graph in zip(keys, graphs, strict=True):
        end = graph.end_time.item()
        part = sorted(n for n, t in time.items() if y[n] >= 0 and start < t <= end)
        assert end == max(time[n] for n in part)
        for key in keys:
            assert graph[key].nonzero()[:, 0].tolist() == (part if key == own else [])
        assert rows(graph, "edge_time") == [row for row in edges if row[2] <= end]
        start, known = end, known | {n: y[n] for n in part}
        assert graph.y.tolist() == [known.get(n, -1) for n in range(len(y))]
    assert set(known) == {n for n in time if y[n] >= 0}


def first_edges(data):
    latest_first = sorted(rows(data, "edge_time"), key=lambda row: -row[2])
    return {node: t for *ends, t in latest_first for node in ends}


def test_the_split_by_time(timed_graph):
    graphs = T.TemporalSplit(0.4, 0.3)(timed_graph)
    assert_split_by_time(timed_graph, graphs, first_edges(timed_graph))

    timed_graph.joined = torch.randperm(40).to(timed_graph.y) + 1_600_000_000
    graphs = T.TemporalSplit(0.5, 0.25, node_time="joined")(timed_graph)
    time = dict(enumerate(timed_graph.joined.tolist()))
    assert_split_by_time(timed_graph, graphs, time)
    assert (graphs[0].train_mask.sum(), graphs[2].test_mask.sum()) == (13, 6)
    with pytest.raises(ValueError, match=r"call fit\(\) on the training graph"):
        T.EncodeEdgeTime()(graphs[1])


def test_time_on_real_transfers(eth_phishing):
    train, val, _ = graphs = T.TemporalSplit()(eth_phishing)
    assert_split_by_time(eth_phishing, graphs, first_edges(eth_phishing))
    sizes = [int(train.train_mask.sum()), int(val.val_mask.sum())]
    assert sizes == pytest.approx([0.7 * 3360, 0.15 * 3360], abs=2)
    assert_close(T.AddEdgeIntervals(log=False)(train).x, interval_oracle(train))


@pytest.mark.parametrize(
    ("transform", "key", "change", "message"),
    [
        (T.FlagMissing(), "x", lambda x: None, "has no 'x'"),
        (T.FlagMissing(), "x", torch.Tensor.to_sparse, "dense"),
        (T.ImputeMissing(), "x", lambda x: x / 0, "infinite"),
        (T.ImputeMissing(), "train_mask", lambda mask: None, "train_mask"),
        (T.FlagBackground(), "background_mask", torch.Tensor.long, "must be bool"),
        (T.RemoveBackground(), "train_mask", torch.nonzero, "bool mask"),
        (T.AddDegrees(), "edge_index", torch.t, r"shape \[2, E\]"),
        (T.AddDegrees(), "edge_index", lambda e: e + 2, "out of range"),
        (T.AddEdgeTypeCounts(3), "edge_type", lambda t: t + 1, "between 0 and 2"),
        (T.AddEdgeIntervals(), "edge_time", lambda t: t[1:], "must have the shape"),
        (T.EncodeEdgeTime(), "edge_time", lambda t: t / 0, "not finite"),
        (T.TemporalSplit(), "edge_time", torch.zeros_like, "would be empty"),
        (T.TemporalSplit(), "y", lambda y: y - 2, "would be empty"),
    ],
)
def test_bad_graphs(timed_graph, transform, key, change, message):
    timed_graph[key] = change(timed_graph[key])
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        transform(timed_graph)


@pytest.mark.parametrize(
    ("cls", "argument"),
    [
        (T.ImputeMissing, "max_iter"),
        (T.RemoveBackground, "share"),
        (T.AddEdgeTypeCounts, "num_types"),
        (T.EncodeEdgeTime, "channels"),
        (T.TemporalSplit, "val"),
    ],
)
def test_bad_arguments(cls, argument):
    with pytest.raises(ValueError, match=argument):
        cls(**{argument: -1})
