"""The sampling kernel and its twin, against a search in plain Python."""

import collections
import contextlib
import math
import random

import pytest
import torch
from helpers import break_argument
from torch.testing import assert_close

from torch_bls.ops import sample as module
from torch_bls.ops import sample_reference
from torch_bls.ops.sample import EDGE, NODE, in_edges, sample_subgraph


@pytest.fixture(params=["kernel", "reference"])
def _backend(request, monkeypatch):
    if request.param == "reference":
        for name in "sample", "sort_in_edges":
            monkeypatch.setattr(module, name, getattr(sample_reference, name))


def draw_case(seed):
    """Typed edges, some of them timed and with many ties, and what to sample."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    sizes = {kind: rng.choice([1, 4, 30]) for kind in "abc"[: rng.randint(1, 3)]}
    timed, hops = rng.random() < 0.6, rng.randrange(4)
    edges, times = {}, {}
    for name in "xyzw"[: rng.randint(1, 4)]:
        key = rng.choice([*sizes]), name, rng.choice([*sizes])
        count = rng.choice([0, 5, 90])
        edges[key] = torch.stack([torch.randint(sizes[k], (count,)) for k in key[::2]])
        if timed and rng.random() < 0.8:
            times[key] = torch.randint(-5, 15, (count,))
    seeds = {
        kind: torch.randint(sizes[kind], (rng.choice([0, 1, 6]),))  # with repeats
        for kind in rng.sample([*sizes], rng.randint(1, len(sizes)))
    }
    count = sum(map(len, seeds.values()))
    arguments = {
        "relations": {
            key: in_edges(edges[key], sizes[key[0]], sizes[key[2]], times.get(key))
            for key in edges
        },
        "fanouts": {key: rng.choices([-1, 0, 1, 3, 10**12], k=hops) for key in edges},
        "seeds": seeds,
        "seed_time": torch.randint(-7, 17, (count,)) if timed else None,
        "disjoint": timed or rng.random() < 0.5,
        "last": rng.random() < 0.5,
        "seed": seed,
    }
    return edges, times, arguments


def raw_call(monkeypatch, arguments):
    """What the operator is called with."""
    calls, operator = [], module.sample
    with monkeypatch.context() as patch:
        patch.setattr(module, "sample", lambda *a: calls.append(a) or operator(*a))
        sample_subgraph(**arguments)
    return calls[0]


@pytest.mark.usefixtures("_backend")
@pytest.mark.parametrize("seed", range(60))
def test_each_new_node_draws_distinct_edges_from_its_past(seed):
    edges, times, given = draw_case(seed)
    part = sample_subgraph(**given)

    nodes, trees = collections.defaultdict(list), 0
    for kind, seeds in given["seeds"].items():
        for node in seeds.tolist():
            nodes[kind].append((node, trees))
            trees += given["disjoint"]
    found = {key: [] for key in edges}
    sizes = {kind: [0, len(nodes[kind])] for kind in part.node}
    for hop in range(len(next(iter(given["fanouts"].values())))):
        for key, edge_index in edges.items():
            before, fanout = len(found[key]), given["fanouts"][key][hop]
            for place in range(*sizes[key[2]][-2:]):
                node, tree = nodes[key[2]][place]
                past = edge_index[1] == node
                if key in times:
                    past &= times[key] <= given["seed_time"][tree]
                past = past.nonzero().flatten().tolist()
                count = len(past) if fanout < 0 else min(fanout, len(past))
                drawn = part.edge[key][len(found[key]) :][:count].tolist()
                assert len(set(drawn) & set(past)) == count
                if given["last"] and key in times:
                    past.sort(key=lambda e: (times[key][e], edge_index[0, e]))
                    assert drawn == past[len(past) - count :]
                for source in edge_index[0, drawn].tolist():
                    if (source, tree) not in nodes[key[0]]:
                        nodes[key[0]].append((source, tree))
                    found[key].append([nodes[key[0]].index((source, tree)), place])
            assert part.num_edges[key][hop] == len(found[key]) - before
        for kind in sizes:
            sizes[kind].append(len(nodes[kind]))

    assert {key: value.t().tolist() for key, value in part.edge_index.items()} == found
    for kind, ids in part.node.items():
        tree = part.tree[kind] if given["disjoint"] else torch.zeros_like(ids)
        assert list(zip(ids.tolist(), tree.tolist(), strict=True)) == nodes[kind]
        assert part.num_nodes[kind] == torch.tensor(sizes[kind]).diff().tolist()


@pytest.mark.usefixtures("_backend")
@pytest.mark.parametrize("timed", [False, True])
def test_all_subsets_are_equally_likely(timed):
    size = 10 if timed else 7
    star = torch.stack([torch.arange(1, size), torch.zeros(size - 1).long()])
    rows = in_edges(star, size, size, star[0] if timed else None)
    seeds = torch.zeros(6000, dtype=torch.long)
    part = sample_subgraph(
        {EDGE: rows}, {EDGE: [3]}, {NODE: seeds}, seeds + 6 if timed else None, timed
    )
    counts = collections.Counter(map(frozenset, part.edge[EDGE].view(-1, 3).tolist()))
    assert len(counts) == math.comb(6, 3)
    chi_square = sum((count - 300) ** 2 / 300 for count in counts.values())
    assert chi_square < 51  # the 99.99th percentile at 19 degrees of freedom


@pytest.mark.parametrize("seed", range(6))
def test_sorting_equals_its_twin_and_survives_broken_calls(seed):
    rng, size = random.Random(seed), [1, 1024, 2500][seed % 3]
    source, target = torch.randint(
        size, (2, 3000), dtype=[torch.int, torch.long][seed % 2]
    )
    call = source, target, torch.randint(3, (3000,)) if seed > 1 else None, size
    assert_close(module.sort_in_edges(*call), sample_reference.sort_in_edges(*call))
    for place in rng.choices(range(4), k=40):
        broken = *call[:place], break_argument(rng, call[place]), *call[place + 1 :]
        with contextlib.suppress(RuntimeError):
            module.sort_in_edges(*broken)


@pytest.mark.parametrize("shape", [(9,), (9, 0), (9, 17), (9, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.half, torch.int, torch.double])
def test_gathering_equals_indexing_and_survives_broken_calls(shape, dtype):
    rng, values = random.Random(0), (4 * torch.rand(shape)).int().to(dtype)
    for index in torch.randint(9, (5000,)).split([0, 1, 4999]):
        assert module.gather_rows(values, index).equal(values[index])
    for _ in range(10):
        with contextlib.suppress(RuntimeError):
            module.gather_rows(values, break_argument(rng, index))
        with contextlib.suppress(RuntimeError):
            module.gather_rows(break_argument(rng, values), index)


def test_opcheck(monkeypatch):
    torch.library.opcheck(module.gather_rows, (torch.rand(5, 2), torch.arange(3)))
    torch.library.opcheck(module.sort_in_edges, (*torch.randint(5, (3, 9)), 5))
    for seed in range(2):
        torch.library.opcheck(module.sample, raw_call(monkeypatch, draw_case(seed)[2]))


@pytest.mark.parametrize("seed", range(12))
def test_fuzz_broken_calls_raise_or_return(monkeypatch, seed):
    """tests/csrc adds the sanitizers."""
    rng, refused = random.Random(seed), 0
    call = raw_call(monkeypatch, draw_case(seed)[2])
    for _ in range(60):
        args, place = list(call), rng.randrange(7)
        if isinstance(args[place], bool):
            args[place] = not args[place]
        elif not isinstance(args[place], list):
            args[place] = break_argument(rng, args[place])
        elif rng.random() < 0.2:
            args[place] = args[place][1:]
        else:
            parts = args[place] = list(args[place])
            place = rng.randrange(len(parts))
            parts[place] = break_argument(rng, parts[place])
        refused += 1
        with contextlib.suppress(RuntimeError):
            module.sample(*args)
            refused -= 1
    assert refused > 5
