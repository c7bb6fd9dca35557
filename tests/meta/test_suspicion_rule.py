import numpy as np
import pytest
import torch
from torch.nn import Linear
from torch.testing import assert_close

from torch_bls import BLSNet, MetaReweighter, metrics, select_meta_set
from torch_bls.data import synthetic_fraud_graph


def corrected(head, x, y, meta):
    """The logits after a step on the balanced meta loss, taken by autograd."""
    share = 0.5 / y[meta].bincount()[y[meta]].double()
    centred = x - share @ x[meta]
    change = torch.zeros(x.size(1), dtype=x.dtype, device=x.device, requires_grad=True)
    logits = head(x)[:, 0].detach()
    loss = torch.nn.functional.binary_cross_entropy_with_logits(
        (logits + centred @ change)[meta], y[meta].double(), share, reduction="sum"
    )
    [gradient] = torch.autograd.grad(loss, change)
    variance = share @ centred[meta].square().sum(dim=1)
    return (logits - 2 * centred @ gradient / variance).cpu().numpy()


def documented_weights(history, y, meta):
    """The method page's steps, in NumPy."""
    suspicion = np.average(history, axis=0, weights=np.arange(1, len(history) + 1))
    weight, is_fraud = np.ones(len(y)), y == 1
    if len(history) >= 5:
        top = np.sort(suspicion[is_fraud])[-round(0.2 * is_fraud.sum()) :]
        kappa = min(0.5, 2 * (suspicion[~is_fraud] >= top[0]).sum() / len(top))
        odds = kappa * np.exp(suspicion) * is_fraud.sum() / (~is_fraud).sum()
        weight = np.where(is_fraud, (1 + np.exp(-suspicion)) ** -0.4, 1 / (1 + odds))
        weight[meta] = 1
        weight = weight.clip(min=0.01)
    totals = np.where(is_fraud, weight[is_fraud].sum(), weight[~is_fraud].sum())
    return weight / (2 * totals), suspicion


@pytest.mark.parametrize("hidden", [0, 0.15, 0.5])
def test_against_the_documented_steps(device, hidden):
    data = synthetic_fraud_graph(600, fraud_rate=0.4, hidden=hidden).to(device)
    x, y = data.x[data.train_mask].double(), data.y[data.train_mask]
    nodes, head = torch.arange(len(y), device=device), Linear(16, 1).to(x)
    meta, history = nodes[:25], []
    reweighter, optimizer = MetaReweighter(head), torch.optim.SGD(head.parameters(), 1)
    for _ in range(12):
        history.append(corrected(head, x, y, meta))
        optimizer.zero_grad()
        reweighter(head(x), y, nodes, meta).backward()
        optimizer.step()
        wanted, suspicion = documented_weights(history, y.cpu().numpy(), meta.cpu())
        np.testing.assert_allclose(reweighter.weights.cpu(), wanted, rtol=1e-4)
    ids, score = reweighter.suspects()
    assert ids.tolist() == [i for i in np.argsort(-suspicion) if y[i] == 0]
    np.testing.assert_allclose(score.logit().cpu(), suspicion[ids.cpu()], atol=1e-4)


@pytest.mark.parametrize("rule", ["suspicion", "paper"])
def test_suspects_are_the_hidden_frauds(device, rule):
    data = synthetic_fraud_graph(2000, degree=6, fraud_rate=0.2).to(device)
    meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    model = BLSNet(16, 8, 1, "sage").to(device)
    reweighter = MetaReweighter(model, rule=rule)
    with pytest.raises(RuntimeError, match="before the first training step"):
        reweighter.suspects()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(30):
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)
        reweighter(logits, data.y, data.train_mask, meta).backward()
        optimizer.step()
    ids, score = reweighter.suspects()
    assert ids.sort().values.equal((data.train_mask & (data.y == 0)).nonzero()[:, 0])
    assert metrics.auc(data.y_true[ids], score) > 0.85


def run(x, y, steps=8):
    head, nodes = Linear(x.size(1), 2), torch.arange(len(y))
    reweighter = MetaReweighter(head)
    for _ in range(steps):
        reweighter(head(x), y, nodes, nodes[[0, -1]])
    return reweighter


def test_with_few_frauds_the_classes_are_only_balanced():
    y = (torch.arange(100) < 9).long()
    assert_close(run(torch.randn(100, 3), y).weights, 0.5 / y.bincount()[y])


@pytest.mark.parametrize("scale", [0, 1e6])
def test_constant_and_huge_features(scale):
    y = (torch.arange(100) < 30).long()
    weights = run(scale * torch.randn(100, 3), y).weights
    assert weights.min() > 0
    assert_close(torch.bincount(y, weights), torch.tensor([0.5, 0.5]))


def test_diagnostics():
    assert MetaReweighter(Linear(3, 2)).diagnostics() == {}
    y = (torch.arange(100) < 20).long()
    figures = run(torch.randn(100, 3), y, steps=1).diagnostics()
    assert figures["fraud_weight"].item() == pytest.approx(0.5)
    assert figures["effective_share"].item() == pytest.approx(4 * 0.2 * 0.8)
    assert figures["meta_loss"] > 0


def test_without_a_meta_set_the_logits_are_not_corrected():
    x, y = torch.randn(200, 3).double(), (torch.arange(200) < 60).long()
    head, history = Linear(3, 1).double(), []
    reweighter, optimizer = MetaReweighter(head), torch.optim.SGD(head.parameters(), 1)
    for _ in range(8):
        history.append(head(x)[:, 0].detach().numpy())
        optimizer.zero_grad()
        reweighter(head(x), y, y >= 0).backward()
        optimizer.step()
    wanted, _ = documented_weights(history, y.numpy(), [])
    np.testing.assert_allclose(reweighter.weights, wanted, rtol=1e-4)
    assert "meta_loss" not in reweighter.diagnostics()
    with pytest.raises(ValueError, match="needs a meta set"):
        MetaReweighter(head, rule="paper")(head(x), y, y >= 0)


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_review_changes_only_the_reviewed_nodes(in_batches):
    x, y = torch.randn(100, 3), (torch.arange(100) < 30).float()
    head, nodes = Linear(3, 2), torch.arange(100)
    reweighter = MetaReweighter(head)
    batch = (nodes, 100) if in_batches else ()
    for _ in range(8):
        reweighter(head(x), y, nodes, None, *batch)
    before = reweighter.suspects()[0].tolist()
    y[before[0]], y[before[1]], y[before[2]], y[0] = 1, -1, torch.nan, 0
    reweighter(head(x), y, nodes, None, *batch)
    after = reweighter.suspects()[0].tolist()
    after.remove(0)
    assert after == before[3:]
    assert reweighter.state_dict()["steps"] == 9


@pytest.mark.parametrize("size", [99, 100])
def test_another_graph_needs_its_global_ids(size):
    graphs = [torch.arange(100) < 30, torch.arange(size) > 70]
    head = Linear(3, 2)
    reweighter = MetaReweighter(head)

    def step(y, *args):
        reweighter(head(torch.randn(len(y), 3)), y, torch.arange(len(y)), None, *args)

    step(graphs[0])
    with pytest.raises(ValueError, match="global ids as 'n_id'"):
        step(graphs[1])
    for _ in range(4):
        step(graphs[0], torch.arange(100))
        step(graphs[1], torch.arange(size) + 100)
    assert reweighter.weights.unique().numel() > 50
    assert len(reweighter.suspects()[0]) == 70 + 71
