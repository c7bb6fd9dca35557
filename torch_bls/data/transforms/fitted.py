"""Transforms that learn something, and only from the training nodes."""

from abc import abstractmethod
from typing import Generic, Self, TypeVar

from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from ...ops.inputs import as_index
from .. import fields

State = TypeVar("State")


class FittedTransform(BaseTransform, Generic[State]):
    """The base of :class:`.ImputeMissing` and :class:`.EncodeEdgeTime`.

    Until :meth:`fit` is called, each call learns anew from the graph it gets.
    """

    _state: State | None = None

    def fit(self, data: Data) -> Self:
        """Learns from ``data.train_mask`` once, for every graph that follows."""
        self._state = self._learn_from_training(data)
        return self

    def forward(self, data: Data) -> Data:
        state = self._learn_from_training(data) if self._state is None else self._state
        return self._apply(data, state)

    def _learn_from_training(self, data: Data) -> State:
        fields.check_graph(data)
        if "train_mask" in data:
            nodes = as_index("train_mask", data.train_mask, data.num_nodes)
            if len(nodes):
                return self._learn(data, nodes)
        raise ValueError(
            f"{type(self).__name__} learns from the nodes of 'train_mask', and this "
            "graph has none. Set the mask, or call fit() on the training graph first."
        )

    @abstractmethod
    def _learn(self, data: Data, nodes: Tensor) -> State: ...

    @abstractmethod
    def _apply(self, data: Data, state: State) -> Data: ...
