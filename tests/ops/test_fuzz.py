"""Seeded calls of every kernel, valid and broken. tests/csrc adds the sanitizers.

TORCH_BLS_FUZZ sets the number of seeds.
"""

import contextlib
import os
import random
from unittest import mock

import pytest
import torch
from helpers import break_argument, make_csr, threads
from kernel_cases import assert_equals_plain, make_cases, make_neighbors, results_of
from torch.testing import assert_close

from torch_bls.ops import kernels, reference
from torch_bls.ops.aggregate import degree
from torch_bls.ops.select import edge_mask

SEEDS = range(int(os.environ.get("TORCH_BLS_FUZZ", 12)))
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
ODD_VALUES = torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-40
KERNELS = [
    n for n, op in vars(kernels).items() if isinstance(op, torch._ops.OpOverload)
]


def draw_degrees(rng):
    """Rows around the vector widths and the batch sizes, or many short ones."""
    if rng.random() < 0.15:
        return rng.choices(rng.choice([range(4), range(30, 50)]), k=300)
    sizes = [0, 0, 1, 2, 7, 8, 9, 15, 16, 17, 33, 70, rng.choice([3, 513, 2049])]
    return rng.choices(sizes, k=rng.choice([1, 2, 5, 20]))


def draw_case(rng, device, degrees, cols):
    options = {
        "is_sorted": [False, True],
        "classes": [1, 1, 2, 3],
        "rho": [0.3, 0.8, 1],
    }
    options = {name: rng.choice(values) for name, values in options.items()}
    neighbors = make_neighbors(device, degrees, cols, **options)
    neighbors = neighbors.with_loops(rng.random() < 0.5, rng.random() < 0.5)
    sizes = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 5, 8, 13, 33, 70])
    return neighbors, rng.choice(FLOATS), *sizes


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_valid_calls_equal_the_reference(device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    degrees, cols = draw_degrees(rng), rng.choice([1, 2, 17, 300, 3000])
    rows = make_csr(degrees, cols, device, rng.choice([torch.int32, torch.int64]))
    prob = torch.rand(cols + len(degrees), rng.choice([1, 2, 3, 7]), device=device)
    prob = prob.round(decimals=rng.choice([0, 1, 6])).to(rng.choice(FLOATS[:2]))
    prob[torch.rand_like(prob) < rng.choice([0, 0.2])] = rng.choice(ODD_VALUES)
    rho = sorted(rng.choices([1, 2, 3, 10, 2**31 - 1], k=2))
    args = *rows, rng.random() < 0.5, prob[:cols], prob[cols:], *rho, None, True
    with threads(rng.choice([1, 3])):
        actual, wanted = kernels.select(*args), reference.select(*args)
        assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)
        assert_equals_plain(*draw_case(rng, device, degrees, cols))


def recorded_calls(rng, in_blocks):
    """The name and the arguments of each kernel that some operators run."""
    spies = {name: mock.Mock(wraps=getattr(kernels, name)) for name in KERNELS}
    degrees = [30] * 60 if in_blocks else draw_degrees(rng)
    with (
        mock.patch.multiple(kernels, **spies),
        mock.patch("torch_bls.ops.prepared._DENSE_EDGES", 0),
    ):
        case = draw_case(
            rng, "cpu", degrees, 60 if in_blocks else rng.choice([2, 17, 300])
        )
        edge_mask(case[0]), degree(case[0]._replace(selection=None))
        for ours, _, inputs in make_cases(*case).values():
            results_of(ours, inputs)
    return [(name, call.args) for name, spy in spies.items() for call in spy.mock_calls]


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_broken_calls_raise_or_return(seed):
    torch.manual_seed(seed)
    rng, refused = random.Random(seed), 0
    with threads(rng.choice([1, 3])), torch.no_grad():
        with torch.enable_grad():
            calls = recorded_calls(rng, in_blocks=seed % 3 == 0)
        for name, args in 6 * calls:
            given = [i for i, value in enumerate(args) if value is not None]
            args = list(args)
            for place in rng.sample(given, min(len(given), rng.choice([1, 1, 2]))):
                if not isinstance(args[place], bool):
                    args[place] = break_argument(rng, args[place])
            refused += 1
            with contextlib.suppress(RuntimeError):
                getattr(kernels, name)(*args)
                refused -= 1
    assert refused > 20
