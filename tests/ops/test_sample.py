import collections
import math

import pytest
import torch
from helpers import make_edges

from torch_bls.ops import kernels, reference
from torch_bls.ops.graph import graph_of
from torch_bls.ops.sample import sample_subgraph


@pytest.fixture(params=["kernel", "reference"], autouse=True)
def _backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(kernels, "sample", reference.sample)


@pytest.mark.parametrize("seed", range(12))
def test_each_new_node_draws_distinct_edges_of_its_own(seed):
    torch.manual_seed(seed)
    size = 5 + 40 * (seed % 4)
    edges = make_edges(size, count=4 * size)
    seeds = torch.randint(size, (seed,))  # with repeats
    fanouts = torch.randint(-1, 5, (seed % 5,)).tolist()
    part = sample_subgraph(graph_of(edges, size, size, False), seeds, fanouts, seed)

    nodes = part.node.tolist()
    assert nodes[: len(seeds)] == seeds.tolist()
    assert edges[:, part.edge].equal(part.node[torch.stack([part.source, part.target])])
    assert part.source.tolist() == [nodes.index(nodes[i]) for i in part.source]
    assert sum(part.num_nodes) == len(nodes)
    hops = torch.arange(len(part.edge)).split(part.num_edges) if fanouts else []
    for hop, (fanout, drawn) in enumerate(zip(fanouts, hops, strict=True)):
        begin, end, after = (sum(part.num_nodes[: hop + i]) for i in range(3))
        assert ((begin <= part.target[drawn]) & (part.target[drawn] < end)).all()
        for place in range(begin, end):
            own = part.edge[drawn][part.target[drawn] == place].tolist()
            degree = int((edges[1] == nodes[place]).sum())
            expected = degree if fanout < 0 else min(degree, fanout)
            assert len(own) == len(set(own)) == expected
        heard = set(part.node[part.source[drawn]].tolist())
        assert sorted(nodes[end:after]) == sorted(heard - set(nodes[:end]))


def test_all_subsets_are_equally_likely():
    star = torch.stack([torch.arange(1, 7), torch.zeros(6, dtype=torch.long)])
    part = sample_subgraph(graph_of(star, 7, 7, False), star[1].repeat(1000), [3])
    counts = collections.Counter(map(frozenset, part.edge.view(-1, 3).tolist()))
    assert len(counts) == math.comb(6, 3)
    chi_square = sum((count - 300) ** 2 / 300 for count in counts.values())
    assert chi_square < 51  # the 99.99th percentile at 19 degrees of freedom


def test_a_seed_out_of_range():
    with pytest.raises(IndexError, match="'seeds' holds the index 9"):
        sample_subgraph(graph_of(make_edges(9), 9, 9, False), torch.tensor([9]), [1])
