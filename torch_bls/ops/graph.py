"""A graph in the layout that the kernels read, built once and shared.

Each row of the CSR has three sections, in the caller's edge order within each::

    | one added self loop | the neighbours | the self loops that were given |

Selection ranks the middle one. A conv that adds self loops aggregates over the
first two, any other over the last two, so no layer ever edits the graph. Where
sources and targets are different nodes, the outer sections are empty.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from . import kernels
from .cache import derive, index_tensors
from .checks import check_index_type, check_range, diagnosed_by
from .library import define, kernels_check_indices

MAX_SIZE = 2**31 - 2


class CSR:
    """``id`` holds each entry's edge (the added loops come after the caller's
    edges) or, in a transpose, its position in the original."""

    def __init__(self, ptr: Tensor, col: Tensor, id: Tensor) -> None:
        self.ptr, self.col, self.id = ptr, col, id
        self.bounds = (*ptr[:, :-1].unbind(), ptr[0, 1:])  # between the sections


class Graph:
    def __init__(
        self, by_target: CSR, num_sources: int, num_edges: int, by_source: CSR | None
    ) -> None:
        self.by_target, self._by_source = by_target, by_source
        self.num_sources, self.num_targets = num_sources, by_target.ptr.size(1) - 1
        self.num_edges = num_edges

    @property
    def by_source(self) -> CSR:
        """The transpose, built when a backward pass first needs it."""
        if self._by_source is None:
            csr = self.by_target
            with torch.inference_mode(False):
                self._by_source = CSR(
                    *kernels.transpose(csr.ptr, csr.col, self.num_sources)
                )
        return self._by_source

    def is_dense(self) -> bool:
        """Whether a sum for each thread costs less than reading the transpose."""
        col = self.by_target.col
        if torch.compiler.is_compiling() or not col.is_cpu:
            return False
        return len(col) >= 16 * torch.get_num_threads() * self.num_sources

    def to_entries(self, per_edge: Tensor, per_loop: Tensor | None = None) -> Tensor:
        """Values of the caller's edges and of the added loops, in CSR order."""
        if per_loop is None:
            added = self.by_target.id.size(0) - self.num_edges
            per_loop = per_edge.new_zeros(added, *per_edge.shape[1:])
        return torch.cat([per_edge, per_loop]).index_select(0, self.by_target.id)

    def to_edges(self, keep: Tensor) -> Tensor:
        """A mask in CSR order, in the caller's edge order."""
        mask = torch.empty_like(keep).index_put_((self.by_target.id,), keep)
        return mask[: self.num_edges]


class Neighbors(NamedTuple):
    """The edges that a layer aggregates over."""

    graph: Graph
    keep: Tensor | None = None
    sections: tuple[int, int] = (1, 3)

    def with_loops(self, added: bool, given: bool) -> "Neighbors":
        return Neighbors(self.graph, self.keep, (0 if added else 1, 3 if given else 2))

    def rows(self, transposed: bool = False) -> tuple[Tensor | None, ...]:
        """The leading arguments of an aggregation kernel."""
        csr = self.graph.by_source if transposed else self.graph.by_target
        begin, end = (csr.bounds[section] for section in self.sections)
        return begin, end, csr.col, csr.id if transposed else None, self.keep


def endpoints(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    """Source and target of each edge. A sparse tensor is the transposed adjacency."""
    parts = index_tensors(adjacency)
    if adjacency.layout == torch.strided:
        return adjacency[0], adjacency[1]
    if adjacency.layout == torch.sparse_coo:
        return parts[0][1], parts[0][0]
    expanded = ptr2index(parts[0], output_size=parts[1].numel())
    by_target = adjacency.layout == torch.sparse_csr
    return (parts[1], expanded) if by_target else (expanded, parts[1])


def _build(
    adjacency: Tensor, num_sources: int, num_targets: int, loops: bool, flip: bool
) -> Graph:
    source, target = endpoints(adjacency)[:: -1 if flip else 1]
    check_index_type("edge_index", source)
    if max(num_sources, len(source) + num_targets) > MAX_SIZE:
        raise ValueError(
            f"A graph can have at most {MAX_SIZE} nodes and edges together"
        )

    def check() -> None:
        check_range("edge_index", source, num_sources)
        check_range("edge_index", target, num_targets)

    if not kernels_check_indices(source):
        check()
    with diagnosed_by(check):
        csr = kernels.compress(
            target.contiguous(), source.contiguous(), num_targets, num_sources, loops
        )
    return Graph(CSR(*csr), num_sources, len(source), None)


def _shared(adjacency: Tensor, *layout: int) -> Graph:
    build: Callable[..., Graph] = _build
    return derive(layout, (adjacency,), lambda: build(adjacency, *layout))


def graph_of(
    adjacency: Tensor,
    num_sources: int,
    num_targets: int,
    loops: bool,
    flip: bool = False,
) -> Graph:
    """The graph of an ``edge_index`` or a sparse tensor.

    ``loops`` says that the targets are the sources, or the first of them, and
    ``flip`` that messages flow from the second row of ``edge_index`` to the first.
    """
    layout = num_sources, num_targets, loops, flip
    if not torch.compiler.is_compiling():
        return _shared(adjacency, *layout)
    by_target = CSR(*_copy_op(adjacency, *layout, False))
    by_source = CSR(*_copy_op(adjacency, *layout, True))  # pruned where unused
    return Graph(by_target, num_sources, adjacency.size(1), by_source)


def _copy(edge_index: Tensor, *args: int) -> tuple[Tensor, ...]:
    graph = _shared(edge_index, *args[:-1])
    csr = graph.by_source if args[-1] else graph.by_target
    # Compiled code overwrites the results of an operator once it is done with them.
    return csr.ptr.clone(), csr.col.clone(), csr.id.clone()


_copy_op = define(
    "graph(Tensor edge_index, SymInt num_sources, SymInt num_targets, bool loops,"
    " bool flip, bool transposed) -> (Tensor, Tensor, Tensor)",
    _copy,
    lambda edge_index, sources, targets, loops, flip, transposed: kernels.empty_csr(
        edge_index,
        sources if transposed else targets,
        edge_index.size(1) + (targets if loops else 0),
    ),
)
