"""The reweighter with a user's own logits, loss, weights and rule."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn import Linear, Sequential, Sigmoid
from torch.testing import assert_close

from torch_bls import MetaReweighter


@pytest.fixture
def task(device):
    x = torch.randn(120, 3, dtype=torch.float64, device=device)
    nodes = torch.arange(120, device=device)
    return x, (x[:, 0] + x[:, 1].sign() > 1).long(), nodes < 80, nodes >= 80


class Net(torch.nn.Module):
    def __init__(self, finish, classes=1):
        super().__init__()
        self.head, self.skip, self.finish = (
            Linear(3, classes),
            Linear(3, classes),
            finish,
        )

    def forward(self, x):
        return self.finish(self.head(x.tanh()), self.skip(x))


def bce(logits, y):
    return F.binary_cross_entropy_with_logits(
        logits[:, 0], y.double(), reduction="none"
    )


CHANGES = {
    "scaled": lambda z, skip: z / 3,
    "shifted": lambda z, skip: z - 2,
    "skip path": lambda z, skip: z + skip,
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_that_the_model_changes_after_its_head(task, change):
    x, y, train, meta = task
    model = Net(CHANGES[change]).to(x)
    reweighter = MetaReweighter(model, rule="paper", lr=0, min_weight=0)
    loss = reweighter(logits := model(x), y, train, meta)
    assert_close(loss, reweighter.weights @ bce(logits, y)[train])

    def gradient(loss):
        parts = torch.autograd.grad(loss, model.head.parameters(), retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    each = bce(logits, y)
    worth = torch.stack([gradient(one) for one in each[train]]) @ gradient(
        each[meta].sum()
    )
    assert_close(reweighter.weights, worth.relu() / worth.relu().sum())


SQUASHED = {
    "sigmoid": lambda: Net(lambda z, skip: z.sigmoid()),
    "flat sigmoid": lambda: Net(lambda z, skip: z.sigmoid().flatten()),
    "two sigmoids": lambda: Net(lambda z, skip: z.sigmoid(), 2),
    "softmax of a sum": lambda: Net(lambda z, skip: (z + skip).softmax(1), 2),
    "sigmoid of a sum": lambda: Net(lambda z, skip: (9 * z + skip).sigmoid()),
    "in the head": lambda: Sequential(Linear(3, 1), Sigmoid()),
}


@pytest.mark.parametrize("name", SQUASHED)
@pytest.mark.parametrize("with_meta", [False, True])
def test_probabilities_are_refused(task, name, with_meta):
    x, y, train, meta = task
    model = SQUASHED[name]().to(x)
    reweighter = MetaReweighter(model)
    with pytest.raises(ValueError, match="remove the sigmoid"):
        reweighter(model(x), y, train, meta if with_meta else None)


@pytest.mark.parametrize("level", [0, 0.5, 0.659])
def test_logits_that_happen_to_lie_between_0_and_1(task, level):
    x, y, train, meta = task
    head = Linear(3, 1).to(x)
    torch.nn.init.constant_(head.bias, level)
    reweighter = MetaReweighter(head)
    loss = reweighter(logits := head(0 * x), y, train, meta)
    assert_close(loss, reweighter.weights @ bce(logits, y)[train])


def test_own_loss_and_weights(task):
    x, y, train, meta = task
    head, amount = Linear(3, 1).to(x), x[:, 2].exp().where(train, torch.nan)
    reweighter = MetaReweighter(head, loss_fn=lambda z, y: (z.sigmoid() - y).square())
    logits = head(x).flatten()
    loss = reweighter(logits, y.double(), train, meta, weight=amount)
    theta = amount[train] / y[train].bincount()[y[train]]
    assert_close(reweighter.weights, theta / theta.sum(), rtol=1e-6, atol=0)
    assert_close(loss, reweighter.weights @ (logits.sigmoid() - y).square()[train])

    for weight, fault in ((-amount, "not negative"), (amount[train], "for each")):
        with pytest.raises(ValueError, match=fault):
            reweighter(head(x), y, train, weight=weight)
    assert reweighter.state_dict()["steps"] == 1
    reweighter.loss_fn = F.mse_loss
    with pytest.raises(ValueError, match="reduction='none'"):
        reweighter(head(x).flatten(), y.double(), train)


def test_own_rule(task):
    x, y, train, _ = task
    head = Linear(3, 1).to(x)
    reweighter = MetaReweighter(head, rule=lambda z, y: (-bce(z, y)).exp())
    loss, each = reweighter(head(x), y, train), bce(head(x), y)[train]
    assert_close(loss, (-each).softmax(0) @ each)
    reweighter.load_state_dict(reweighter.state_dict())
    with pytest.raises(ValueError, match="rule='callable'"):
        MetaReweighter(head).load_state_dict(reweighter.state_dict())
    for rule, fault in ((lambda z, y: z, "one weight"), (lambda z, y: -y, "negative")):
        with pytest.raises(ValueError, match=fault):
            MetaReweighter(head, rule=rule)(head(x), y, train)
