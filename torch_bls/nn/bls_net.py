"""The paper's models: GCN, GraphSAGE and GAT, on one relation or many."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from ..ops.cache import derive
from .bls_conv import BLSConv
from .pseudo_classifier import PseudoClassifier

CONVS = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv}


class BLSNet(torch.nn.Module):
    r"""A fraud classifier of :class:`BLSConv` layers.

    Each layer runs one conv for each relation :math:`r` and joins their results
    with the node's own representation, as Eq. 6 does:

    .. math::
        h_i' = \mathrm{ReLU}\big(W [h_i \,\|\, \mathrm{conv}_1(h)_i \,\|\, \dots
        \,\|\, \mathrm{conv}_R(h)_i]\big).

    One pseudo classifier per layer serves all relations.

    Args:
        in_channels: The number of node features.
        hidden_channels: The width of every layer.
        num_layers: The number of layers before the linear ``head``.
        conv: ``"gcn"``, ``"sage"`` or ``"gat"``.
        num_relations: The number of values that ``edge_type`` takes.
        rho: The share of neighbours to keep; 1 gives the network without selection.
        dropout: The dropout after each layer.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        conv: str = "gat",
        num_relations: int = 1,
        rho: float = 0.5,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if conv not in CONVS:
            raise ValueError(f"'conv' must be one of {list(CONVS)} (got {conv!r})")
        if min(in_channels, hidden_channels, num_layers, num_relations) < 1:
            raise ValueError("Channels, layers and relations must number at least 1")
        self.num_relations, self.dropout = num_relations, dropout
        self.convs, self.joins = ModuleList(), ModuleList()
        for width in [in_channels] + [hidden_channels] * (num_layers - 1):
            classifier = PseudoClassifier(width)
            self.convs.append(
                ModuleList(
                    BLSConv(CONVS[conv](width, hidden_channels), rho, classifier)
                    for _ in range(num_relations)
                )
            )
            self.joins.append(
                Linear(width + num_relations * hidden_channels, hidden_channels)
            )
        self.head = Linear(hidden_channels, 2)

    def reset_parameters(self) -> None:
        """Resets every layer."""
        for module in self.modules():
            if isinstance(module, (BLSConv, Linear)):
                module.reset_parameters()

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_type: Tensor | None = None
    ) -> Tensor:
        """Logits ``[N, 2]``. With one relation, ``edge_type`` is ignored."""
        relations = self._split(edge_index, edge_type)
        for convs, join in zip(self.convs, self.joins, strict=True):
            assert isinstance(convs, ModuleList)
            heard = [
                conv(x, edges) for conv, edges in zip(convs, relations, strict=True)
            ]
            x = join(torch.cat([x, *heard], dim=1)).relu()
            x = F.dropout(x, self.dropout, self.training)
        return self.head(x)

    def _split(self, edge_index: Tensor, edge_type: Tensor | None) -> list[Tensor]:
        count = self.num_relations
        if count == 1:
            return [edge_index]
        if edge_type is None or edge_type.shape != edge_index.shape[1:]:
            raise ValueError(f"With {count} relations, every edge needs an 'edge_type'")

        def split() -> list[Tensor]:
            return [
                edge_index[:, edge_type == relation].int() for relation in range(count)
            ]

        def check_and_split() -> list[Tensor]:
            parts = split()
            if sum(part.size(1) for part in parts) != edge_index.size(1):
                raise ValueError(f"'edge_type' must lie between 0 and {count - 1}")
            return parts

        if torch.compiler.is_compiling():
            return split()
        return derive(("relations", count), (edge_index, edge_type), check_and_split)
