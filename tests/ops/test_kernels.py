"""The kernels and their gradients against plain torch and its autograd."""

import os

import pytest
import torch
from helpers import make_edges, threads
from kernel_cases import assert_equals_plain, make_cases, make_neighbors, results_of
from torch.testing import assert_close

from torch_bls.ops import kernels, plain, reference
from torch_bls.ops.aggregate import aggregate, spread, sums_in_blocks
from torch_bls.ops.attention import SCALAR, attend
from torch_bls.ops.graph import Neighbors, graph_of
from torch_bls.ops.select import select

# tests/csrc runs the CUDA kernels' source on CPU tensors.
EMULATES_CUDA = os.environ.get("TORCH_BLS_TEST_LIBRARY", "").endswith("cuda.so")


@pytest.mark.parametrize(
    ("dtype", "heads", "channels", "classes", "is_sorted"),
    [(torch.float32, 1, 8, 1, False), (torch.float64, 2, 3, 3, True)],
)
def test_every_tier(device, dtype, heads, channels, classes, is_sorted):
    degrees = [0, 1, 2, 9, 33, 1025, 0, 2100, 1024, 5]
    cols = 50 if is_sorted else 2  # Two sources are hubs against the edges.
    neighbors = make_neighbors(device, degrees, cols, is_sorted, classes)
    assert_equals_plain(neighbors, dtype, heads, channels)


@pytest.mark.parametrize("channels", [1, 3, 4, 8, 15, 16, 17, 31, 48, 65, 140, 256])
@pytest.mark.parametrize("heads", [1, 2, 5])
def test_any_width(device, heads, channels):
    rho = 1 if channels % 3 == 0 else 0.6
    neighbors = make_neighbors(
        device, [0, 5, 18, 2, 40], 9, channels % 2, heads, rho, heads < 5
    )
    assert_equals_plain(neighbors, torch.float32, heads, channels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("heads", "channels"), [(3, 5), (1, 150)])
