"""A graph in the layouts that the kernels read. Each is built once, when needed."""

import bisect
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from . import kernels
from .cache import outside_inference_mode
from .streams import Kept, is_capturing

T = TypeVar("T")

MAX_SIZE = 2**31 - 2
_DENSE_DEGREE, _DENSE_EDGES = 24, 2**16  # from which blocks are worth a try
_serials = itertools.count()


class CSR(NamedTuple):
    """Row ``i`` holds ``col[ptr[i]:ptr[i + 1]]``."""

    ptr: Tensor
    col: Tensor
    id: Tensor | None = None  # each entry's edge; None if they are in the same order

    def rows(self) -> Tensor:
        """The row of each entry, where the rows hold all of ``col``."""
        return ptr2index(self.ptr, output_size=self.col.size(0))

    def ids(self) -> Tensor:
        if self.id is not None:
            return self.id
        return torch.arange(len(self.col), dtype=torch.int32, device=self.col.device)


class Graph:
    """Edges by target, and what follows from them.

    With ``loops``, the targets are the sources or the first of them, so an edge from
    node ``i`` to node ``i`` is a self loop. No layer ever edits the graph: kernels
    add and skip self loops as they go.
    """

    def __init__(
        self,
        by_target: CSR,
        num_sources: int,
        loops: bool,
        transpose: Callable[[], CSR] | None = None,
    ) -> None:
        self.by_target, self.loops = by_target, loops
        self.num_sources, self.num_targets = num_sources, by_target.ptr.size(0) - 1
        self.num_edges, self.device = by_target.col.size(0), by_target.col.device
        if max(num_sources, self.num_edges + self.num_targets) > MAX_SIZE:
            raise too_large()
        self.serial = next(_serials)
        self._transpose = transpose
        self._num_reached: int | None = None
        self._derived: dict[Hashable, Kept[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.by_target, self.num_sources, self.loops)

    def derive(self, key: Hashable, compute: Callable[[], T]) -> T:
        """``compute()``, once. Nothing may write to the result."""
        if key not in self._derived:
            value = outside_inference_mode(compute)
            if is_capturing(self.by_target.col):
                return value
            self._derived[key] = Kept(value)
        return self._derived[key].get()

    @property
    def by_source(self) -> CSR:
        return self.derive(
            "by_source",
            self._transpose
            or (lambda: CSR(*kernels.transpose(*self.by_target, self.num_sources))),
        )

    def num_reached(self) -> int:
        """The number of targets up to the last that has an edge; on a GPU, all.

        In a mini-batch, most nodes belong to the last hop and have none.
        """
        if self._num_reached is None:
            ptr = self.by_target.ptr
            if not ptr.is_cpu:
                return self.num_targets
            starts = ptr.numpy().data  # Its items cost no operator each.
            self._num_reached = bisect.bisect_left(starts, starts[-1])
        return self._num_reached

    def is_dense(self) -> bool:
        least = _DENSE_DEGREE * max(self.num_sources, self.num_targets)
        return self.num_edges >= max(least, _DENSE_EDGES) and self.device.type == "cpu"

    def blocks(self, flags: int, row_bytes: int, slots: bool) -> list[Tensor]:
        """The schedule and blocks of ``csrc/cpu/blocks.h``; none where rows are faster.

        ``row_bytes`` is what a kernel reads of each neighbour in one pass.
        """
        if not self.is_dense():
            return []
        row_bytes = 1 << max(row_bytes - 1, 63).bit_length()  # so that few are built
        back = flags & kernels.TRANSPOSED
        return self.derive(
            ("blocks", flags, row_bytes, slots, torch.get_num_threads()),
            lambda: kernels.plan_blocks(
                *(self.by_source if back else self.by_target),
                self.num_targets if back else self.num_sources,
                flags,
                row_bytes,
                slots,
            ),
        )

    def split(self, edge_type: Tensor, count: int) -> list["Graph"]:
        """The edges of each type below ``count``, as views of one sorted copy."""
        csr, sources, targets = self.by_target, self.num_sources, self.num_targets
        if (count + 1) * max(sources, targets) > MAX_SIZE:
            raise too_large()
        ids, row, col = csr.ids(), csr.rows().int(), csr.col.int()
        kind = edge_type[ids]
        kind = kind.masked_fill((kind < 0) | (kind >= count), count).int()

        def stacked(row: Tensor, col: Tensor, rows: int, cols: int) -> list[CSR]:
            ptr, col, order = kernels.compress(
                kind * rows + row, col, (count + 1) * rows, cols
            )
            id = ids[order]
            return [
                CSR(ptr[r * rows : (r + 1) * rows + 1], col, id) for r in range(count)
            ]

        by_target = stacked(row, col, targets, sources)
        by_source = Kept(stacked(col, row, sources, targets))
        return [
            Graph(csr, sources, self.loops, lambda r=r: by_source.get()[r])  # type: ignore[misc]
            for r, csr in enumerate(by_target)
        ]


def too_large() -> ValueError:
    return ValueError(f"A graph can have at most {MAX_SIZE} nodes and edges together")


class Selection(NamedTuple):
    """Edge ``j -> i`` is kept if its distance is at most ``threshold[i]``.

    A threshold of NaN keeps all of a node's edges, and self loops are always kept.
    """

    source: Tensor  # [N, C] pseudo labels
    target: Tensor
    threshold: Tensor
    degree: Tensor | None = None  # [2, N] kept edges, without and with self loops


class Neighbors(NamedTuple):
    """The edges that a layer aggregates over.

    Per-edge values are in the caller's order, followed by those of added self loops.
    """

    graph: Graph
    selection: Selection | None = None
    added: bool = False  # whether each target gets a self loop
    given: bool = True  # whether the graph's own self loops count

    def with_loops(self, added: bool, given: bool) -> "Neighbors":
        loops = self.graph.loops
        return Neighbors(
            self.graph, self.selection, added and loops, given or not loops
        )

    @property
    def num_slots(self) -> int:
        return self.graph.num_edges + (self.graph.num_targets if self.added else 0)

    def arguments(
        self, transposed: bool = False, row_bytes: int = 0, slots: bool = False
    ) -> tuple[Any, ...]:
        """The leading arguments of a kernel; with blocks, if given ``row_bytes``."""
        graph = self.graph
        flags = (
            graph.loops * kernels.LOOPS
            | self.added * kernels.ADDED
            | self.given * kernels.GIVEN
            | transposed * kernels.TRANSPOSED
        )
        return (
            *(graph.by_source if transposed else graph.by_target),
            graph.num_targets if transposed else graph.num_sources,
            flags,
            () if self.selection is None else self.selection[:3],
            graph.blocks(flags, row_bytes, slots) if row_bytes else (),
        )
