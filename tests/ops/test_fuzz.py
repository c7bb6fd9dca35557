"""Seeded calls of every kernel, valid and broken. tests/csrc adds the sanitizers.

TORCH_BLS_FUZZ sets the number of seeds.
"""

import contextlib
import os
import random

import pytest
import torch
from helpers import make_calls, make_csr, threads
from torch.testing import assert_close

from torch_bls.ops import kernels, reference

SEEDS = range(int(os.environ.get("TORCH_BLS_FUZZ", 12)))
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
ODD_VALUES = torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-40


def draw_calls(rng, device):
    """Rows around the vector widths and the batch sizes, or many short ones."""
    sizes = [0, 0, 1, 2, 7, 8, 9, 15, 16, 17, 33, 70, rng.choice([3, 513, 2049])]
    degrees = rng.choices(sizes, k=rng.choice([1, 2, 5, 20]))
    if rng.random() < 0.15:
        degrees = rng.choices(rng.choice([range(4), range(30, 50)]), k=600)
    cols, real = rng.choice([1, 2, 17, 300, 9000]), rng.choice(FLOATS[:2])
    heads, channels = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 5, 8, 13, 33, 70])
    calls = make_calls(device, real, heads, channels, degrees, rng.random() < 0.5, cols)

    index = rng.choice([torch.int32, torch.int64])
    ptr, col = make_csr(degrees, cols, device, index)
    prob = torch.rand(cols + len(degrees), rng.choice([1, 2, 3, 7]), device=device)
    prob = prob.round(decimals=rng.choice([0, 1, 6])).to(rng.choice(FLOATS))
    prob[torch.rand_like(prob) < rng.choice([0, 0.2])] = rng.choice(ODD_VALUES)
    rho = sorted(rng.choices([1, 2, 3, 10, 2**31 - 1], k=2))
    calls.append(("select", (ptr[:-1], ptr[1:], col, prob[:cols], prob[cols:], *rho)))

    size, loops = max(cols, len(degrees)), rng.random() < 0.5
    row = torch.repeat_interleave(ptr.diff())[torch.randperm(len(col))]
    csr = reference.compress(row, col, size, size, loops)
    calls.append(("compress", (row, col, size, size, loops)))
    calls.append(("transpose", (*csr[:2], size)))
    calls.append(("fingerprint", (col,)))
    seeds = torch.randint(size, (rng.choice([0, 1, 40]),), device=device)
    fanouts = seeds.new_tensor(rng.choices([-1, 0, 1, 4, 10**12], k=rng.randrange(4)))
    calls.append(("sample", (csr[0][0], *csr[1:], seeds, fanouts, rng.getrandbits(62))))
    return calls


def break_argument(rng, value):
    if isinstance(value, int):  # None is so large that it would be allocated.
        return rng.choice([-1, 0, 1, value - 1, -(2**63), 2**63 - 1, 2**31 + 5])
    if not isinstance(value, torch.Tensor):
        return value
    is_index = value.dtype in (torch.int32, torch.int64)
    if is_index and value.numel() and rng.random() < 0.8:
        limits, broken = torch.iinfo(value.dtype), value.clone()
        flat, top = broken.view(-1), int(value.max())
        if rng.random() < 0.2:
            return flat[torch.randperm(len(flat))].view_as(value)
        for _ in range(rng.choice([1, 1, 5])):
            near = min(top + rng.choice([1, 9]), limits.max)
            wrong = [-1, 0, near, 10**6, limits.min, limits.max]
            flat[rng.choice([0, -1, rng.randrange(len(flat))])] = rng.choice(wrong)
        return broken
    return rng.choice(
        [
            lambda: value[:-1].clone(),
            lambda: value[:0],
            lambda: value[..., :0],
            lambda: value[None],
            lambda: value.new_zeros(()),
            lambda: value.flatten(),
            lambda: value.repeat_interleave(2, 0)[::2],
            lambda: value[:1].expand_as(value),
            lambda: value.to(rng.choice([torch.int16, torch.int64, torch.float64])),
        ]
    )()


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_valid_calls_equal_the_reference(device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    with threads(rng.choice([1, 3])):
        for name, args in draw_calls(rng, device):
            actual = getattr(kernels, name)(*args)
            if name == "sample":  # Its draws are its own, but not their number.
                assert actual[4][:2].equal(reference.sample(*args)[4][:2])
            elif name != "fingerprint":
                wanted = getattr(reference, name)(*args)
                assert_close(actual, wanted, rtol=2e-3, atol=2e-3, msg=name)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_broken_calls_raise_or_return(seed):
    torch.manual_seed(seed)
    rng, refused = random.Random(seed), 0
    with threads(rng.choice([1, 3])):
        for name, args in 8 * draw_calls(rng, torch.device("cpu")):
            given = [i for i, value in enumerate(args) if value is not None]
            args = list(args)
            for place in rng.sample(given, min(len(given), rng.choice([1, 1, 2]))):
                args[place] = break_argument(rng, args[place])
            refused += 1
            with contextlib.suppress(RuntimeError):
                getattr(kernels, name)(*args)
                refused -= 1
    assert refused > 20
