"""The kernels that follow no edges, against torch in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from broken_calls import count_refusals
from helpers import threads
from torch.testing import assert_close

from torch_bls.ops import kernels, products
from torch_bls.ops.cross_entropy import weighted_cross_entropy
from torch_bls.ops.library import KERNELS

pytestmark = pytest.mark.skipif("cpu" not in KERNELS, reason="needs the kernels")
WIDTHS = [0, 1, 2, 3, 15, 16, 17, 33, 64, 70, 130]


@pytest.fixture(params=[True, False], ids=["kernel", "torch"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(products, "_HAS_KERNEL", request.param)


def draw_matrix(rng, rows, width):
    """Its rows may have gaps between them, which hold NaN."""
    gap = rng.choice([0, 0, 3])
    return F.pad(torch.randn(rows, width), (0, gap), value=torch.nan)[:, :width]


def draw_layer(seed):
    """Inputs with fewer and more rows than the gradient, and their weights."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    count, width = rng.choice([0, 1, 7, 73, 150, 1500]), WIDTHS[1 + seed % 10]
    xs = [
        draw_matrix(rng, rng.choice([0, count // 3, count, count + 5]), depth)
        for depth in rng.sample(WIDTHS, rng.choice([1, 2, 3]))
    ]
    weights = [draw_matrix(rng, width, x.size(1)) for x in xs]
    bias = rng.choice([None, torch.randn(width)])
    return xs, weights, bias, draw_matrix(rng, count, width)


def padded(x, count):
    return F.pad(x.double(), (0, 0, 0, max(count - len(x), 0)))[:count]


@pytest.mark.parametrize("seed", range(40))
def test_products_treat_missing_rows_as_zero(either_path, seed):
    xs, weights, bias, grad = draw_layer(seed)
    count, whole = len(grad), [padded(x, len(grad)) for x in xs]
    out = sum(x @ weight.double().t() for x, weight in zip(whole, weights, strict=True))
    wanted = [out if bias is None else out + bias] * 2
    wanted += [grad.double().t() @ x for x in whole] + [grad.double().sum(0)]
    with threads(1 + seed % 3):
        found = [
            products.product(xs, weights, bias, count),
            products.product(xs, [w.t() for w in weights], bias, count, True),
            *products.weight_gradients(grad, xs, True),
        ]
    assert_close(found, [each.float() for each in wanted], rtol=1e-5, atol=3e-4)


@pytest.mark.parametrize("width", [1, 2, 20])
def test_a_row_depends_neither_on_its_place_nor_on_the_threads(width):
    """Equal nodes must get equal pseudo labels, or their tie would be broken."""
    x, weight = torch.randn(1, 37).repeat(3001, 1), torch.randn(width, 37)
    grad, results = torch.randn(3001, width), []
    for count in 1, 3:
        with threads(count):
            out = kernels.product([x], [weight], None, False, len(x))
            results.append(kernels.weight_gradients(grad, [x], True))
        assert out.equal(out[:1].expand_as(out))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("width", [1, 70])
@pytest.mark.parametrize("used", [0, 1, 287, 288, 2500, 4999, 5000])
@pytest.mark.parametrize("value", [1e-40, -1.0, torch.nan])
def test_only_the_last_rows_of_zeros_are_cut(width, used, value):
    grad = draw_matrix(random.Random(used), 5000, width).fill_(-0.0)
    grad[:used:997, 0] = grad[max(used - 1, 0) : used, -1] = value
    with threads(3):
        assert kernels.used_rows(grad) == used


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [1, 2, 3])
@pytest.mark.parametrize("scale", [0.01, 3, 200])
def test_the_weighted_cross_entropy_equals_torchs(dtype, columns, scale):
    logits = (scale * torch.randn(30, columns, dtype=dtype)).requires_grad_()
    rows, y, weight = torch.randint(35, (70,)), torch.randint(3, (70,)), torch.rand(70)
    inside, exact = rows < 30, logits.double()
    exact = F.pad(exact, (1, 0)) if columns == 1 else exact
    classes = y[inside].clamp(max=exact.size(1) - 1)
    losses = F.cross_entropy(exact[rows[inside]], classes, reduction="none")

    def derivatives(loss):
        (first,) = torch.autograd.grad(3 * loss, logits, retain_graph=True)
        (again,) = torch.autograd.grad(loss, logits, create_graph=True)
        return loss.to(dtype), first, torch.autograd.grad(again.square().sum(), logits)

    found = derivatives(weighted_cross_entropy(logits, rows, y, weight))
    assert_close(found, derivatives((weight[inside] * losses).sum()))


def test_a_logit_that_is_nan_shows_in_the_loss_only_if_it_is_used():
    logits = torch.tensor([[0.0], [torch.nan]])
    y, weight = torch.tensor([1]), torch.ones(1)
    losses = [
        weighted_cross_entropy(logits, torch.tensor([r]), y, weight) for r in (0, 1)
    ]
    assert_close(losses, [torch.tensor(2.0).log(), logits[1, 0]], equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
def test_fuzz_broken_calls_raise_or_return(seed):
    """tests/csrc adds the sanitizers."""
    xs, weights, bias, grad = draw_layer(seed)
    rows = torch.randint(9, (20,))
    calls = {
        kernels.product: (xs, weights, bias, False, len(grad)),
        kernels.weight_gradients: (grad, xs, True),
        kernels.used_rows: (grad,),
        kernels.binary_cross_entropy: (torch.randn(9, 2), rows, rows % 2, rows / 9),
    }
    assert count_refusals(random.Random(seed), calls) > 10
