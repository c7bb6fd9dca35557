"""From a graph to what the network and the trees read about each node."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from ...data import fields
from ...ops.graph import Neighbors
from .encoder import Encoder
from .label_features import Evidence, repeating_columns
from .labels import node_time
from .relations import Layout, neighbor_mean

CHUNK = 4096  # nodes that are scored at a time


class Inputs(NamedTuple):
    own: Tensor  # [N, D]: encoded features and degrees
    context: Tensor  # [N, 2, channels, D], float16: their means at one and two hops
    evidence: Tensor  # [N, L]: the labels that each node hears
    channels: list[Neighbors]


class Featurizer(NamedTuple):
    """All that is fixed at fitting about how a graph becomes :class:`Inputs`."""

    layout: Layout
    features: Encoder
    structure: Encoder
    repeating: list[int]
    fraud_rate: float
    timed: bool

    @classmethod
    def fit(cls, data: Data, y: Tensor) -> tuple["Featurizer", Inputs]:
        """Also returns the inputs of ``data``, given the training labels ``y``."""
        (x, categorical), layout = raw_features(data), Layout.fit(data)
        if not (x.size(1) or layout.types):
            raise ValueError("The graph has neither features nor edges to learn from")
        channels = layout.channels(data)
        counts = layout.structure(data, channels)
        self = cls(
            layout,
            Encoder.fit(x, categorical),
            Encoder.fit(counts, torch.zeros(counts.size(1), dtype=torch.bool)),
            repeating_columns(x),
            float(y[y >= 0].double().mean()),
            node_time(data) is not None,
        )
        return self, self._inputs(data, x, y, channels, counts)

    def __call__(self, data: Data, y: Tensor) -> Inputs:
        x, _ = raw_features(data)
        if x.size(1) != len(self.features.knots):
            raise ValueError(
                f"The detector was fitted on {len(self.features.knots)} features, "
                f"but 'x' has {x.size(1)}"
            )
        channels = self.layout.channels(data)
        return self._inputs(data, x, y, channels, self.layout.structure(data, channels))

    def _inputs(
        self,
        data: Data,
        x: Tensor,
        y: Tensor,
        channels: list[Neighbors],
        counts: Tensor,
    ) -> Inputs:
        size = len(x)
        own = torch.cat([self.features(x), self.structure(counts)], dim=1)
        context = torch.empty(size, 2, len(channels), own.size(1), dtype=torch.float16)
        for number, channel in enumerate(channels):
            context[:, 0, number] = near = neighbor_mean(channel, own)
            context[:, 1, number] = neighbor_mean(channel, near)

        key = fields.field(data, "key", size) if "key" in data else torch.arange(size)
        time = node_time(data) if self.timed else None
        heard = Evidence(y, self.fraud_rate, key.long(), time)
        columns = [column for c in channels for column in heard.of_neighbors(c)]
        columns += [heard.of_equals(x[:, number]) for number in self.repeating]
        evidence = torch.stack(columns, dim=1) if columns else own[:, :0]
        return Inputs(own, context, evidence, channels)


def raw_features(data: Data) -> tuple[Tensor, Tensor]:
    """``x``, and which of its columns are categories."""
    x = torch.zeros(data.num_nodes, 0)
    if "x" in data:
        given = fields.field(data, "x").detach()
        # float32 would merge large integer codes.
        x = fields.matrix(Data(given if given.is_floating_point() else given.double()))
    if len(x) != data.num_nodes:
        raise ValueError(f"'x' has {len(x)} rows for {data.num_nodes} nodes")
    if "categorical" not in data:
        return x, torch.zeros(x.size(1), dtype=torch.bool)
    return x, fields.field(data, "categorical", x.size(1)).bool()
