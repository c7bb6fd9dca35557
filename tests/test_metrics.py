import pytest
import torch
from pytest import approx  # noqa: PT013
from sklearn.metrics import f1_score, recall_score

from torch_bls import metrics


def test_by_hand(device):
    y = torch.tensor([1, 0, 1, 0, 0, -1], device=device)
    score = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.1, torch.nan], device=device)
    assert metrics.auc(y, score) == approx(5 / 6)
    assert metrics.average_precision(y, score) == approx((1 + 2 / 3) / 2)
    assert metrics.g_mean(y, score) == approx((2 / 3) ** 0.5)
    assert metrics.g_mean(y, score, threshold=0.7) == approx((1 / 2 * 2 / 3) ** 0.5)
    assert metrics.f1_macro(y, score) == approx(4 / 5)
    assert metrics.best_threshold(y, score) == approx(0.6)
    assert [metrics.recall_at_k(y, score, k) for k in (1, None, 3, 99)] == [
        0.5,
        0.5,
        1,
        1,
    ]


@pytest.mark.parametrize("threshold", [-1, 0.3, 0.8, 2])
def test_against_scikit_learn(threshold):
    y, score = torch.randint(2, (200,)), torch.rand(200)
    alerts = score >= threshold
    recalls = recall_score(y, alerts, average=None)
    assert metrics.g_mean(y, score, threshold) == approx(recalls.prod() ** 0.5)
    wanted = f1_score(y, alerts, average="macro")
    assert metrics.f1_macro(y, score, threshold) == approx(wanted)


def test_ties_earn_no_recall_from_the_order_of_the_nodes():
    y = torch.tensor([1, 1, 0, 0, 0, 0, 0, 0])
    assert metrics.recall_at_k(y, torch.zeros(8)) == approx(2 / 8)


@pytest.mark.parametrize(
    ("y", "score", "message"),
    [
        ([0, 0], [0.1, 0.2], "both benign and fraud"),
        ([0, 1], [0.1, torch.nan], "not finite"),
        ([0, 1], [[0.1, 0.9]] * 2, "one score for each"),
    ],
)
def test_bad_input(y, score, message):
    with pytest.raises(ValueError, match=message):
        metrics.auc(torch.tensor(y), torch.tensor(score))
