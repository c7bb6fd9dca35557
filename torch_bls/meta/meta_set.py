"""Choosing a meta set from the training labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import check_index_type, check_range
from ..ops.graph import endpoints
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
    classes = train.y.unique()
    if len(classes) < 2 or not train.has_benign:
        raise ValueError(
            "A meta set needs both benign and fraud nodes among the training nodes"
        )
    edges, num_nodes = _as_one_graph(edge_index, len(y), node_type)
    label = train.y.new_full((num_nodes,), -1, dtype=torch.int32)
    label[train.ids] = train.y.int()
    heard = _neighbor_votes(edges, label, train.num_classes)

    members = [(label == each).nonzero().squeeze(1) for each in classes]
    rarest = min(len(nodes) for nodes in members)
    size = min(rarest // 20, _MAX_PER_CLASS) if ratio is None else int(ratio * rarest)
    size = min(rarest, max(_MIN_PER_CLASS, size))
    chosen = []
    for each, nodes in zip(classes, members, strict=True):
        votes = heard.index_select(0, nodes).double()
        agreeing = votes[:, each]
        assortativity = (agreeing / votes.sum(dim=1)).nan_to_num(-1)
        order = agreeing.long().argsort(descending=True, stable=True)
        order = order[assortativity[order].argsort(descending=True, stable=True)]
        chosen.append(nodes[order[:size]])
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


def _neighbor_votes(edges: Tensor, label: Tensor, num_classes: int) -> Tensor:
    """``[N, C]``: the labels that each labelled node hears from others."""
    ends = endpoints(edges)
    for end in ends:
        check_index_type("edge_index", end)
        check_range("edge_index", end, len(label))

    def links_of(is_member: Tensor) -> tuple[Tensor, Tensor]:
        """Each member, once for each of its edges, and the node at the other end."""
        parts = []
        for own, other in (ends, ends[::-1]):
            chosen = is_member.index_select(0, own).nonzero().squeeze(1)
            parts.append([end.index_select(0, chosen).long() for end in (own, other)])
        node, other = map(torch.cat, zip(*parts, strict=True))
        return node, other.masked_fill_(node == other, len(label))  # a spare row

    voter, hearer = links_of(label >= 0)
    slots = hearer.mul_(num_classes).add_(label.index_select(0, voter))
    near = slots.bincount(minlength=(len(label) + 1) * num_classes)
    near = near.view(-1, num_classes)
    near[-1] = 0
    is_lonely = (label >= 0) & (near[:-1].amax(dim=1) == 0)
    if not is_lonely.any():
        return near

    node, other = links_of(is_lonely)
    pairs, count = (node * len(near) + other).unique(return_counts=True)
    node, other = pairs // len(near), pairs % len(near)
    far = near.index_select(0, other)
    # A node must not hear its own label come back, once for each link.
    far.scatter_add_(1, label[node, None].long(), -count[:, None]).clamp_(min=0)
    return near.index_add_(0, node, far * count[:, None])
