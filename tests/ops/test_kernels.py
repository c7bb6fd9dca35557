"""The aggregation and graph kernels against their plain-torch references."""

import contextlib

import pytest
import torch
from helpers import make_calls, make_edges, threads
from torch.testing import assert_close

from torch_bls.ops import kernels, reference


def assert_calls_match(calls, tolerance):
    for name, args in calls:
        actual, wanted = getattr(kernels, name)(*args), getattr(reference, name)(*args)
        assert_close(
            actual, wanted, rtol=tolerance, atol=tolerance, msg=lambda m, n=name: n + m
        )


@pytest.mark.parametrize(
    ("dtype", "heads", "channels"),
    [(torch.float32, 1, 64), (torch.float32, 3, 5), (torch.float64, 2, 6)],
)
def test_every_tier(device, dtype, heads, channels):
    degrees = [0, 1, 2, 9, 33, 1025, 1026, 0, 2100, 5]
    assert_calls_match(make_calls(device, dtype, heads, channels, degrees), 1e-3)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 65, 140, 256])
@pytest.mark.parametrize("heads", [1, 2, 33])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_width(device, dtype, heads, channels):
    calls = make_calls(device, dtype, heads, channels, [0, 5, 18, 2, 40], channels % 2)
    assert_calls_match(calls, 1e-4 if dtype == torch.float32 else 1e-11)


def test_same_result_on_any_thread_count(device):
    degrees = torch.empty(3000).log_normal_(2, 1.3).long().tolist()
    calls = make_calls(device, torch.float32, 2, 9, degrees)
    assert_calls_match(calls, 1e-3)
    for name, args in calls:
        with threads(1):
            first = getattr(kernels, name)(*args)
        with threads(5):
            second, third = (getattr(kernels, name)(*args) for _ in range(2))
        assert torch.equal(second, third)
        assert torch.equal(first, second) or name == "scatter"  # a sum for each thread
        assert_close(first, second, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("indirect", [False, True])
def test_dense_rows_are_visited_out_of_order(device, indirect):
    degrees = [0, *torch.randint(90, (300,)).tolist(), 5000, 0, 0]
    calls = make_calls(device, torch.float64, 2, 37, degrees, indirect, cols=2000)
    assert_calls_match(calls, 1e-10)


def test_a_dropped_neighbor_is_never_read(device):
    ptr, col = torch.tensor([[0, 2], [0, 1]], dtype=torch.int32, device=device)
    x = torch.tensor([[[3.0]], [[torch.nan]]], device=device)
    out = kernels.aggregate(
        ptr[:1], ptr[1:], col, None, col == 0, x, None, None, None, None, 0.0
    )
    assert out.item() == 3


def test_rows_without_any_entry(device):
    for _ in range(20):  # Fresh memory may happen to be zero.
        assert_calls_match(make_calls(device, torch.float32, 3, 5, [0] * 40), 0)


def test_softmax_is_accurate_over_its_range(device):
    ptr = torch.tensor([0, 400], dtype=torch.int32, device=device)
    z = torch.linspace(-80, 0, 400, device=device)[:, None]
    col = ptr.new_zeros(400)
    alpha = kernels.softmax(
        ptr[:1], ptr[1:], col, None, None, None, None, z, 1.0, None, None
    )
    assert_close(alpha.double(), z.double().softmax(dim=0), rtol=2e-6, atol=0)


@pytest.mark.parametrize("argument", ["begin", "end", "col", "slot"])
@pytest.mark.parametrize("value", [-1, -(2**31), 10**6])
def test_broken_indices_touch_no_memory(device, argument, value):
    """The CPU raises and the GPU skips them; the sanitizers watch both."""
    calls = make_calls(device, torch.float32, 2, 4, [6, 3, 40], indirect=True)
    begin, end, col, _, keep = calls[1][1][:5]
    calls[0][1][["begin", "end", "col", "slot"].index(argument)][1] = value
    keep.fill_(True)
    prob = torch.rand(50, 1, device=device)
    calls.append(("select", (begin, end, col, prob, prob[:3], 1, 2)))
    for name, args in calls:
        with contextlib.suppress(RuntimeError):
            assert getattr(kernels, name)(*args).isfinite().all()


def test_wrong_arguments_are_refused(device):
    _, args = make_calls(device, torch.float32, 2, 4, [3, 3])[1]
    for position in range(9):
        for wrong in (
            args[position].half(),
            args[position].repeat_interleave(2, dim=0),
        ):
            with pytest.raises(RuntimeError, match=r"wrong|unsupported"):
                kernels.aggregate(*args[:position], wrong, *args[position + 1 :])


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("count", [0, 100, 100_000])
def test_compress_and_transpose(device, loops, count):
    sizes = (40, 40) if loops else (40, 25)
    col, row = make_edges(*sizes, count=count, device=device)
    csr = kernels.compress(row, col, sizes[1], sizes[0], loops)
    wanted = reference.compress(row.cpu(), col.cpu(), sizes[1], sizes[0], loops)
    assert_close(csr, wanted, check_device=False)
    transposed = kernels.transpose(*csr[:2], sizes[0])
    assert_close(
        transposed, reference.transpose(*wanted[:2], sizes[0]), check_device=False
    )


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
    for name, args in make_calls(device, torch.float32, 2, 3, [3, 0, 9]):
        torch.library.opcheck(getattr(kernels, name), args)
    col, row = edges = make_edges(9, device=device)
    torch.library.opcheck(kernels.compress, (row, col, 9, 9, True))
    torch.library.opcheck(
        kernels.transpose, (*kernels.compress(row, col, 9, 9, True)[:2], 9)
    )
    torch.library.opcheck(kernels.fingerprint, (row,))
    torch.library.opcheck(torch.ops.torch_bls.graph, (edges, 9, 12, False, False, True))
