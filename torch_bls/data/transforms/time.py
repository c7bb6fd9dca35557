"""Features from the times of edges."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import index_to_mask, scatter

from .. import fields
from .fitted import FittedTransform


def intervals(nodes: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The gaps between successive edges of each node, and the node of each gap."""
    time, order = time.sort()
    nodes, order = nodes[order].sort(stable=True)
    same = nodes[1:] == nodes[:-1]
    return time[order].diff()[same].double(), nodes[1:][same]


@dataclass(eq=False)
class AddEdgeIntervals(BaseTransform):
    """Appends to ``x`` how quickly each node's edges follow each other.

    There are eight new columns: four for the in-edges, and then four for the
    out-edges. They hold the mean, shortest and longest gap in ``edge_time`` between
    successive edges, and a flag for the nodes that have a gap at all. With fewer than
    two edges, all four are 0. Edges from :class:`AddReverseEdges` are not counted.

    Args:
        log: Whether to give ``log(1 + gap)``.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import AddEdgeIntervals
        >>> data = Data(edge_index=torch.tensor([[0, 0, 0], [1, 2, 3]]), num_nodes=4)
        >>> data.edge_time = torch.tensor([10, 12, 20])
        >>> AddEdgeIntervals(log=False)(data).x[0]
        tensor([0., 0., 0., 0., 5., 2., 8., 1.])
    """

    log: bool = True

    def forward(self, data: Data) -> Data:
        graph, size = fields.original_edges(data), data.num_nodes
        source, target = fields.edges(graph)
        time, columns = fields.times(graph, "edge_time", len(source)), []
        for ends in (target, source):
            gaps, nodes = intervals(ends, time)
            for reduce in ("mean", "min", "max"):
                column = scatter(gaps, nodes, 0, size, reduce)
                columns.append((column.log1p() if self.log else column).float())
            columns.append(index_to_mask(nodes, size).float())
        return fields.append_columns(data, torch.stack(columns, dim=1))


@dataclass(eq=False)
class EncodeEdgeTime(FittedTransform[float]):
    r"""Appends to ``edge_attr`` an encoding of each edge's age, as TGAT uses one.

    The age :math:`a` runs from the edge's ``edge_time`` to that of the latest edge
    into the same node, so the origin of time does not matter. Nor does its unit:
    with :math:`A` the greatest age at a node of ``train_mask``, column :math:`k` of
    the :math:`d` new ones is

    .. math::
        \cos\big(\pi \, r^{k / (d - 1)} \, a / A\big).

    Add reverse edges first, so that each gets its own age. To keep :math:`A` for other
    graphs, call :meth:`~.FittedTransform.fit`.

    Args:
        channels: The number of columns, :math:`d`.
        resolution: :math:`r`, the ratio of the highest frequency to the lowest.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import EncodeEdgeTime
        >>> data = Data(edge_index=torch.tensor([[1, 2], [0, 0]]), num_nodes=3)
        >>> data.edge_time = torch.tensor([10, 20])
        >>> data.train_mask = torch.tensor([True, True, True])
        >>> EncodeEdgeTime(channels=2, resolution=2)(data).edge_attr.tolist()
        [[-1.0, 1.0], [1.0, 1.0]]
    """

    channels: int = 8
    resolution: float = 256.0

    def __post_init__(self) -> None:
        if self.channels < 1 or not 1 <= self.resolution < torch.inf:
            raise ValueError("'channels' and 'resolution' must be at least 1")

    @staticmethod
    def _ages(data: Data) -> Tensor:
        target = fields.edges(data)[1]
        time = fields.times(data, "edge_time", len(target))
        return (scatter(time, target, 0, data.num_nodes, "max")[target] - time).double()

    def _learn(self, data: Data, nodes: Tensor) -> float:
        ages = self._ages(data)
        ages = ages[index_to_mask(nodes, data.num_nodes)[data.edge_index[1]]]
        return float(ages.max()) if ages.any() else 1.0

    def _apply(self, data: Data, state: float) -> Data:
        ages = (self._ages(data) / state).float()
        steps = torch.linspace(0, 1, self.channels, device=ages.device)
        encoding = ages.outer(torch.pi * self.resolution**steps).cos_()
        return fields.append_columns(data, encoding, "edge_attr")
