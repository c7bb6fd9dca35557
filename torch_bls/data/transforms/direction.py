"""Reverse edges, and features from the direction and the type of edges."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from .. import fields


@dataclass(eq=False)
class AddReverseEdges(BaseTransform):
    """Appends the reverse of each edge, and marks it in the bool ``edge_reversed``.

    A reverse edge has the attributes of its original. Unlike PyG's ``ToUndirected``,
    this merges no edges, so types and times stay intact. Self loops are not repeated,
    so ``E`` edges become at most ``2 * E``.

    Args:
        num_types: If given, a reverse edge has the ``edge_type`` of its original
            plus this number. In a graph without types, all edges are of type 0.
        flag: Whether to append ``edge_reversed`` to ``edge_attr`` too.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import AddReverseEdges
        >>> data = Data(torch.zeros(2, 1), torch.tensor([[0], [1]]))
        >>> data = AddReverseEdges(num_types=1)(data)
        >>> data.edge_index.tolist(), data.edge_type.tolist()
        ([[0, 1], [1, 0]], [0, 1])
    """

    num_types: int | None = None
    flag: bool = False

    def forward(self, data: Data) -> Data:
        edges = data.edge_index = fields.edges(data)
        if "edge_reversed" in data:
            raise ValueError("This graph has its reverse edges already")
        own = torch.arange(edges.size(1), device=edges.device)
        if self.num_types is not None and "edge_type" not in data:
            data.edge_type = torch.zeros_like(own)
        repeated = own[edges[0] != edges[1]]
        data = data.edge_subgraph(torch.cat([own, repeated]))
        data.edge_index[:, len(own) :] = edges[:, repeated].flip(0)
        is_reversed = torch.arange(data.num_edges, device=edges.device) >= len(own)
        data.edge_reversed = is_reversed
        if self.num_types is not None:
            types = fields.edge_types(data, self.num_types)
            data.edge_type = types + self.num_types * is_reversed
        if self.flag:
            fields.append_columns(data, is_reversed[:, None], "edge_attr")
        return data


def count_edges(graph: Data, types: Tensor | int = 0, num_types: int = 1) -> Tensor:
    """``[N, 2 * num_types]``: each node's in-edges by type, then its out-edges."""
    source, target = fields.edges(graph)
    counts = torch.zeros(graph.num_nodes, 2 * num_types, device=source.device)
    for side, nodes in enumerate([target, source]):
        # Counted in integers, because float32 stops adding at 2**24.
        slots = nodes if num_types == 1 else nodes * num_types + types
        slots = slots.bincount(minlength=counts.numel() // 2)
        counts.view(-1, 2, num_types)[:, side] = slots.view(-1, num_types)
    return counts


@dataclass(eq=False)
class AddDegrees(BaseTransform):
    """Appends each node's in-degree and out-degree to ``x``, as two more columns.

    Edges from :class:`AddReverseEdges` are not counted.

    Args:
        log: Whether to give ``log(1 + degree)``.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import AddDegrees
        >>> data = Data(edge_index=torch.tensor([[0, 0], [1, 2]]), num_nodes=3)
        >>> AddDegrees(log=False)(data).x.tolist()
        [[0.0, 2.0], [1.0, 0.0], [1.0, 0.0]]
    """

    log: bool = True

    def forward(self, data: Data) -> Data:
        counts = count_edges(fields.original_edges(data))
        return fields.append_columns(data, counts.log1p_() if self.log else counts)


@dataclass(eq=False)
class AddEdgeTypeCounts(BaseTransform):
    """Appends to ``x`` each node's number of edges of each ``edge_type``.

    The ``2 * num_types`` new columns count the in-edges of each type, and then the
    out-edges. Edges from :class:`AddReverseEdges` are not counted.

    Args:
        num_types: The number of values that ``edge_type`` may take; 12 in DGraph.
        log: Whether to give ``log(1 + count)``.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import AddEdgeTypeCounts
        >>> data = Data(edge_index=torch.tensor([[0, 0], [1, 1]]), num_nodes=2)
        >>> data.edge_type = torch.tensor([1, 1])
        >>> AddEdgeTypeCounts(num_types=2, log=False)(data).x.tolist()
        [[0.0, 0.0, 0.0, 2.0], [0.0, 2.0, 0.0, 0.0]]
    """

    num_types: int
    log: bool = True

    def __post_init__(self) -> None:
        if self.num_types < 1:
            raise ValueError(f"'num_types' must be at least 1 (got {self.num_types})")

    def forward(self, data: Data) -> Data:
        graph = fields.original_edges(data)
        types = fields.edge_types(graph, self.num_types)
        counts = count_edges(graph, types, self.num_types)
        return fields.append_columns(data, counts.log1p_() if self.log else counts)
