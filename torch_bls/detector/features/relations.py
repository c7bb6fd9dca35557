"""A graph's edges as a few relations, over each of which a node aggregates."""

from collections.abc import Callable

import numpy as np
import torch
from msgspec import Struct
from scipy.sparse import coo_array, csr_array
from torch import Tensor
from torch_geometric.data import Data

from ...data import fields
from ...data.transforms import AddEdgeIntervals
from ...data.transforms.direction import count_edges
from ...ops.checks import check_index_type
from .labels import node_time, required_time

_MAX_GROUPS = 5  # Memory grows with each, so the rarest edge types share the last.


class Layout(Struct, frozen=True, forbid_unknown_fields=True):
    """Which relations there are.

    Each group of edge types is one, without direction. If any group is directed,
    the incoming edges of all such groups are one more. Where the nodes have
    times, messages pass only ``forward``: a node aggregates no later node, and over
    no later edge.
    """

    types: list[int]  # the values of ``edge_type``, sorted
    group_of: list[int]  # for each type
    directed: list[bool]  # for each group
    names: list[str]  # for each relation
    timed: bool
    forward: bool

    def __post_init__(self) -> None:
        if (
            self.types != sorted(set(self.types))
            or len(self.group_of) != len(self.types)
            or set(self.group_of) != set(range(len(self.directed)))
            or len(self.names) != len(self.directed) + any(self.directed)
        ):
            raise ValueError("the relations do not match their edge types")

    @classmethod
    def fit(cls, data: Data) -> "Layout":
        edges, edge_type = _typed_edges(data)
        types, counts = (part.tolist() for part in edge_type.unique(return_counts=True))
        by_size = sorted(types, key=dict(zip(types, counts, strict=True)).__getitem__)
        alone = types if len(types) <= _MAX_GROUPS else by_size[1 - _MAX_GROUPS :]
        group = dict(zip(alone, range(len(alone)), strict=True))
        group_of = [group.get(kind, len(alone)) for kind in types]

        given = dict(enumerate(data.schema.relations if "schema" in data else ()))
        names = [given.get(kind, str(kind)) for kind in alone]
        names += ["other relations"] * (len(alone) < len(types))
        parts = _adjacencies(edges, edge_type, types, group_of, data.num_nodes)
        directed = [(part != part.T).nnz > 0 for part in parts]
        names += ["incoming"] * any(directed)
        forward = node_time(data) is not None
        return cls(types, group_of, directed, names, "edge_time" in data, forward)

    @property
    def structure_width(self) -> int:
        return len(self.names) + 2 * any(self.directed) + 8 * self.timed

    def relations(self, data: Data) -> list[csr_array]:
        """Row ``i`` of each holds the distinct neighbours of node ``i``, not itself."""
        edges, edge_type = _typed_edges(data)
        new = ~torch.isin(edge_type, edge_type.new_tensor(self.types))
        if new.any() and "schema" not in data:  # else a link that joined no two rows
            raise ValueError(
                f"The detector was fitted on the edge types {self.types}, but this "
                f"graph has the type {int(edge_type[new][0])}"
            )
        if len(self.types) > 1 and len(edge_type):
            fields.field(data, "edge_type")

        def seen(mask: Tensor) -> list[csr_array]:
            chosen = (
                (edges, edge_type) if mask.all() else (edges[:, mask], edge_type[mask])
            )
            return _adjacencies(*chosen, self.types, self.group_of, data.num_nodes)

        if self.forward:
            outgoing, parts = (seen(mask & ~new) for mask in _visible(data))
        else:
            outgoing = parts = seen(~new)
        matrices = [part + out.T for part, out in zip(parts, outgoing, strict=True)]
        if one_way := [p for p, d in zip(parts, self.directed, strict=True) if d]:
            matrices.append(sum(one_way[1:], one_way[0]))
        return [matrix.astype(np.float32) for matrix in matrices]

    def structure(self, data: Data, relations: list[csr_array]) -> Tensor:
        """Columns that describe each node's edges: how many, and how far apart."""
        size = data.num_nodes
        columns = [torch.zeros(size, 0), *(degree(r)[:, None] for r in relations)]
        graph = _as_seen(data) if self.forward else data
        if any(self.directed):
            columns.append(count_edges(graph)[:size])
        if self.timed:
            time = fields.field(graph, "edge_time", graph.num_edges)
            dated = ~time.isnan()
            edges, time = fields.edges(graph)[:, dated], time[dated]
            graph = Data(edge_index=edges, edge_time=time, num_nodes=graph.num_nodes)
            columns.append(AddEdgeIntervals()(graph).x[:size])
        return torch.cat([column.float() for column in columns], dim=1)


def _visible(data: Data) -> Tensor:
    """``[2, E]``: whether each end of an edge knows of it at its own time."""
    times = required_time(data)[fields.edges(data)]
    begins = times.amax(0)
    if "edge_time" in data:
        begins = begins.fmax(fields.field(data, "edge_time", len(begins)).double())
    return begins <= times


def _as_seen(data: Data) -> Data:
    """Each edge once for each end that knows of it, with a spare node at the other."""
    side, edge = _visible(data).nonzero().t()
    ends = torch.full((2, len(edge)), data.num_nodes)
    ends[side, torch.arange(len(edge))] = fields.edges(data)[side, edge]
    time = data.edge_time[edge] if "edge_time" in data else None
    return Data(edge_index=ends, edge_time=time, num_nodes=data.num_nodes + 1)


def keep_entries(
    relation: csr_array, is_kept: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> csr_array:
    """``is_kept`` takes the node and the neighbour of each entry."""
    kept = relation.copy()
    nodes = np.arange(relation.shape[0]).repeat(np.diff(relation.indptr))
    kept.data *= is_kept(nodes, relation.indices)
    kept.eliminate_zeros()
    return kept


def degree(relation: csr_array) -> Tensor:
    return torch.from_numpy(np.diff(relation.indptr))


def neighbor_sum(relation: csr_array, values: Tensor) -> Tensor:
    return torch.from_numpy(relation @ values.numpy())


def neighbor_mean(relation: csr_array, values: Tensor) -> Tensor:
    return neighbor_sum(relation, values).div_(degree(relation).clamp(min=1)[:, None])


def _typed_edges(data: Data) -> tuple[Tensor, Tensor]:
    edges = fields.edges(data)
    if "edge_type" not in data:
        return edges, torch.zeros_like(edges[0])
    edge_type = fields.field(data, "edge_type", edges.size(1))
    check_index_type("edge_type", edge_type)
    return edges, edge_type.long()


def _adjacencies(
    edges: Tensor, edge_type: Tensor, types: list[int], group_of: list[int], size: int
) -> list[csr_array]:
    """One matrix for each group, with a row for each target."""
    position = torch.searchsorted(edge_type.new_tensor(types), edge_type.contiguous())
    group = edge_type.new_tensor(group_of)[position].masked_fill(
        edges[0] == edges[1], -1
    )
    parts = []
    for number in range(len(set(group_of))):
        source, target = edges[:, group == number].int().numpy()
        ones = np.ones(len(source), bool)
        parts.append(coo_array((ones, (target, source)), (size, size)).tocsr())
    return parts
