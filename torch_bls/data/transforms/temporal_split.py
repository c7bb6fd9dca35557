"""A split by time, in which no part sees a later one's edges or labels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import index_to_mask, scatter

from .. import fields

_MASKS = ("train_mask", "val_mask", "test_mask")


@dataclass(eq=False)
class TemporalSplit(BaseTransform):
    """Splits the labelled nodes by time, and gives each part the graph of its period.

    Calling it returns the training, validation and test graphs, with unchanged node
    ids. Each ends at its ``end_time``, the time of its last node. It has no edge with
    a later ``edge_time`` and no label of a later node, however many hops a model
    looks. Of its three ``[N]`` masks, only its own has nodes. Nodes of equal time stay
    in the same part.

    Split first and derive features afterwards, or they will count later edges.

    Args:
        train: The share of training nodes, which are the earliest.
        val: The share of validation nodes. The rest are test nodes.
        node_time: The attribute that holds the time of each node. By default that
            is the time of its first edge, and a node without edges is in no part.

    Example:
        >>> from torch_bls.data import synthetic_dgraph
        >>> from torch_bls.data.transforms import TemporalSplit
        >>> train, val, test = TemporalSplit()(synthetic_dgraph(1000))
        >>> train.num_edges < val.num_edges < test.num_edges
        True
        >>> bool(train.edge_time.max() <= train.end_time)
        True
    """

    train: float = 0.7
    val: float = 0.15
    node_time: str | None = None

    def __post_init__(self) -> None:
        if not (self.train > 0 and self.val > 0 and self.train + self.val < 1):
            raise ValueError(
                "'train' and 'val' must be positive and leave a share for testing "
                f"(got {self.train} and {self.val})"
            )

    def forward(self, data: Data) -> tuple[Data, ...]:
        edges = data.edge_index = fields.edges(data)
        edge_time = fields.times(data, "edge_time", edges.size(1))
        y = fields.labels(data)
        if "x" not in data:  # PyG would count the nodes from the remaining edges.
            data.num_nodes = len(y)
        if self.node_time is None:
            time = scatter(edge_time.repeat(2), edges.flatten(), 0, len(y), "min")
            remaining = (y >= 0) & index_to_mask(edges.flatten(), len(y))
        else:
            time, remaining = fields.times(data, self.node_time, len(y)), y >= 0

        graphs, known = [], torch.zeros_like(remaining)
        for own, end in zip(_MASKS, self._ends(time[remaining]), strict=True):
            part = remaining & (time <= end)
            remaining, known = remaining & ~part, known | part
            graph = data.edge_subgraph(edge_time <= end)
            graph.y, graph.end_time = y.where(known, -1), end
            for key in _MASKS:
                graph[key] = part if key == own else torch.zeros_like(part)
            graphs.append(graph)
        return tuple(graphs)

    def _ends(self, time: Tensor) -> Tensor:
        shares = self.train, self.train + self.val, 1
        last = [max(round(share * len(time)) - 1, 0) for share in shares]
        if len(time) and len(ends := time.sort().values[last].unique()) == 3:
            return ends
        raise ValueError(
            f"A part would be empty: the {len(time)} labelled nodes that have a time "
            f"are too few, or too many share one of their {len(time.unique())} times"
        )
