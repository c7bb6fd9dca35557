import math

import pytest
import torch
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close
from torch_geometric.data import Data

from torch_bls.detector.features.encoder import Encoder, piecewise_linear
from torch_bls.detector.features.inputs import Context
from torch_bls.detector.features.label_features import LabelFeatures
from torch_bls.detector.features.labels import hold_out, training_split
from torch_bls.detector.features.past_labels import PastLabelFeatures
from torch_bls.detector.features.relations import Layout, neighbor_mean
from torch_bls.detector.model.calibration import Blend
from torch_bls.detector.model.ratios import useful_ratios
from torch_bls.detector.report.leaks import single_column_aucs
from torch_bls.detector.tables.summaries import Feature


def test_numbers_become_their_ranks():
    x = torch.stack([(20 * torch.randn(3000)).exp(), torch.randint(4, (3000,))], dim=1)
    encoded = Encoder.fit(x, torch.tensor([False, False]))(x)
    expected = torch.tensor((rankdata(x, axis=0) - 0.5) / 3000).float()
    assert_close(encoded, expected, atol=1e-3, rtol=0)


def test_missing_values_and_categories():
    nan = math.nan
    x = torch.tensor([[nan, 7], [nan, 7], [nan, 7], [nan, 3]]).repeat(10, 1)
    encoder = Encoder.fit(x, torch.tensor([False, True]))
    encoded = encoder(torch.tensor([[nan, 7], [nan, 3], [nan, 5]]))
    assert encoded[:, 2:].tolist() == [[1, 1, 0], [1, 0, 1], [1, 0, 0]]
    assert encoded[0, 1] > encoded[1, 1] > encoded[2, 1] == 0
    assert encoded[:, 0].tolist() == [0.5] * 3


def test_piecewise_linear():
    filled = piecewise_linear(torch.tensor([[0.375, 1.0]]), 4) + 0.5
    assert filled.tolist() == [[1, 0.5, 0, 0, 1, 1, 1, 1]]


def dense(relation, size):
    return neighbor_mean(relation, torch.eye(size)) > 0


def test_relations_merge_directions_repeats_and_rare_relations():
    edge_type = torch.repeat_interleave(torch.tensor([3, 50, 4, 60, 70, 80, 5]))
    edges = torch.randint(30, (2, len(edge_type)))
    data = Data(edge_index=edges, edge_type=edge_type, num_nodes=30)
    layout = Layout.fit(data)
    assert layout.names == ["1", "3", "4", "5", "other relations", "incoming"]
    groups = [[1], [3], [4], [5], [0, 2, 6], list(range(7))]
    for name, group, relation in zip(
        layout.names, groups, layout.relations(data), strict=True
    ):
        expected = torch.zeros(30, 30, dtype=torch.bool)
        for (source, target), kind in zip(edges.t(), edge_type, strict=True):
            if kind in group and source != target:
                expected[target, source] = True
        expected = expected if name == "incoming" else expected | expected.t()
        assert torch.equal(dense(relation, 30), expected)


@pytest.mark.parametrize("most", [500, 2**25])
@pytest.mark.parametrize("timed", [False, True])
def test_label_features_equal_dense_sums(timed, most, monkeypatch):
    monkeypatch.setattr("torch_bls.detector.features.label_features._MAX_COUNTS", most)
    size, rate = 80, 0.3
    data = Data(edge_index=torch.randint(size, (2, 300)), num_nodes=size)
    relation = Layout.fit(data).relations(data)[0]
    y, time = torch.randint(-1, 2, (size,)), torch.randint(40, (size,)).double()
    labels = LabelFeatures(y, rate, torch.arange(size))
    reads = (labels.fold[:, None] != labels.fold) & (y >= 0)
    if timed:
        labels = PastLabelFeatures(y, rate, time, delay=3)
        reads = (time[:, None] > time + 3) & (y >= 0)

    def excess(reach, prior):
        return (reach * reads) @ (y - rate) / ((reach * reads).sum(dim=1) + prior)

    one = dense(relation, size).float()
    mean = one / one.sum(dim=1, keepdim=True).clamp(min=1)
    two = one @ (mean * reads if timed else mean)
    labels.of_neighbors([relation], out := torch.empty(size, 3))
    near, _, far = out.t()
    assert_close(near, excess(one, 1))
    assert_close(far, two @ (y - rate) / (two.sum(1) + 1) if timed else excess(two, 1))
    value = torch.randint(5, (size,)).double()
    column = value.masked_fill(value == 0, math.nan)
    assert_close(labels.of_equals(column), excess((value[:, None] == value).float(), 5))


