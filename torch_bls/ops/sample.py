"""The neighbourhood of some nodes, as a graph of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import kernels
from .checks import check_index_type, check_range
from .graph import Graph


class Subgraph(NamedTuple):
    """Nodes come in the order of their hops, the seeds first; so do edges."""

    node: Tensor  # global ids
    source: Tensor  # places in `node`
    target: Tensor
    edge: Tensor  # columns of the whole graph's edge_index
    num_nodes: list[int]  # the seeds, then the new nodes of each hop
    num_edges: list[int]


def sample_subgraph(
    graph: Graph, seeds: Tensor, fanouts: Sequence[int], seed: int = 0
) -> Subgraph:
    """Draws up to ``fanouts[hop]`` edges into each new node; all where negative.

    ``graph`` must be built without loops. A repeated seed gets a row and a sample
    of its own each time, and its neighbours hear the first.
    """
    check_index_type("seeds", seeds)
    check_range("seeds", seeds, graph.num_targets)
    csr = graph.by_target
    node, source, target, edge, sizes = kernels.sample(
        csr.ptr[0],
        csr.col,
        csr.id,
        seeds.to(csr.col.device, torch.long).contiguous(),
        torch.tensor(fanouts, dtype=torch.long, device=csr.col.device),
        seed,
    )
    sizes = sizes.tolist()
    return Subgraph(node, source, target, edge, sizes[0::2], sizes[1::2])
