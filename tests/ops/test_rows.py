"""The reweighter's kernels, against plain Python and against their twins."""

import random

import pytest
import torch
from broken_calls import count_refusals
from torch.testing import assert_close

from torch_bls.ops.rows import labelled_rows, locate

OPS = torch.ops.torch_bls


def twin(op):
    return lambda *args: op._op_dk(
        torch._C.DispatchKey.CompositeExplicitAutograd, *args
    )


def draw_calls(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    size, count = rng.choice([0, 1, 9, 200]), rng.choice([0, 1, 30])
    y, ids = torch.randint(-1, 3, (size,)), torch.randint(50, (size,))
    rows = torch.rand(size) < 0.6 if seed % 2 else torch.randint(-1, size + 1, (count,))
    calls = {
        labelled_rows: (y, rows, rng.randint(0, size), rng.choice([ids, None])),
        locate: (torch.randint(50, (count,)), ids, rng.randint(0, size)),
    }
    real, width = rng.choice([torch.float32, torch.float64]), rng.choice([1, 8, 19])
    h, logits = (
        torch.randn(40, width, dtype=real),
        torch.randn(30, 1 + seed % 4).to(real),
    )
    train, meta = torch.randint(30, (2, 12))
    head = h, torch.randint(40, (30,)), logits
    calls[OPS.corrected_logits.default] = *head, train, meta, torch.arange(12) % 3, 2.0
    state, y = (9 * torch.randn(30), torch.rand(30) + 1), torch.randint(3, (12,))
    step = train, train % 3, torch.randn(12), 7
    calls[OPS.remember.default] = *state, torch.rand(30) < 0.5, *step
    offset = rng.choice([None, *torch.tensor([-2, torch.nan, -torch.inf])])
    rule = train, y, torch.rand(12) < 0.2, 4, 0.01, 0.4
    calls[OPS.suspicion_weights.default] = *state, offset, *rule
    return calls


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("run", [lambda op: op, twin], ids=["kernel", "twin"])
def test_rows_are_found_as_in_plain_python(seed, run):
    calls = draw_calls(seed)
    y, rows, limit, ids = calls[labelled_rows]
    table, figures = run(labelled_rows)(y, rows, limit, ids)
    listed = (rows.nonzero().flatten() if rows.dtype == torch.bool else rows).tolist()
    members = [row for row in listed if 0 <= row < limit]
    wanted = [
        [row, int(y[row]), position, row if ids is None else int(ids[row])]
        for position, row in enumerate(members)
        if y[row] >= 0
    ]
    assert table[:, : len(wanted)].t().tolist() == wanted
    invalid = sum(not 0 <= row < len(y) for row in listed)
    assert figures[:4].tolist() == [
        len(wanted),
        len(members),
        invalid,
        (y[:limit] < 0).sum(),
    ]
    lines = list(zip(*wanted, strict=True))
    assert figures[8:].tolist() == ([*map(max, lines)] or [-1] * 4)
    assert not wanted or figures[4:8].tolist() == [*map(min, lines)]

    keys, ids, start = calls[locate]
    rows, is_wanted = run(locate)(keys, ids, start)
    order = sorted(
        range(len(ids)), key=lambda row: not start <= row < start + len(keys)
    )
    assert rows.tolist() == [next((r for r in order if ids[r] == k), -1) for k in keys]
    assert is_wanted.equal(torch.isin(ids, keys))


@pytest.mark.parametrize("seed", range(12))
def test_the_rules_kernels_equal_their_twins(seed):
    ours, theirs = draw_calls(seed), draw_calls(seed)
    for op in [*ours][2:]:
        assert_close(op(*ours[op]), twin(op)(*theirs[op]))
        assert_close(ours[op], theirs[op], equal_nan=True)


def test_opcheck():
    for op, args in draw_calls(5).items():
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("seed", range(12))
def test_fuzz_broken_calls_raise_or_return(seed):
    """tests/csrc adds the sanitizers."""
    assert count_refusals(random.Random(seed), draw_calls(seed)) > 20
