"""Choosing a meta set from the training labels."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.checks import check_index_type, check_range
from ..ops.graph import MAX_SIZE, endpoints
from .labels import Labels, NodeType

_MIN_PER_CLASS, _MAX_PER_CLASS = 10, 128


def select_meta_set(
    edge_index: Tensor | Mapping[tuple[str, str, str], Tensor],
    y: Tensor,
    index: Tensor,
    ratio: float | None = None,
    node_type: NodeType = None,
    label_index: Tensor | None = None,
) -> Tensor:
    """Chooses the training nodes whose neighbours agree most with their labels.

    A node's assortativity is the share of its labelled neighbours, in either
    direction, that have its label. A node without labelled neighbours uses those two
    hops away. Only training labels are read. Among nodes of equal assortativity, the
    one with more agreeing neighbours comes first. The neighbours of a labelled edge are
    the other labelled edges at its two ends.

    Args:
        edge_index: The ``[2, E]`` edges, or a dictionary of them by edge type.
        y: The ``[N]`` labels: 0 for benign, 1 for fraud and negative for unknown.
        index: The training nodes, as a mask or indices.
        ratio: The number of nodes to take from each class, as a share of the rarest
            class. It is at least ten nodes, if there are that many. The default is 5%
            and at most 128 nodes, so that the meta set is a small part of a mini-batch.
        node_type: With a dictionary of edges, the node type or edge type that ``y``
            belongs to.
        label_index: What the rows of ``y`` stand for, if they are not all nodes:
            ``[N]`` node ids, or the ``[2, N]`` ends of edges. ``index`` then refers to
            those rows.

    Returns:
        The ``[M]`` sorted indices of the chosen rows of ``y``, with equally many of
        each class.

    Example:
        >>> from torch_bls import select_meta_set
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(1000)
        >>> meta = select_meta_set(data.edge_index, data.y, data.train_mask)
        >>> data.y[meta].bincount()
        tensor([10, 10])
    """
    if ratio is not None and not 0 < ratio <= 1:
        raise ValueError(f"'ratio' must lie in (0, 1] (got {ratio})")
    labels = Labels.read(y, index, label_index, node_type)
    train = labels.train
    classes = train.y.unique()
    if len(classes) < 2 or not train.has_benign:
        raise ValueError(
            "A meta set needs both benign and fraud nodes among the training nodes"
        )
    label = train.y.new_full((len(y),), -1, dtype=torch.int32)
    label[train.ids] = train.y.int()
    all_votes = _votes(edge_index, label, labels, node_type)

    members = [(label == each).nonzero().squeeze(1) for each in classes]
    if label_index is not None and label_index.dim() == 1:  # Node ids break ties.
        ids = label_index.to(y.device)
        members = [rows[ids[rows].argsort(stable=True)] for rows in members]
    rarest = min(len(nodes) for nodes in members)
    size = min(rarest // 20, _MAX_PER_CLASS) if ratio is None else int(ratio * rarest)
    size = min(rarest, max(_MIN_PER_CLASS, size))
    chosen = []
    for each, nodes in zip(classes, members, strict=True):
        votes = all_votes.index_select(0, nodes).double()
        agreeing = votes[:, each]
        assortativity = (agreeing / votes.sum(dim=1)).nan_to_num(-1)
        order = agreeing.long().argsort(descending=True, stable=True)
        order = order[assortativity[order].argsort(descending=True, stable=True)]
        chosen.append(nodes[order[:size]])
    return torch.cat(chosen).sort().values


def _votes(edges: Any, label: Tensor, labels: Labels, node_type: NodeType) -> Tensor:
    """``[M, C]``: how many of each labelled row's neighbours have each label."""
    ends, num_classes = labels.ends, labels.train.num_classes
    if ends is None:
        edges, size = _as_one_graph(edges, len(label), node_type)
        return _neighbor_votes(
            edges, F.pad(label, (0, size - len(label)), value=-1), num_classes
        )
    check_range("label_index", ends, MAX_SIZE)
    size = int(ends.max()) + 1
    if len(ends) == 1:
        edges, size = _as_one_graph(
            edges, max(size, _count(edges, node_type)), node_type
        )
        # Of a node's several rows, the highest label is its label.
        at_node = label.new_full((size,), -1).scatter_reduce_(0, ends[0], label, "amax")
        return _neighbor_votes(edges, at_node, num_classes)[ends[0]]

    if labels.types[0] != labels.types[1]:
        ends = torch.stack([ends[0], ends[1] + size])
    own = (label[:, None] == torch.arange(num_classes, device=label.device)).long()
    at_node = own.new_zeros(2 * size, num_classes)
    at_node.index_add_(0, ends[0], own).index_add_(0, ends[1], own)
    own_votes = 2 + 2 * (ends[0] == ends[1])[:, None]  # An edge must not count itself.
    return at_node[ends].sum(dim=0) - own_votes * own


def _count(edges: Any, node_type: NodeType) -> int:
    """The number of nodes of a type that the edges show."""
    if isinstance(edges, Mapping):
        ends = [index for kind, index in _sides(edges) if kind == node_type]
    else:
        ends = list(endpoints(_as_one_graph(edges, 0, None)[0]))
    return max((int(index.max()) + 1 for index in ends if len(index)), default=0)


def _sides(edges: Mapping[Any, Tensor]) -> list[tuple[str, Tensor]]:
    return [
        (kind, index)
        for edge_type, adjacency in edges.items()
        for kind, index in zip(edge_type[::2], endpoints(adjacency), strict=True)
    ]


def _as_one_graph(
    edges: Any, num_labelled: int, node_type: NodeType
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
    offsets, total = {node_type: 0}, num_labelled
    for kind in sorted(types - {node_type}):
        offsets[kind] = total
        total += _count(edges, kind)
    shifted = [index.long() + offsets[kind] for kind, index in _sides(edges)]
    return torch.stack([torch.cat(shifted[0::2]), torch.cat(shifted[1::2])]), total


def _neighbor_votes(edges: Tensor, label: Tensor, num_classes: int) -> Tensor:
    """``[N, C]``: the labels of each labelled node's neighbours."""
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

    voter, neighbor = links_of(label >= 0)
    slots = neighbor.mul_(num_classes).add_(label.index_select(0, voter))
    near = slots.bincount(minlength=(len(label) + 1) * num_classes)
    near = near.view(-1, num_classes)
    near[-1] = 0
    has_no_votes = (label >= 0) & (near[:-1].amax(dim=1) == 0)
    if not has_no_votes.any():
        return near

    node, other = links_of(has_no_votes)
    pairs, count = (node * len(near) + other).unique(return_counts=True)
    node, other = pairs // len(near), pairs % len(near)
    far = near.index_select(0, other)
    # A node must not count its own label, once for each link.
    far.scatter_add_(1, label[node, None].long(), -count[:, None]).clamp_(min=0)
    return near.index_add_(0, node, far * count[:, None])
