"""Seeded calls of every kernel, valid and broken. tests/csrc adds the sanitizers.

TORCH_BLS_FUZZ sets the number of seeds.
"""

import contextlib
import os
import random

import pytest
import torch
from helpers import break_argument, make_calls, make_csr, threads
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
    return calls


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_valid_calls_equal_the_reference(device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    with threads(rng.choice([1, 3])):
        for name, args in draw_calls(rng, device):
            actual = getattr(kernels, name)(*args)
            if name != "fingerprint":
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
