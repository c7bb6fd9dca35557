import copy
import math
from types import SimpleNamespace

import lightgbm
import polars as pl
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score, log_loss
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData

from torch_bls import BLSDetector
from torch_bls.detector.model import training, trees
from torch_bls.detector.model.training import batch_plan
from torch_bls.metrics import auc, average_precision


def changed(data, **attributes):
    data = copy.copy(data)
    for key, value in attributes.items():
        data[key] = value
    return data


def test_beats_trees_without_the_graph(detector, graph):
    train, test = graph.train_mask, graph.test_mask
    peer = HistGradientBoostingClassifier(max_iter=30, max_depth=3)
    plain = peer.fit(graph.x[train], graph.y[train]).predict_proba(graph.x[test])[:, 1]
    ours = average_precision(graph.y[test], detector.predict_proba(graph)[test])
    assert ours > average_precision(graph.y[test], plain) + 0.1


def test_each_part_learns(detector, graph):
    logits = detector.model.logits(detector.model.inputs(graph))[graph.test_mask]
    assert min(auc(graph.y[graph.test_mask], part) for part in logits.t()) > 0.9


def test_is_calibrated_on_a_new_graph(detector, make_graph):
    new = make_graph(seed=1, size=6000)
    score, y = detector.predict_proba(new)[new.test_mask], new.y[new.test_mask].float()
    for part in (score < 0.1, (score >= 0.1) & (score < 0.7), score >= 0.7):
        assert abs(score[part].mean() - y[part].mean()) < 0.1
    assert abs(score.mean() - y.mean()) < 0.02


def test_scores_a_new_graph_without_labels(detector, make_graph):
    new = make_graph(seed=2)
    score = detector.predict_proba(Data(new.x, new.edge_index, edge_type=new.edge_type))
    assert auc(new.y, score) > 0.9


def test_scores_a_lone_node_with_odd_features(detector):
    x = torch.tensor([[math.inf, math.nan, math.nan, -1e30, 7, 999]])
    score = detector.predict_proba(Data(x, torch.zeros(2, 0, dtype=torch.long)))
    assert 0 < score.item() < 1


@pytest.mark.parametrize("change", [lambda y: 1 - y, lambda y: y * 0 - 1])
def test_test_labels_change_no_score(detector, graph, change):
    other = changed(graph, y=change(graph.y).where(graph.test_mask, graph.y))
    state = torch.get_rng_state()
    others = torch.cuda.get_rng_state_all()
    score = BLSDetector().fit(other).predict_proba(other)
    assert torch.equal(score, detector.predict_proba(graph))
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, others, torch.cuda.get_rng_state_all()))


@pytest.mark.parametrize("mask", ["train_mask", "val_mask"])
def test_a_label_reaches_other_scores_but_not_its_own(detector, graph, mask):
    before = detector.predict_proba(graph)
    for node in graph[mask].nonzero()[:3, 0]:
        for label in (1 - graph.y[node], -1):
            y = graph.y.index_fill(0, node, label)
            after = detector.predict_proba(changed(graph, y=y))
            assert after[node] == before[node]
            assert not torch.equal(after, before)


def test_the_order_of_nodes_does_not_matter(detector, graph):
    keyed = changed(graph, key=torch.arange(graph.num_nodes))
    order = torch.randperm(graph.num_nodes)
    shuffled = detector.predict_proba(keyed.subgraph(order))
    assert torch.equal(shuffled, detector.predict_proba(graph)[order])
    moved, usual = (
        detector.explain(5, keyed.subgraph(order)),
        detector.explain(order[5]),
    )
    assert order[moved["neighbor"].to_list()].tolist() == usual["neighbor"].to_list()
    assert torch.equal(
        order[detector.alerts(keyed.subgraph(order))[0]], detector.alerts()[0]
    )


def test_only_frauds_are_labelled(graph):
    found = (graph.y == 1) & (torch.rand(graph.num_nodes) < 0.6)
    data = Data(graph.x, graph.edge_index, y=found.long() * 2 - 1)
    nodes, _ = BLSDetector().fit(data).alerts(budget=40)
    assert not found[nodes].any()
    assert graph.y[nodes].float().mean() > 0.5  # Chance is 0.07.