@pytest.mark.parametrize("stride", [1, 16, 2**20])
def test_folds_are_even_whatever_the_numbering(stride):
    fold = LabelFeatures(torch.zeros(3200), 0, stride * torch.arange(3200)).fold
    assert fold.bincount(minlength=16).min() > 150


def test_validation_takes_the_latest_nodes():
    y, time = torch.randint(-1, 2, (600,)), torch.randint(50, (600,))
    train, val = training_split(Data(y=y, time=time, num_nodes=600), y, seed=0)
    assert time[train].max() < time[val].min()
    assert torch.equal(train | val, y >= 0)
    assert 0.15 < val.sum() / (y >= 0).sum() < 0.23


def test_a_split_follows_the_keys():
    y, key = (torch.rand(3000) < 0.2).long(), torch.arange(3000) * 7

    def drawn(nodes, seed=0):
        mask = hold_out(Data(key=key[nodes], num_nodes=len(nodes)), y[nodes], 0.2, seed)
        return set(nodes[mask].tolist())

    usual = drawn(torch.arange(3000))
    assert y[list(usual)].sum() == round(0.2 * int(y.sum()))
    assert drawn(torch.randperm(3000)) == usual
    assert len(drawn(torch.arange(10, 3000)) ^ usual) <= 10
    assert len(drawn(torch.arange(3000), seed=1) & usual) < 0.3 * len(usual)


def test_the_context_equals_dense_means(monkeypatch):
    monkeypatch.setattr("torch_bls.detector.features.inputs._MAX_VALUES", 130)
    data, own = (
        Data(edge_index=torch.randint(60, (2, 40)), num_nodes=60),
        torch.rand(60, 5),
    )
    for relation in Layout.fit(data).relations(data):
        mean = torch.tensor(relation.toarray())
        mean /= mean.sum(dim=1, keepdim=True).clamp(min=1)
        row, means = Context.of(relation, own)
        assert len(means) == 1 + mean.any(dim=1).sum()
        assert_close(means[row], torch.stack([mean @ own, mean @ mean @ own], 1).half())


def test_validation_finds_a_ratio_only_where_there_is_one():
    x, nodes = torch.randn(3000, 4).exp(), torch.arange(3000).split(2000)
    numeric = torch.tensor([True, False, False, False])
    assert useful_ratios(x, numeric, (x[:, 1] > 2 * x[:, 3]).long(), *nodes, 0)[0] == (
        1,
        3,
    )
    assert not useful_ratios(
        x, numeric, (x[:, 1] + x[:, 0].log() > 2).long(), *nodes, 0
    )


def test_times_that_allow_no_split():
    y = (torch.arange(100) < 30).long()
    with pytest.raises(ValueError, match="too few different times"):
        hold_out(Data(node_time=torch.zeros(100), num_nodes=100), y, 0.2, 0)
    # The latest labels hold no fraud, so the part reaches back to the last three.
    late = hold_out(Data(node_time=torch.arange(100), num_nodes=100), y, 0.2, 0)
    assert torch.equal(late, torch.arange(100) >= 27)


def test_the_blend_is_a_logistic_regression():
    logits = 3 * torch.randn(20_000, 2) + 2
    y = (logits @ torch.tensor([0.2, 0.6]) - 4).sigmoid().bernoulli()
    expected = LogisticRegression().fit(logits, y).predict_proba(logits)[:, 1]
    assert (Blend.fit(logits, y)(logits) - torch.tensor(expected)).abs().max() < 0.02


def test_the_leak_check_sees_curves_and_gaps_but_not_ids():
    y = (torch.rand(2000) < 0.1).long()
    noise = torch.randn(2000)
    columns = {
        "curve": (noise + 9 * y * noise.sign(), False),
        "gap": (noise.masked_fill(y == 0, math.nan), False),
        "category": (torch.randint(20, (2000,)) * 2 + y, True),
        "id": (torch.arange(2000), True),
        "noise": (noise, False),
    }
    features = (Feature(k, v.numpy(), kind) for k, (v, kind) in columns.items())
    found = {name: auc for name, _, auc in single_column_aucs(features, y)}
    assert min(found[name] for name in ("curve", "gap", "category")) > 0.97
    assert max(found["id"], found["noise"]) < 0.6
