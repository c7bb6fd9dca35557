import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torch_bls.meta import class_balanced_loss, focal_loss


@pytest.fixture(params=[1, 2, 4])
def task(request, device):
    """Logits, labels, a mask, and the same with a logit for each class, all known."""
    logits = torch.randn(80, request.param, device=device).double()
    y = torch.randint(-1, max(request.param, 2), (80,), device=device)
    mask = torch.rand(80, device=device) < 0.7
    known = mask & (y >= 0)
    wide = F.pad(logits, (1, 0)) if request.param == 1 else logits
    return (logits, y, mask), wide[known], y[known]


def test_focal_loss_by_its_formula(task):
    inputs, logits, y = task
    p = logits.softmax(dim=1).gather(1, y[:, None]).flatten()
    wanted = -torch.where(y > 0, 0.25, 0.75) * (1 - p) ** 1.5 * p.log()
    assert_close(focal_loss(*inputs, gamma=1.5), wanted.mean())
    assert_close(2 * focal_loss(*inputs, 0, 0.5), F.cross_entropy(logits, y))


@pytest.mark.parametrize("beta", [0, 0.9, 1])
def test_class_balanced_loss_by_torchs_class_weights(task, beta):
    inputs, logits, y = task
    effective = [sum(beta**i for i in range(n)) for n in y.bincount()]
    wanted = F.cross_entropy(logits, y, 1 / logits.new_tensor(effective))
    assert_close(class_balanced_loss(*inputs, beta=beta), wanted)


@pytest.mark.parametrize(
    "loss",
    [lambda *a: 4 * focal_loss(*a, 0.5), class_balanced_loss],  # alpha is 1/4
)
@pytest.mark.parametrize(
    ("labels", "wanted", "slopes"),
    [([1, 0], 0, [0, 0]), ([1, 1], 100, [0, -0.5]), ([-1, -1], 0, [0, 0])],
)
def test_saturated_logits_and_missing_classes(loss, labels, wanted, slopes):
    logits = torch.tensor([200.0, -200.0], requires_grad=True)
    value = loss(logits, torch.tensor(labels), torch.arange(2))
    value.backward()
    assert value.item() == pytest.approx(wanted)
    assert logits.grad.tolist() == pytest.approx(slopes)


def test_bad_arguments():
    inputs = torch.zeros(2), torch.tensor([0, 1]), torch.arange(2)
    with pytest.raises(ValueError, match="'gamma'"):
        focal_loss(*inputs, gamma=-1)
    with pytest.raises(ValueError, match="'beta'"):
        class_balanced_loss(*inputs, beta=2)
    with pytest.raises(ValueError, match="holds the label 2"):
        focal_loss(inputs[0], 2 * inputs[1], inputs[2])
