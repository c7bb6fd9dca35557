import math
from fractions import Fraction

import pytest
import torch
from helpers import make_csr, threads
from torch.testing import assert_close

from torch_bls.ops import kernels, reference, select_neighbors
from torch_bls.ops.select import as_fraction

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def expected(rowptr, col, source, target, rho):
    rowptr, col, source, target = (t.cpu() for t in (rowptr, col, source, target))
    pair = source.view(len(source), -1), target.view(len(target), -1)
    row = torch.repeat_interleave(rowptr.diff())
    return reference.kept_edges(col, row, *pair, *as_fraction(rho))


def brute_force(rowptr, col, prob, rho):
    mask = []
    for i, neighbors in enumerate(col.tensor_split(rowptr[1:-1])):
        gaps = [sum(abs(prob[i] - prob[j])).item() for j in neighbors]
        keys = [(math.isnan(g), 0 if math.isnan(g) else g) for g in gaps]
        mask += [key <= sorted(keys)[math.ceil(rho * len(keys)) - 1] for key in keys]
    return mask


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_by_hand(device, dtype, index):
    rowptr = torch.tensor([0, 3, 3, 7, 8], dtype=index, device=device)
    col = torch.tensor([1, 2, 3, 3, 1, 0, 0, 1], dtype=index, device=device)
    prob = torch.tensor([0.5, 1, 0.25, 0], dtype=dtype, device=device)
    mask = select_neighbors(rowptr, col, prob, 0.5)
    assert mask.dtype == torch.bool
    assert mask.tolist() == [1, 1, 1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize("rho", [Fraction(1, 2), Fraction(3, 10), Fraction(1)])
def test_reference_against_brute_force(rho):
    rowptr, col = make_csr(torch.randint(25, (30,)).tolist(), 30)
    prob = torch.randint(4, (30, 3)) / 7
    prob[3, 1], prob[4, 0] = torch.nan, torch.inf
    mask = expected(rowptr, col, prob, prob, float(rho))
    assert mask.tolist() == brute_force(rowptr, col, prob, rho)


@pytest.mark.parametrize(
    ("rho", "degree", "kept"),
    [
        (0.3, 50, 15),
        (0.07, 100, 7),
        (5 / 6, 6, 5),
        (0.30000001192092896, 50, 15),  # as float32 holds 0.3
        (1.0, 9, 9),
        (0.999, 9, 9),
        (1e-9, 40, 1),
        (1e-300, 40, 1),
    ],
)
def test_count_is_exact(device, rho, degree, kept):
    rowptr, col = (
        torch.tensor([0, degree]).to(device),
        torch.randperm(degree).to(device),
    )
    prob = col / degree, torch.zeros(1, device=device)
    assert select_neighbors(rowptr, col, prob, rho).sum() == kept


# Each tier of each kernel, and both sides of every boundary between them.
DEGREES = [*range(20), 31, 32, 33, 127, 128, 129, 511, 512, 513, 1023, 1024, 1025]
DEGREES += [2047, 2048, 2049, 0, 4500, 3]


def make_prob(kind, size, classes):
    prob = torch.rand(size, classes, dtype=torch.float64)
    if kind == "ties":
        return (prob * 3).floor() / 2
    if kind == "constant":
        return prob * 0
    if kind == "special":
        values = [torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-42, -0.0, 3e38, 0.5]
        return torch.tensor(values, dtype=prob.dtype)[(prob * len(values)).long()]
    return prob


@pytest.mark.parametrize(
    ("kind", "dtype", "classes", "index", "rho"),
    [
        ("random", torch.float32, 1, torch.int64, 0.5),
        ("random", torch.float64, 3, torch.int32, 0.3),
        ("random", torch.float16, 2, torch.int32, 0.9),
        ("random", torch.bfloat16, 1, torch.int64, 0.01),
        ("random", torch.float32, 7, torch.int32, 0.999),
        ("ties", torch.float32, 2, torch.int32, 0.5),
        ("ties", torch.float64, 1, torch.int64, 0.7),
        ("constant", torch.float32, 1, torch.int32, 0.6),
        ("special", torch.float32, 1, torch.int64, 0.8),
        ("special", torch.float64, 2, torch.int64, 0.5),
        ("special", torch.float16, 1, torch.int64, 0.4),
        ("special", torch.bfloat16, 3, torch.int32, 0.2),
    ],
)
def test_every_tier(device, kind, dtype, classes, index, rho):
    rowptr, col = make_csr(DEGREES, 3000, device, index)
    source = make_prob(kind, 3000, classes).to(device, dtype)
    target = make_prob(kind, len(DEGREES), classes).to(device, dtype)
    mask = select_neighbors(rowptr, col, (source, target), rho)
    assert torch.equal(mask.cpu(), expected(rowptr, col, source, target, rho))


@pytest.mark.parametrize("mean_degree", [1, 3, 12])
def test_every_tier_on_sparse_graphs(device, mean_degree):
    degrees = torch.empty(700).exponential_(1 / mean_degree).long().tolist()
    rowptr, col = make_csr([*degrees, 1100, 2, 0], 703, device)
    prob = torch.rand(703, device=device).round(decimals=2)
    mask = select_neighbors(rowptr, col, prob, 0.5)
    assert torch.equal(mask.cpu(), expected(rowptr, col, prob, prob, 0.5))


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_on_any_thread_count(device, seed):
    torch.manual_seed(seed)
    degrees = torch.empty(2000).log_normal_(seed % 4, 1.2).long().tolist()
    rowptr, col = make_csr(degrees, 2000, device)
    prob = (
        torch.randn(2000, 1 + seed % 3)
        .mul(1 + seed)
        .sigmoid()
        .to(device, FLOATS[seed % 4])
    )
    rho = torch.rand(()).item()
    with threads(1 + seed % 5):
        mask = select_neighbors(rowptr, col, prob, rho)
    assert torch.equal(mask.cpu(), expected(rowptr, col, prob, prob, rho))


@pytest.mark.parametrize("order", ["ascending", "descending", "tied", "periodic"])
def test_hub_of_millions(device, order):
    size = 2**21
    ramp = torch.arange(size, device=device)
    values = {"ascending": ramp, "descending": size - ramp, "tied": ramp * 0}
    source = values.get(order, ramp % 8).float()
    rowptr = torch.tensor([0, size], device=device)
    mask = select_neighbors(rowptr, ramp, (source, source.new_zeros(1)), 0.5)
    wanted = {"descending": ramp >= size // 2, "periodic": ramp % 8 < 4}
    wanted["tied"] = ramp >= 0
    assert torch.equal(mask, wanted.get(order, ramp < size // 2))


@pytest.mark.parametrize("num_nodes", [0, 3])
def test_no_edges(device, num_nodes):
    rowptr, col = make_csr([0] * num_nodes, 1, device)
    prob = torch.rand(num_nodes, device=device)
    assert select_neighbors(rowptr, col, prob, 0.5).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("active", [True, False])
def test_thresholds_and_degrees_of_every_tier(device, dtype, active):
    degrees = [*range(12), 33, 300, 1100, 40_000 if dtype == torch.float32 else 0]
    rowptr, col = make_csr(degrees, 30, device)  # So many edges are self loops.
    col[rowptr[5] : rowptr[6]], col[rowptr[12] : rowptr[13]] = 5, 12
    prob = torch.rand(30, 1, dtype=dtype, device=device).round(decimals=1)
    args = (
        rowptr,
        col,
        True,
        prob,
        prob[-16:],
        2,
        5,
        torch.tensor(active).to(device),
        True,
    )
    assert_close(
        kernels.select(*args), reference.select(*args), rtol=0, atol=0, equal_nan=True
    )


def test_strided_and_mixed_input(device):
    rowptr, col = make_csr([5, 0, 40], 3, device)
    prob = torch.rand(2, 3, device=device, requires_grad=True).t()
    strided = col.repeat_interleave(2)[::2]
    mask = select_neighbors(rowptr.int(), strided, (prob, prob.double()), 0.5)
    assert torch.equal(mask, select_neighbors(rowptr, col, prob.double(), 0.5))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rowptr": [1, 2, 3]}, ValueError, "run from 0"),
        ({"rowptr": [0, 2, 4]}, ValueError, "run from 0"),
        ({"rowptr": [0, 2**40, 3]}, ValueError, "not decrease"),
        ({"rowptr": [0, -(2**62), 3]}, ValueError, "not decrease"),
        ({"rowptr": [0, 3]}, ValueError, "one entry more"),
        ({"rowptr": [0.0, 2, 3]}, TypeError, "int32 or int64"),
        ({"col": [0, 1, 2]}, IndexError, "index 2"),
        ({"col": [0, -1, 1]}, IndexError, "index -1"),
        ({"col": [0, 2**32, 1]}, IndexError, "out of range"),
        ({"col": [[0, 1, 1]]}, ValueError, "one dimension"),
        ({"prob": [0, 1]}, TypeError, "floating point"),
        ({"prob": [[], []]}, ValueError, r"\[N\] or \[N, C\]"),
        ({"rho": 0}, ValueError, "rho"),
        ({"rho": 1.01}, ValueError, "rho"),
        ({"rho": math.nan}, ValueError, "rho"),
    ],
)
def test_bad_input(device, change, error, message):
    args = {
        "rowptr": [0, 2, 3],
        "col": [0, 1, 1],
        "prob": [0.1, 0.2],
        "rho": 0.5,
    } | change
    args = {
        k: v if k == "rho" else torch.tensor(v, device=device) for k, v in args.items()
    }
    with pytest.raises(error, match=message):
        select_neighbors(**args)


def test_an_edited_graph_is_checked_again(device):
    rowptr, col = make_csr([2, 2], 2, device)
    prob = torch.rand(2, device=device)
    select_neighbors(rowptr, col, prob, 0.5)
    col[0] = 9
    with pytest.raises(IndexError):
        select_neighbors(rowptr, col, prob, 0.5)


def test_opcheck(device):
    rowptr, col = make_csr([3, 0, 20], 3, device)
    prob = torch.rand(3, 2, device=device)
    ops = torch.ops.torch_bls
    torch.library.opcheck(ops.select_neighbors, (rowptr, col, prob, prob, 0.5))


def test_the_twin_exports_with_dynamic_sizes():
    class Twin(torch.nn.Module):
        def forward(self, edges, prob):
            return reference.kept_edges(edges[0], edges[1], prob, prob, 1, 3)

    auto, example = torch.export.Dim.AUTO, (torch.randint(9, (2, 40)), torch.rand(9, 2))
    exported = torch.export.export(
        Twin(), example, dynamic_shapes=({1: auto}, {0: auto})
    )
    other = torch.randint(20, (2, 99)), torch.rand(20, 2).round(decimals=1)
    assert torch.equal(exported.module()(*other), Twin()(*other))


def test_compile(device, compiler):
    rowptr, col = make_csr([3, 0, 20], 3, device)
    prob = torch.rand(3, device=device)
    compiled = torch.compile(select_neighbors, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        compiled(rowptr, col, prob, 0.5), select_neighbors(rowptr, col, prob, 0.5)
    )
