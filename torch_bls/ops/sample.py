"""The neighbourhood of some nodes, as a graph of its own.

One kernel serves graphs with or without types and times. A homogeneous graph has
the one node type ``NODE`` and the one edge type ``EDGE``.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import sample_reference
from .checks import check_index_type, check_range
from .library import define

EdgeType = tuple[str, str, str]
NODE = "node"
EDGE = (NODE, "to", NODE)


class InEdges(NamedTuple):
    """The edges of one type in CSR form, with a row for each target."""

    ptr: Tensor
    entries: Tensor  # [E, 2]: the source and the edge's id, which are read together
    time: Tensor  # of each entry, ascending within a row; empty without times


class Subgraph(NamedTuple):
    """By type. Nodes come in the order of their hops, and edges in that of targets."""

    node: dict[str, Tensor]  # global ids, the seeds first
    tree: dict[str, Tensor] | None  # in a disjoint batch, the seed of each node
    edge_index: dict[EdgeType, Tensor]  # places in `node`
    edge: dict[EdgeType, Tensor]  # columns of the whole graph's edge_index
    num_nodes: dict[str, list[int]]  # the seeds, then the new nodes of each hop
    num_edges: dict[EdgeType, list[int]]


def in_edges(
    edge_index: Tensor,
    num_sources: int,
    num_targets: int,
    time: Tensor | None = None,
    source_time: Tensor | None = None,
) -> InEdges:
    """Sorts edges by target, and then by when both they and their source are there.

    Times are int64. Edges of equal time are sorted by source, so that the latest few
    of a row do not depend on the order in which the edges were given.
    """
    check_index_type("edge_index", edge_index)
    if edge_index.layout != torch.strided or edge_index.shape[:-1] != (2,):
        raise ValueError("'edge_index' must be a dense tensor of the shape [2, E]")
    if max(num_sources, num_targets, edge_index.size(1)) >= 2**31 - 1:
        raise ValueError("A type must have fewer than 2**31 - 1 nodes or edges")
    source, target = (ends.contiguous() for ends in edge_index.cpu())
    check_range("edge_index", source, num_sources)
    check_range("edge_index", target, num_targets)
    if source_time is not None:
        arrival = source_time.index_select(0, source)
        time = arrival if time is None else arrival.maximum(time)
    return InEdges(*sort_in_edges(source, target, time, num_targets))


def even_runs(
    relations: Sequence[InEdges], num_targets: int, size: int
) -> list[tuple[int, int]]:
    """Splits the targets into runs of about ``size`` nodes and in-edges together."""
    work = sum((rows.ptr for rows in relations), torch.arange(num_targets + 1))
    starts = torch.searchsorted(work[:-1], torch.arange(0, int(work[-1]), size))
    return list(itertools.pairwise(sorted({*starts.tolist(), num_targets}))) or [(0, 0)]


def sample_subgraph(
    relations: Mapping[EdgeType, InEdges],
    fanouts: Mapping[EdgeType, Sequence[int]],
    seeds: Mapping[str, Tensor],
    seed_time: Tensor | None = None,
    disjoint: bool = False,
    last: bool = False,
    seed: int = 0,
) -> Subgraph:
    """Draws up to ``fanouts[type][hop]`` edges into each new node; all where negative.

    A repeated seed gets a row and a sample of its own each time. Unless the batch is
    ``disjoint``, its neighbours aggregate from the first of those rows.

    Args:
        relations: The graph.
        fanouts: Equally many for each edge type.
        seeds: By node type.
        seed_time: For all seeds in turn, the latest time that their trees may hold.
        disjoint: Whether each seed gets its own copy of the nodes that it reaches.
        last: Whether to take the latest of a timed row's edges, not random ones.
        seed: That of the random draws.
    """
    types = list(dict.fromkeys([*seeds, *(t for key in relations for t in key[::2])]))
    plan = [
        [types.index(key[0]), types.index(key[2]), *fanouts[key]] for key in relations
    ]
    no_seeds = torch.empty(0, dtype=torch.long)
    nodes, edges, sizes = sample(
        *([rows[part] for rows in relations.values()] for part in range(3)),
        torch.tensor(plan or [[0, 0]], dtype=torch.long)[: len(plan)],
        [seeds[t].long().contiguous() if t in seeds else no_seeds for t in types],
        seed_time,
        disjoint,
        last,
        seed,
    )
    nodes = dict(zip(types, nodes, strict=True))
    edges = dict(zip(relations, edges, strict=True))
    sizes = dict(zip([*types, *relations], sizes.tolist(), strict=True))
    return Subgraph(
        {key: part[0] for key, part in nodes.items()},
        {key: part[1] for key, part in nodes.items()} if disjoint else None,
        {key: part[:2] for key, part in edges.items()},
        {key: part[2] for key, part in edges.items()},
        {key: sizes[key] for key in nodes},
        {key: sizes[key][1:] for key in edges},
    )


def _sampled(*args: Any) -> tuple[list[Tensor], list[Tensor], Tensor]:
    ptr, _, _, plan, seeds, _, disjoint, *_ = args
    unknown = torch.library.get_ctx().new_dynamic_size
    return (
        [plan.new_empty(1 + disjoint, unknown()) for _ in seeds],
        [plan.new_empty(3, unknown()) for _ in ptr],
        plan.new_empty(len(seeds) + len(ptr), plan.size(1) - 1),
    )


# A row of `plan` holds a relation's source type, its target type and its fan-outs.
# `nodes` holds ids and, if disjoint, trees; `edges` holds sources, targets and ids.
# `sizes` counts the nodes of each type and then the edges, from hop 0, the seeds.
sample = define(
    "sample(Tensor[] ptr, Tensor[] entries, Tensor[] time, Tensor plan, Tensor[] seeds,"
    " Tensor? seed_time, bool disjoint, bool last, int seed)"
    " -> (Tensor[] nodes, Tensor[] edges, Tensor sizes)",
    sample_reference.sample,  # Graphs that need sampling live on the host.
    _sampled,
)
sort_in_edges = define(
    "sort_in_edges(Tensor source, Tensor target, Tensor? time, int num_targets)"
    " -> (Tensor ptr, Tensor entries, Tensor time)",
    sample_reference.sort_in_edges,
    lambda source, target, time, num_targets: (
        source.new_empty(num_targets + 1, dtype=torch.int32),
        source.new_empty(source.size(0), 2, dtype=torch.int32),
        source.new_empty(0 if time is None else source.size(0), dtype=torch.long),
    ),
)
gather_rows = define(
    "gather_rows(Tensor values, Tensor index) -> Tensor",
    lambda values, index: values.index_select(0, index),
    lambda values, index: values.new_empty(index.size(0), *values.shape[1:]),
)
