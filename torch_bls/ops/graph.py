"""From the forms in which edges are given to the one prepared graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.index import ptr2index

from . import kernels
from .cache import derive, index_tensors, owner_of, version_of
from .checks import check_index_type, check_range, diagnosed_by
from .library import kernels_check_indices
from .prepared import CSR, MAX_SIZE, Graph, Neighbors, too_large
from .traced import TracedGraph, prepares_graphs

__all__ = ["MAX_SIZE", "Graph", "Neighbors", "declare_sorted", "endpoints", "graph_of"]


class _Declaration(NamedTuple):
    place: tuple[Any, ...]
    num_edges: int
    ptr: Tensor | None


_declarations = WeakIdKeyDictionary()


def _place(edge_index: Tensor) -> tuple[Any, ...]:
    return edge_index.data_ptr(), edge_index.stride(), version_of(edge_index)


def declare_sorted(edge_index: Tensor, ptr: Tensor | None = None) -> Tensor:
    """Promises that ``edge_index[1]`` ascends, and that all indices are in range.

    Layers then read these edges, and any ``edge_index[:, :count]``, where they lie.
    ``ptr[i]`` may give the first edge into each node, and then their number. The
    promise holds for this tensor, not its copies, until it is edited in place.
    """
    declaration = _Declaration(_place(edge_index), edge_index.size(1), ptr)
    _declarations[owner_of(edge_index)] = declaration
    return edge_index


def declaration_of(edge_index: Tensor) -> _Declaration | None:
    found = _declarations.get(owner_of(edge_index))
    if found is None or found.place != _place(edge_index):
        return None
    return found if edge_index.size(1) <= found.num_edges else None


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


class _Layout(NamedTuple):
    sources: int
    targets: int
    loops: bool
    flip: bool

    def ends(self, adjacency: Tensor) -> tuple[Tensor, Tensor]:
        # Detached, so that a graph that keeps them does not keep their owner alive.
        source, target = endpoints(adjacency.detach())[:: -1 if self.flip else 1]
        check_index_type("edge_index", source)
        if max(self.sources, len(source) + self.targets) > MAX_SIZE:
            raise too_large()
        return source.contiguous(), target.contiguous()

    def check(self, source: Tensor, target: Tensor) -> None:
        check_range("edge_index", source, self.sources)
        check_range("edge_index", target, self.targets)


def _sort(adjacency: Tensor, layout: _Layout) -> Graph:
    source, target = layout.ends(adjacency)
    if not kernels_check_indices(source):
        layout.check(source, target)
    with diagnosed_by(lambda: layout.check(source, target)):
        csr = kernels.compress(target, source, layout.targets, layout.sources)
    return Graph(CSR(*csr), layout.sources, layout.loops)


def _view(adjacency: Tensor, layout: _Layout, ptr: Tensor | None, check: bool) -> Graph:
    """The graph of edges that are sorted by target, in their own memory."""
    source, target = layout.ends(adjacency)
    if check:
        layout.check(source, target)
    if ptr is not None and ptr.size(0) > layout.targets:
        ptr = ptr if ptr.size(0) == layout.targets + 1 else ptr[: layout.targets + 1]
    else:
        nodes = torch.arange(
            layout.targets + 1, dtype=target.dtype, device=target.device
        )
        ptr = torch.searchsorted(target, nodes, out_int32=True)
    count = source.size(0)
    reached = int(ptr[-1]) if ptr.is_cpu else MAX_SIZE  # A GPU would have to wait.
    if reached < count:
        layout.check(source, target)
        raise ValueError("'edge_index' is marked as sorted by target, but is not")
    if reached > count:  # The edges were trimmed, and the nodes were not.
        ptr = ptr.clamp(max=count)
    return Graph(CSR(ptr, source), layout.sources, layout.loops)


def graph_of(
    adjacency: Tensor,
    num_sources: int,
    num_targets: int,
    loops: bool,
    flip: bool = False,
) -> Graph:
    """The graph of an ``edge_index`` or a sparse tensor, built once for each.

    ``loops`` says that the targets are the sources, or the first of them, and
    ``flip`` that messages flow from the second row of ``edge_index`` to the first.
    """
    if torch.compiler.is_compiling():
        if isinstance(adjacency, EdgeIndex):
            adjacency = adjacency.as_tensor()
        return TracedGraph(
            [adjacency], [num_sources, num_targets, int(loops), int(flip)]
        )
    layout = _Layout(num_sources, num_targets, loops, flip)
    if isinstance(adjacency, EdgeIndex):
        edges, ptr = adjacency.as_tensor(), adjacency._indptr
        is_sorted = adjacency.is_sorted_by_row if flip else adjacency.is_sorted_by_col
        key = layout, version_of(adjacency)
        if is_sorted and not edges.is_inference():
            return derive(key, (edges,), lambda: _view(edges, layout, ptr, True), False)
        return derive(key, (edges,), lambda: _sort(edges, layout))
    if (
        adjacency.layout == torch.strided
        and not flip
        and (known := declaration_of(adjacency))
    ):
        return derive(
            (layout, "declared"),
            (adjacency,),
            lambda: _view(adjacency, layout, known.ptr, False),
            False,
        )
    return derive(layout, (adjacency,), lambda: _sort(adjacency, layout))


def relations_of(graph: Graph, edge_type: Tensor, count: int) -> list[Graph]:
    """The graph of each value of ``edge_type`` below ``count``, built once."""
    if torch.compiler.is_compiling():
        return graph.split(edge_type, count)
    key = "relations", graph.serial, count
    return derive(key, (edge_type,), lambda: graph.split(edge_type, count))


@prepares_graphs
def _from_recipe(tensors: list[Tensor], sizes: list[int]) -> Graph:
    graph = graph_of(tensors[0], sizes[0], sizes[1], bool(sizes[2]), bool(sizes[3]))
    if len(tensors) == 1:
        return graph
    return relations_of(graph, tensors[1], sizes[4])[sizes[5]]
