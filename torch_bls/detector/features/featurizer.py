"""From a graph to its :class:`Inputs`."""

from typing import NamedTuple

import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch_geometric.data import Data

from ...data import fields
from .encoder import Encoder
from .inputs import Context, Inputs
from .label_features import PER_RELATION, LabelFeatures, repeating_columns
from .labels import node_group, required_time
from .past_labels import PastLabelFeatures
from .relations import Layout

Ratios = list[tuple[int, int]]  # columns of ``x``: a numerator and a denominator


class Featurizer(NamedTuple):
    """All that is fixed at fitting about how a graph becomes :class:`Inputs`."""

    layout: Layout
    features: Encoder
    structure: Encoder
    ratios: Ratios
    repeating: list[int]
    fraud_rate: float
    delay: float  # after which a label is read, where the nodes have times

    @classmethod
    def fit(
        cls, data: Data, y: Tensor, ratios: Ratios, delay: float
    ) -> tuple["Featurizer", Inputs]:
        """Also returns the inputs of ``data``, given the training labels ``y``."""
        (x, categorical), layout = raw_features(data), Layout.fit(data)
        if not (x.size(1) or layout.types):
            raise ValueError("The graph has neither features nor edges to learn from")
        relations = layout.relations(data)
        counts = layout.structure(data, relations)
        categorical = torch.cat([categorical, categorical.new_zeros(len(ratios))])
        self = cls(
            layout,
            Encoder.fit(with_ratios(x, ratios), categorical),
            Encoder.fit(counts, categorical.new_zeros(counts.size(1))),
            ratios,
            repeating_columns(x),
            float(y[y >= 0].double().mean()),
            delay,
        )
        own = self._own(x, counts)
        del counts
        return self, self._inputs(data, y, own, relations)

    @property
    def num_features(self) -> int:
        """The columns of ``x``."""
        return len(self.features.knots) - len(self.ratios)

    @property
    def widths(self) -> tuple[int, int, int]:
        """The numbers of own inputs, of relations and of label features."""
        relations = len(self.layout.names)
        labels = PER_RELATION * relations + len(self.repeating)
        return self.features.width + self.structure.width, relations, labels

    def __call__(self, data: Data, y: Tensor) -> Inputs:
        x, _ = raw_features(data)
        if x.size(1) != self.num_features:
            raise ValueError(
                f"The detector was fitted on {self.num_features} features, "
                f"but 'x' has {x.size(1)}"
            )
        relations = self.layout.relations(data)
        own = self._own(x, self.layout.structure(data, relations))
        return self._inputs(data, y, own, relations)

    def times(self, data: Data) -> Tensor | None:
        return required_time(data) if self.layout.forward else None

    def label_features(
        self, data: Data, y: Tensor, relations: list[csr_array]
    ) -> Tensor:
        """The only inputs that depend on the labels ``y``."""
        labels: LabelFeatures | PastLabelFeatures
        if (time := self.times(data)) is None:
            labels = LabelFeatures(y, self.fraud_rate, node_group(data))
        else:
            labels = PastLabelFeatures(y, self.fraud_rate, time, self.delay)
        x, out = raw_features(data)[0], torch.empty(len(y), self.widths[2])
        labels.of_neighbors(relations, out)
        for place, number in enumerate(self.repeating, PER_RELATION * len(relations)):
            out[:, place] = labels.of_equals(x[:, number])
        return out

    def _own(self, x: Tensor, counts: Tensor) -> Tensor:
        features = self.features(with_ratios(x, self.ratios))
        return torch.cat([features, self.structure(counts)], dim=1)

    def _inputs(
        self, data: Data, y: Tensor, own: Tensor, relations: list[csr_array]
    ) -> Inputs:
        labels = self.label_features(data, y, relations)
        contexts = [Context.of(relation, own) for relation in relations]
        return Inputs(own, relations, contexts, labels)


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


def with_ratios(x: Tensor, ratios: Ratios) -> Tensor:
    if not ratios:
        return x
    above, below = torch.tensor(ratios).t()
    return torch.cat([x, x[:, above] / x[:, below]], dim=1)
