"""The paper's models, and the controls for their neighbours."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torch_geometric.nn import MLP

from torch_bls import BLSConv, BLSNet, wrap_convs
from torch_bls.nn.bls_net import CONVS
from torch_bls.nn.graph_layer import hops_of
from torch_bls.nn.rho import RhoArgument


class Features(MLP):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return super().forward(x)


class Stack(Module):
    """Two convs on the edges of all relations. At rho 1 they are PyG's own."""

    def __init__(
        self, conv: str, in_channels: int, width: int, rho: RhoArgument
    ) -> None:
        super().__init__()
        self.first = CONVS[conv](in_channels, width)
        self.second = CONVS[conv](width, width)
        self.head = torch.nn.Linear(width, 2)
        wrap_convs(self, rho)

    def forward(
        self, x: Tensor, edge_index: Tensor, _: Tensor, *sizes: list[int]
    ) -> Tensor:
        x, targets = self.first(x, edge_index).relu(), None
        if sizes:
            targets, edges = (sum(part[: hops_of(self.second)]) for part in sizes)
            edge_index = edge_index[:, :edges]
        return self.head(self.second(x, edge_index, num_targets=targets).relu())


class Dice(Module):
    """Pseudo labels that make the kept neighbours a new random draw in each pass."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.randn(len(x))


def make_model(
    name: str, data: Data, width: int, rho: RhoArgument, random: bool
) -> Module:
    """``MLP``; a conv; with ``_M`` its multi-relation form, ``_M1`` in one layer."""
    conv, _, form = name.lower().partition("_")
    if conv == "mlp":
        return Features([data.num_features, width, width, 2], norm=None)
    if form:
        layers, relations = 1 if form == "m1" else 2, int(data.edge_type.max()) + 1
        model = BLSNet(data.num_features, width, layers, conv, relations, rho)
    else:
        model = Stack(conv, data.num_features, width, rho)
    for layer in model.modules():
        if random and isinstance(layer, BLSConv):
            layer.classifier = Dice()
    return model