def test_a_large_class_is_sampled_and_stays_calibrated(make_graph, monkeypatch):
    monkeypatch.setattr("torch_bls.detector.model.graph_model.MAX_TRAIN", 150)
    monkeypatch.setattr("torch_bls.detector.model.graph_model._MAX_VAL", 40)
    data = make_graph()
    score = BLSDetector().fit(data).predict_proba()[data.test_mask]
    assert abs(score.mean() - data.y[data.test_mask].float().mean()) < 0.04


def test_no_other_device_is_seeded(graph, monkeypatch):
    seeded = []
    for module, name in ((torch.cuda, "manual_seed_all"), (torch.mps, "manual_seed")):
        monkeypatch.setattr(module, name, seeded.append)
    BLSDetector(device="cpu").fit(graph)
    assert not seeded


def test_lightgbm_starts_no_thread_on_macos(detector, graph, monkeypatch):
    threads = []

    def spy(owner, name, read):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: threads.append(read(a, k)) or real(*a, **k)
        )

    spy(lightgbm, "train", lambda args, _: args[0]["num_threads"])
    spy(lightgbm.Booster, "predict", lambda _, options: options["num_threads"])
    monkeypatch.setattr(trees, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    part = graph.x, graph.y
    trees.Trees.of(trees.boost(part, part, seed=0)).logits(graph.x)
    assert threads == [1, 1]


def test_training_stops_once_validation_stalls(graph, monkeypatch):
    """The network of the best round is kept, and patience ends the training."""
    aps, seen = iter([0.3, 0.5, 0.4, 0.5, 0.2, 0.9]), []

    def scripted(y, logits):
        seen.append(logits)
        return next(aps)

    monkeypatch.setattr(training, "_MAX_ROUNDS", 30)
    monkeypatch.setattr(training, "_PATIENCE", 3)
    monkeypatch.setattr(training, "average_precision", scripted)
    model = BLSDetector().fit(graph).model
    assert len(seen) == 5
    inputs = model.inputs(changed(graph, y=graph.y.masked_fill(graph.val_mask, -1)))
    assert_close(model.logits(inputs)[graph.val_mask, 0], seen[1], atol=1e-4, rtol=0)


def test_the_trees_stop_at_their_best_validation_loss(monkeypatch):
    monkeypatch.setattr(trees, "_MAX_TREES", 1000)
    x = torch.randn(1000, 5)
    y, grown = (x[:, 0] + 2 * torch.randn(1000) > 0).long(), []
    train, val = (x[:500], y[:500]), (x[500:], y[500:])
    kept = trees.boost(train, val, 0, on_tree=lambda: grown.append(1)).num_trees()
    assert len(grown) == kept + trees._PATIENCE
    full = trees.boost(train, len(grown), 0)
    losses = [
        log_loss(val[1], full.predict(val[0].numpy(), num_iteration=count + 1))
        for count in range(len(grown))
    ]
    assert losses.index(min(losses)) + 1 == kept


def test_the_threshold_has_the_best_f1_on_validation(detector, graph):
    val = graph.val_mask
    score = detector.predict_proba(changed(graph, y=graph.y.masked_fill(val, -1)))[val]
    best = max(f1_score(graph.y[val], score >= cut) for cut in score[graph.y[val] == 1])
    assert f1_score(graph.y[val], score >= detector.threshold - 1e-6) == best


def test_alerts(detector, graph):
    score = detector.predict_proba().masked_fill(~graph.test_mask, -1)
    nodes, scores = detector.alerts()
    assert set(nodes.tolist()) == set(
        (score >= detector.threshold).nonzero()[:, 0].tolist()
    )
    assert torch.equal(scores, score[nodes].sort(descending=True).values)
    assert torch.equal(detector.alerts(budget=300)[1], score.topk(300).values)
    with pytest.raises(ValueError, match="budget"):
        detector.alerts(budget=-1)


def test_suspects_are_the_hidden_frauds(make_graph):
    data = make_graph(hidden=0.3)
    nodes, _ = BLSDetector().fit(data).suspects()
    assert len(nodes) >= 10
    assert not data.y[nodes].any()
    assert not data.test_mask[nodes].any()
    assert data.y_true[nodes].float().mean() > 0.4  # Chance is 0.05.


def test_explain(detector, graph):
    table, score = detector.explain([5, 3]), detector.predict_proba()
    assert table.filter(node=3).equals(detector.explain(3))
    groups = table.partition_by("node", "relation", as_dict=True)
    assert len(groups) == 4
    for (node, relation), rows in groups.items():
        is_own = (graph.edge_index[1] == node) & (graph.edge_type == int(relation))
        assert sorted(rows["neighbor"]) == sorted(graph.edge_index[0, is_own].tolist())
        kept = math.ceil(len(rows) / 2)
        assert rows["kept"].to_list() == [True] * kept + [False] * (len(rows) - kept)
        assert rows["affinity"].is_sorted(descending=True)
    neighbors = table["neighbor"].to_torch()
    assert_close(table["score"].to_torch(), score[neighbors])
    assert_close(
        table["label"].to_torch(), graph.y.masked_fill(graph.test_mask, -1)[neighbors]
    )
    assert detector.explain([]).is_empty()
    with pytest.raises((ValueError, IndexError), match="node"):
        detector.explain(graph.num_nodes)


@pytest.mark.parametrize("missing", ["x", "edges"])
def test_fits_without_features_or_edges(graph, missing, device):
    data = Data(graph.x, y=graph.y, test_mask=graph.test_mask)
    if missing == "x":
        data = changed(
            data, x=None, edge_index=graph.edge_index, num_nodes=len(graph.y)
        )
    with torch.no_grad():
        detector = BLSDetector(device=device).fit(data)
    assert (
        auc(graph.y[graph.test_mask], detector.predict_proba()[graph.test_mask]) > 0.75
    )


def test_without_bls_it_keeps_every_neighbor(graph):
    detector = BLSDetector(rho=1, reweight=False).fit(graph)
    assert detector.explain(range(20)).select(pl.all("kept")).item()
    assert (
        auc(graph.y[graph.test_mask], detector.predict_proba()[graph.test_mask]) > 0.9
    )


def test_batches_follow_the_size():
    assert batch_plan(200)[0] == 200
    assert 256 <= batch_plan(20_000)[0] < batch_plan(10**7)[0] <= 4096


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"y": None}, "no 'y'"),
        (lambda g: {"y": 2 * g.y}, "label 2"),
        (lambda g: {"y": 0 * g.y}, "0 frauds"),
        (lambda g: {"y": g.y * g.train_mask}, "validation nodes include 0 frauds"),
        (lambda g: {"val_mask": g.train_mask}, "share some nodes"),
        (lambda g: {"edge_index": None}, "edge_index"),
        (lambda g: {"edge_type": g.edge_type[1:]}, "edge_type"),
        (lambda g: {"categorical": g.categorical[1:]}, "categorical"),
    ],
)
def test_a_refused_fit_keeps_the_model(detector, graph, change, message):
    model = detector.model
    with pytest.raises(ValueError, match=message):
        detector.fit(changed(graph, **change(graph)))
    assert detector.model is model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"x": g.x[:, 1:], "categorical": None}, "fitted on 6 features"),
        (lambda g: {"edge_type": g.edge_type + 1}, "has the type 2"),
        (lambda g: {"edge_type": None}, "no 'edge_type'"),
    ],
)
def test_refuses_to_score_another_kind_of_graph(detector, graph, change, message):
    with pytest.raises(ValueError, match=message):
        detector.predict_proba(changed(graph, **change(graph)))


def test_misuse(graph):
    with pytest.raises(RuntimeError, match="not fitted"):
        BLSDetector().predict_proba(graph)
    with pytest.raises(TypeError, match="to_homogeneous"):
        BLSDetector().fit(HeteroData())
