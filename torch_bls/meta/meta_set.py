"""Choosing a meta set from the training labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops.aggregate import spread
from ..ops.graph import Neighbors, endpoints, graph_of
from .nodes import labelled

_MIN_PER_CLASS, _MAX_PER_CLASS = 10, 128


def select_meta_set(
    edge_index: Tensor | Mapping[tuple[str, str, str], Tensor],
    y: Tensor,
    index: Tensor,
    ratio: float | None = None,
    node_type: str | None = None,
) -> Tensor:
    """The training nodes whose labels their neighbours most agree with.

    A node's assortativity is the share of its labelled neighbours, in either
    direction, that have its label; with no such neighbour it looks two hops out.
    Only training labels are read. Among equals, the node with more agreeing
    neighbours comes first.

    Args:
        edge_index: The edges, or a dictionary of them by edge type.
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        index: The training nodes, as a mask or indices.
        ratio: Each class gives this share of the rarest class's size: at least
            ten nodes, where there are that many. By default it is 5%, up to 128
            nodes, so that the meta set stays a small part of a mini-batch.
        node_type: With a dictionary of edges, the type that ``y`` belongs to.

    Returns:
        Sorted node indices, equally many of each class.
    """
    if ratio is not None and not 0 < ratio <= 1:
        raise ValueError(f"'ratio' must lie in (0, 1] (got {ratio})")
    train = labelled("index", index, y)
    votes = torch.zeros(
        len(y), max(train.num_classes, 1), dtype=torch.float64, device=y.device
    )
    votes[train.ids, train.y] = 1
    members = [column.nonzero().squeeze(1) for column in votes.t() if column.any()]
    if len(members) < 2 or not train.has_benign:
        raise ValueError(
            "A meta set needs both benign and fraud nodes among the training nodes"
        )

    heard = _neighbor_votes(*_as_one_graph(edge_index, len(y), node_type), votes)
    agreeing = (heard * votes).sum(dim=1)
    assortativity = (agreeing / heard.sum(dim=1)).nan_to_num(-1)

    rarest = min(len(nodes) for nodes in members)
    size = min(rarest // 20, _MAX_PER_CLASS) if ratio is None else int(ratio * rarest)
    size = min(rarest, max(_MIN_PER_CLASS, size))
    chosen = []
    for nodes in members:
        for key in (agreeing, assortativity):
            nodes = nodes[key[nodes].argsort(descending=True, stable=True)]
        chosen.append(nodes[:size])
    return torch.cat(chosen).sort().values


def _as_one_graph(
    edges: Any, num_labelled: int, node_type: str | None
) -> tuple[Tensor, int]:
    """All edges in one numbering, in which the labelled type comes first."""
    if isinstance(edges, Tensor):
        if edges.layout == torch.strided and (edges.dim() != 2 or len(edges) != 2):
            raise ValueError(f"'edge_index' must be [2, E] (got {list(edges.shape)})")
        return edges.as_tensor() if hasattr(edges, "as_tensor") else edges, num_labelled
    if not isinstance(edges, Mapping):
        raise TypeError(
            f"'edge_index' must be a tensor or a dictionary (got {type(edges)})"
        )
    types = {kind for edge_type in edges for kind in edge_type[::2]}
    if node_type not in types:
        raise ValueError(f"Pass the labelled 'node_type', one of {sorted(types)}")
    sides = [
        (kind, index)
        for edge_type, adjacency in edges.items()
        for kind, index in zip(edge_type[::2], endpoints(adjacency), strict=True)
    ]
    offsets, total = {node_type: 0}, num_labelled
    for kind in sorted(types - {node_type}):
        offsets[kind] = total
        total += max(
            (int(i.max()) + 1 for k, i in sides if k == kind and len(i)), default=0
        )
    shifted = [index.long() + offsets[kind] for kind, index in sides]
    return torch.stack([torch.cat(shifted[0::2]), torch.cat(shifted[1::2])]), total


def _neighbor_votes(edges: Tensor, num_nodes: int, votes: Tensor) -> Tensor:
    """The labels that each labelled-type node hears from others, by class."""
    graph = graph_of(edges, num_nodes, num_nodes, loops=True)
    links = Neighbors(graph).with_loops(added=False, given=False)

    def hop(values: Tensor) -> Tensor:
        return spread(links, values) + spread(links, values, transposed=True)

    padded = torch.nn.functional.pad(votes, (0, 0, 0, num_nodes - len(votes)))
    near = hop(padded)
    lonely = (near.sum(dim=1) == 0) & padded.any(dim=1)
    if not lonely.any():
        return near[: len(votes)]

    # A node must not hear its own label come back: m links to one neighbour
    # make m * m such walks.
    ends = torch.stack(endpoints(edges)).long()
    node, other = torch.cat(
        [ends[:, lonely[ends[0]]], ends[:, lonely[ends[1]]].flip(0)], dim=1
    )
    pairs, count = (node * num_nodes + other)[node != other].unique(return_counts=True)
    echoes = padded.new_zeros(num_nodes).index_add_(
        0, pairs // num_nodes, count.double() ** 2
    )
    far = hop(near) - echoes[:, None] * padded
    return far.where(lonely[:, None], near)[: len(votes)]