def test_any_stored_type(device, dtype, heads, channels):
    assert_equals_plain(
        make_neighbors(device, [0, 5, 18, 2], 9), dtype, heads, channels
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_read_and_rounded_as_torch_does(device, dtype):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(1, -1)
    loop = Neighbors(graph_of(torch.zeros(2, 1, device=device).long(), 1, 1, True))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(aggregate(loop, every, dtype=torch.float32), every.float(), **exactly)
    x = every.float() * (1 + torch.randint_like(every, 64).float() / 4096)
    assert_close(aggregate(loop, x, dtype=dtype), x.to(dtype), **exactly)
    star = Neighbors(graph_of(torch.zeros(2, 4096, device=device).long(), 1, 1, True))
    assert spread(star, every.new_ones(1, 1)) == 4096  # A sum in halves would stall.


def test_same_result_on_any_thread_count(device):
    degrees = torch.empty(1000).log_normal_(2, 1.3).long().tolist()
    neighbors = make_neighbors(device, [*degrees, 9000], 3000)
    for name, (ours, _, inputs) in make_cases(neighbors, torch.float32, 2, 9).items():
        with threads(1):
            first = results_of(ours, inputs)
        with threads(5):
            second, third = (results_of(ours, inputs) for _ in range(2))
        assert_close(second, third, rtol=0, atol=0)
        assert_close(first, second, rtol=1e-4, atol=1e-3, msg=name)


@pytest.mark.parametrize(
    ("dtype", "channels", "rows", "options"),
    [
        (torch.float32, 70, 1100, {}),
        (torch.float32, 9, 800, {"classes": 2, "added": False, "is_sorted": True}),
        (torch.bfloat16, 20, 1100, {"rho": 1}),
        (torch.float64, 5, 1100, {"classes": 3}),
    ],
)
def test_dense_graphs_run_in_blocks(monkeypatch, dtype, channels, rows, options):
    plan, plans = kernels.plan_blocks, []

    def plan_small_blocks(*args):
        plans.append(plan(*args[:5], 2**11, args[6]))
        return plans[-1]

    monkeypatch.setattr(kernels, "plan_blocks", plan_small_blocks)
    degrees = [0, *torch.randint(180, (rows - 4,)).tolist(), 4000, 0, 0]
    with threads(2):
        neighbors = make_neighbors("cpu", degrees, 1100, **options)
        assert_equals_plain(neighbors, dtype, 1 + (channels < 10), channels)
    assert len(plans) >= 4
    assert all(plans)


def test_blocks_schedule_each_clique_together():
    member = torch.randperm(4000).view(40, 100)
    pairs = torch.cartesian_prod(torch.arange(100), torch.arange(100)).t()
    edges = torch.cat(
        [member[:, pairs].transpose(0, 1).flatten(1), make_edges(4000)], 1
    )
    rows = graph_of(edges, 4000, 4000, True).blocks(kernels.LOOPS, 256, False)[3]
    clique = (member.flatten().argsort() // 100)[rows]
    assert len(clique.unique_consecutive()) < 200  # of nearly 4,000 in any other order


def test_runs_of_rows_of_every_tier(device):
    neighbors = make_neighbors(device, [3, 2500, 0, 1500, 7, 4200])
    x, blocks = (
        torch.randn(50, 3, device=device),
        [slice(0, 2), slice(2, 2), slice(2, 6)],
    )
    parts = sums_in_blocks(neighbors, False, x, (None,) * 5, x.dtype, blocks)
    assert_close(torch.cat(list(parts)), spread(neighbors, x))


def test_a_dropped_neighbor_is_never_read(device):
    graph = graph_of(torch.tensor([[0, 1], [0, 0]], device=device), 2, 1, False)
    prob = torch.tensor([0.0, 1.0], device=device)
    neighbors = select(graph, (prob, prob[:1]), torch.tensor(0.5))
    x = torch.tensor([[3.0], [torch.nan]], device=device)
    assert spread(neighbors, x) == attend(neighbors, SCALAR, 1, x, x[:1], x) == 3


@pytest.mark.parametrize("rows", [0, 40])
def test_no_edges(device, rows):
    for added in (False, True):
        assert_equals_plain(
            make_neighbors(device, [0] * rows, added=added), torch.float32, 3, 5
        )


@pytest.mark.parametrize("offset", [0, -1e4, 1e4])
def test_softmax_is_accurate_over_its_range(device, offset):
    sources = torch.arange(320, device=device)
    neighbors = Neighbors(graph_of(torch.stack([sources, sources * 0]), 320, 1, False))
    z, eye = offset - sources[:, None] / 4, torch.eye(320, device=device)
    alpha = attend(neighbors, SCALAR, 1, z, z.new_zeros(1, 1), eye)
    assert_close(alpha.double().t(), z.double().softmax(dim=0), rtol=2e-6, atol=0)


POINTERS, COLUMNS, SLOTS = range(3)
each_array = pytest.mark.parametrize("array", [POINTERS, COLUMNS, SLOTS])
each_wrong_index = pytest.mark.parametrize("value", [-1, -(2**31), 10**6])


def break_index(neighbors, array, position, value):
    for csr in (neighbors.graph.by_source, neighbors.graph.by_target):
        csr[array][position] = value


def select_again(neighbors):
    return select(neighbors.graph, neighbors.selection[:2], torch.tensor(0.6))


@pytest.mark.skipif(EMULATES_CUDA, reason="the CUDA kernels cannot raise")
@each_array
@each_wrong_index
def test_a_broken_index_raises_on_the_cpu_if_it_is_read(array, value):
    neighbors = make_neighbors("cpu", [6, 3, 40], 9)
    cases = make_cases(neighbors, torch.float32, 2, 4)
    intact = {name: results_of(ours, x) for name, (ours, _, x) in cases.items()}
    break_index(neighbors, array, 1, value)
    message = "pointers must ascend" if array == POINTERS else "out of range"
    for name, (ours, _, inputs) in cases.items():
        if array == SLOTS and name not in ("weighted", "scalar"):  # no data by edge
            assert_close(results_of(ours, inputs), intact[name], rtol=0, atol=0)
        else:
            with pytest.raises(RuntimeError, match=message):
                ours(*inputs)
    if array == SLOTS:
        found = select_again(neighbors).selection
        assert_close(found, neighbors.selection, equal_nan=True)
    else:
        with pytest.raises(RuntimeError, match=message):
            select_again(neighbors)


@each_array
@each_wrong_index
def test_a_broken_index_is_skipped_on_a_gpu(device, array, value):
    if device.type != "cuda" and not EMULATES_CUDA:
        pytest.skip("the CPU kernels raise")
    neighbors = make_neighbors(device, [6, 3, 40], 9)
    cases = make_cases(neighbors, torch.float32, 2, 4)
    intact = {name: theirs(*x) for name, (_, theirs, x) in cases.items()}
    slots, is_kept = neighbors.graph.by_target[SLOTS].long(), plain.mask(neighbors)
    position = 1 if array == POINTERS else int(is_kept[slots].nonzero()[0])
    # The pointer between the first two rows takes all nine entries of both with it.
    is_kept[slots[:9] if array == POINTERS else slots[position]] = False
    x, ones = torch.randn(9, 3, device=device), torch.ones_like(is_kept).float()
    rest = aggregate(neighbors, x, is_kept.float())

    break_index(neighbors, array, position, value)
    assert_close(aggregate(neighbors, x, ones), rest)
    for name, (ours, _, inputs) in cases.items():
        out, *_ = results_of(ours, inputs)  # The sanitizers watch the backward pass.
        assert_close(out[2], intact[name][2], rtol=1e-4, atol=1e-4)
    found = select_again(neighbors).selection
    assert torch.equal(found.degree[:, 2], neighbors.selection.degree[:, 2])


@pytest.mark.parametrize("count", [0, 100, 100_000])
def test_compress_and_transpose(device, count):
    col, row = make_edges(40, 25, count=count, device=device)
    ptr, sources, id = csr = kernels.compress(row, col, 25, 40)
    assert id.tolist() == sorted(range(len(row)), key=row.tolist().__getitem__)
    assert torch.equal(sources.long(), col[id])
    assert torch.equal(ptr.diff().long(), row.bincount(minlength=25))
    assert_close(csr, reference.compress(row, col, 25, 40))
    for ids in (id, None):
        args = ptr, sources, ids, 40
        assert_close(kernels.transpose(*args), reference.transpose(*args))


def test_fingerprint_sees_every_edit_and_swap(device):
    values = torch.randint(5, (1500,), device=device)
    prints = {int(kernels.fingerprint(values))}
    for i in range(0, 1500, 7):
        edited = values.clone()
        edited[i] += 1
        prints.add(int(kernels.fingerprint(edited)))
    prints.add(int(kernels.fingerprint(values.roll(512))))
    prints.add(int(kernels.fingerprint(values.flip(0))))
    assert len(prints) == 3 + len(range(0, 1500, 7))
    assert int(kernels.fingerprint(values.clone())) in prints


def test_opcheck(device):
    col, row = edges = make_edges(9, device=device)
    ops, opcheck = torch.ops.torch_bls, torch.library.opcheck
    opcheck(kernels.compress, (row, col, 9, 9))
    opcheck(kernels.transpose, (*kernels.compress(row, col, 9, 9), 9))
    opcheck(kernels.fingerprint, (row,))

    recipe, x = ([edges], [9, 9, 1, 0]), torch.rand(9, 4, device=device)
    graph, rho = (*recipe, ops.graph_token(*recipe)), torch.tensor(0.5)
    found = ops.thresholds(*graph, [], False, True, x, x, rho, None)
    neighbors = *graph, [x, x, *found], True, False
    job = 1, 2, x, x, x, x[:1], None, 0.2, 0.0, None
    softmax, out, _ = ops.attend_edges(*neighbors, *job, None, True)
    for operator, *args in [
        (ops.thresholds, x, x, rho, None),
        (ops.edge_mask,),
        (ops.count_edges,),
        (ops.last_loops,),
        (ops.degree_scale, -0.5, torch.float64),
        (ops.sum_edges, True, x, *[None] * 5, torch.bfloat16),
        (ops.dot_edges, x, x),
        (ops.attend_edges, *job, None, True),
        (ops.attend_edges_backward, *job, softmax, out, x),
    ]:
        opcheck(
            operator, (*neighbors, *args), test_utils=["test_schema", "test_faketensor"]
        )
