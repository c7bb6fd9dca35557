"""The paper's models: GCN, GraphSAGE and GAT, on one relation or many."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from ..ops.cache import derive
from .bls_conv import BLSConv
from .graph_layer import GraphLayer, hops_of
from .inference import layerwise
from .pseudo_classifier import PseudoClassifier
from .record import watch
from .rho import RhoArgument

CONVS = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv}


class BLSNet(torch.nn.Module):
    r"""A fraud classifier made of :class:`BLSConv` layers, as in the paper.

    Each layer runs one conv for each relation :math:`r`, and concatenates their results
    with the node's own representation, as Eq. 6 does:

    .. math::
        h_i' = \mathrm{ReLU}\big(W [h_i \,\|\, \mathrm{conv}_1(h)_i \,\|\, \dots
        \,\|\, \mathrm{conv}_R(h)_i]\big).

    The relations of a layer share one pseudo classifier.

    Args:
        in_channels: The number of node features, ``F``.
        hidden_channels: The width of every layer.
        num_layers: The number of layers before the linear ``head``.
        conv: The kind of conv: ``"gcn"``, ``"sage"`` or ``"gat"``.
        num_relations: The number of values that ``edge_type`` takes.
        rho: The share of neighbours to keep, or ``"auto"`` for each conv to learn its
            own. With 1 the network does not select.
        dropout: The dropout rate after each layer.

    Example:
        >>> from torch_bls import BLSNet
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300, num_features=8)
        >>> model = BLSNet(8, hidden_channels=16, conv="sage")
        >>> model(data.x, data.edge_index).shape
        torch.Size([300, 2])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        conv: str = "gat",
        num_relations: int = 1,
        rho: RhoArgument = "auto",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if conv not in CONVS:
            raise ValueError(f"'conv' must be one of {list(CONVS)} (got {conv!r})")
        if min(in_channels, hidden_channels, num_layers, num_relations) < 1:
            raise ValueError("Channels, layers and relations must number at least 1")
        widths = [in_channels] + [hidden_channels] * (num_layers - 1)
        layers = [
            BLSLayer(width, hidden_channels, conv, num_relations, rho, dropout)
            for width in widths
        ]
        self.layers = ModuleList(layers)
        self.head = Linear(hidden_channels, 2)
        self.num_relations = num_relations
        self._hops = hops_of(layers[0].convs[0])
        watch(self, [conv for layer in layers for conv in layer.convs])

    def reset_parameters(self) -> None:
        """Resets the weights and the selection of every layer, and the head.

        Example:
            >>> from torch_bls import BLSNet
            >>> model = BLSNet(8)
            >>> before = model.head.weight.clone()
            >>> model.reset_parameters()
            >>> model.head.weight.equal(before)
            False
        """
        for module in self.modules():
            if isinstance(module, (BLSConv, Linear)):
                module.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor | None = None,
        num_sampled_nodes: Sequence[int] | None = None,
        num_sampled_edges: Sequence[int] | None = None,
    ) -> Tensor:
        """Computes the logits of the classes benign and fraud.

        Args:
            x: The ``[N, F]`` node features.
            edge_index: The ``[2, E]`` edges.
            edge_type: The ``[E]`` relation of each edge. It is ignored if there is
                only one relation.
            num_sampled_nodes: A mini-batch's attribute of this name. With it, the model
                skips the work that the seeds do not need.
            num_sampled_edges: A mini-batch's attribute of this name. It goes together
                with ``num_sampled_nodes``.

        Returns:
            The ``[N, 2]`` logits. Given a mini-batch's sizes, it returns only the first
            ``num_sampled_nodes[0]`` rows, which are the seeds and the meta set.

        Example:
            >>> from torch_bls import BLSNet
            >>> from torch_bls.data import neighbor_loader, synthetic_fraud_graph
            >>> data, model = synthetic_fraud_graph(300, num_features=8), BLSNet(8)
            >>> batch = next(iter(neighbor_loader(data, [5, 5], batch_size=16)))
            >>> sizes = batch.num_sampled_nodes, batch.num_sampled_edges
            >>> model(batch.x, batch.edge_index, None, *sizes).shape
            torch.Size([16, 2])
        """
        if num_sampled_nodes is None and num_sampled_edges is None:
            relations = _split(edge_index, edge_type, self.num_relations)
            for layer in self.layers:
                x = layer(x, relations)
            return self.head(x)
        if num_sampled_nodes is None or num_sampled_edges is None:
            raise ValueError("Pass both 'num_sampled_nodes' and 'num_sampled_edges'")

        for index, layer in enumerate(self.layers):
            # A GCN reads its neighbours' degrees, and so needs their edges too.
            hops = (len(self.layers) - index) * self._hops
            edges = slice(sum(num_sampled_edges[:hops]))
            types = None if edge_type is None else edge_type[edges]
            x = layer(x, edge_index[:, edges], types, sum(num_sampled_nodes[:hops]))
        return self.head(x[: num_sampled_nodes[0]])

    def inference(
        self, x: Tensor, edge_index: Tensor, edge_type: Tensor | None = None
    ) -> Tensor:
        """Scores a whole graph in bounded memory, with :func:`~.layerwise`.

        The graph may stay on the CPU while the model is on a GPU.

        Args:
            x: The ``[N, F]`` node features.
            edge_index: The ``[2, E]`` edges.
            edge_type: The ``[E]`` relation of each edge, if there are several.

        Returns:
            The ``[N, 2]`` logits of ``eval()`` mode, on the device of ``x``.

        Example:
            >>> from torch_bls import BLSNet
            >>> from torch_bls.data import synthetic_fraud_graph
            >>> data = synthetic_fraud_graph(300, num_features=8)
            >>> BLSNet(8).inference(data.x, data.edge_index).shape
            torch.Size([300, 2])
        """
        steps = [GraphLayer(layer, self._hops, ["edge_type"]) for layer in self.layers]
        per_edge = {} if edge_type is None else {"edge_type": edge_type}
        device = self.head.weight.device
        return layerwise([*steps, self.head], x, edge_index, per_edge, device)


