"""The base of the transforms that learn from the training nodes."""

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

    These learn from the nodes of ``train_mask`` alone. Call :meth:`fit` once to apply
    what they learned to other graphs. Until then, each call learns anew from the graph
    that it gets.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import ImputeMissing
        >>> x = torch.tensor([[2.0], [4.0], [9.0]])
        >>> train = Data(x, train_mask=torch.tensor([True, True, False]))
        >>> impute = ImputeMissing().fit(train)
        >>> impute(Data(torch.tensor([[torch.nan]]))).x  # the training mean, a flag
        tensor([[3., 1.]])
    """

    _state: State | None = None

    def fit(self, data: Data) -> Self:
        """Learns once, for every graph that the transform is called on afterwards.

        Args:
            data: A graph with a ``train_mask``.

        Returns:
            The transform itself.
        """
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
