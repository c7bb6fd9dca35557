"""A graph as a model sees it."""

import functools
from collections.abc import Iterator

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..features.labels import known_labels, unlabelled
from .explanation import neighbor_table
from .graph_model import GraphModel, own_numbers
from .graph_reasons import graph_reasons


class GraphScores:
    def __init__(self, model: GraphModel, data: Data) -> None:
        self.model, self.data, self.inputs = model, data, model.inputs(data)
        self.is_open = unlabelled(data)  # the nodes that can be alerts

    @functools.cached_property
    def score(self) -> Tensor:
        return self.scores(torch.arange(self.data.num_nodes))

    def scores(self, nodes: Tensor) -> Tensor:
        return self.model.scores(self.inputs, nodes)

    def reasons(self, nodes: Tensor) -> pl.DataFrame:
        return graph_reasons(self.model, self.data, self.inputs, nodes)

    def neighbors(self, nodes: Tensor) -> pl.DataFrame:
        prob = self.model.network.pseudo_labels(self.inputs, nodes)
        columns = prob, self.score, known_labels(self.data)
        return neighbor_table(self.model, self.inputs, nodes, *columns)

    def drift(self) -> Iterator[str]:
        if self.model.featurizer.widths[2] and (known_labels(self.data) < 0).all():
            yield (
                "No row has a label, so no score reads the frauds of linked rows. "
                "Include your labelled rows."
            )
        if (usual := self.model.usual) is not None:
            alerts = self.score[self.is_open] >= self.model.threshold
            yield from usual.changes(own_numbers(self.data, self.is_open), alerts)