class BLSLayer(torch.nn.Module):
    """Eq. 6: one conv for each relation, joined with the node's own representation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        conv: str,
        num_relations: int,
        rho: RhoArgument,
        dropout: float,
    ) -> None:
        super().__init__()
        classifier = PseudoClassifier(in_channels)
        self.convs = ModuleList(
            BLSConv(CONVS[conv](in_channels, out_channels), rho, classifier)
            for _ in range(num_relations)
        )
        self.join = Linear(in_channels + num_relations * out_channels, out_channels)
        self.dropout = dropout

    def forward(
        self,
        x: Tensor,
        relations: Tensor | list[Tensor],
        edge_type: Tensor | None = None,
        num_targets: int | None = None,
    ) -> Tensor:
        """Takes each relation's edges, or one ``edge_index`` and its types."""
        if isinstance(relations, Tensor):
            relations = _split(relations, edge_type, len(self.convs))
        aggregated = [
            conv(x, edges, num_targets=num_targets)
            for conv, edges in zip(self.convs, relations, strict=True)
        ]
        out = self.join(torch.cat([x[:num_targets], *aggregated], dim=1)).relu()
        return F.dropout(out, self.dropout, self.training)


def _split(edge_index: Tensor, edge_type: Tensor | None, count: int) -> list[Tensor]:
    if count == 1:
        return [edge_index]
    if edge_type is None or edge_type.shape != edge_index.shape[1:]:
        raise ValueError(f"With {count} relations, every edge needs an 'edge_type'")

    def split() -> list[Tensor]:
        return [edge_index[:, edge_type == relation].int() for relation in range(count)]

    def check_and_split() -> list[Tensor]:
        parts = split()
        if sum(part.size(1) for part in parts) != edge_index.size(1):
            raise ValueError(f"'edge_type' must lie between 0 and {count - 1}")
        return parts

    if torch.compiler.is_compiling():
        return split()
    return derive(("relations", count), (edge_index, edge_type), check_and_split)
