"""Eq. 4-6: a conv that listens only to the neighbours that resemble a node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from ..ops.graph import Graph, Neighbors
from ..ops.select import check_rho, select_entries
from .conv_call import EDGE_ARGS, ConvCall, argument_names
from .conv_wrapper import ConvWrapper
from .fused import fused_forward
from .pseudo_classifier import to_probability
from .pseudo_labels import PseudoLabels, make_classifier, predict
from .supervision import Supervision


class BLSConv(ConvWrapper):
    r"""Runs a PyG conv on the top-:math:`\rho` neighbours of each node.

    .. math::
        \hat p_i = G(h_i), \qquad
        S_{ij} = 1 - \|\hat p_i - \hat p_j\|_1, \qquad
        h_i' = \mathrm{conv}(h_i, \{h_j : j \in \mathcal{N}_i'\}),

    where :math:`\mathcal{N}_i'` holds the :math:`\lceil \rho |\mathcal{N}_i| \rceil`
    neighbours with the highest :math:`S_{ij}` (Eq. 4-6). Self loops are always
    kept and do not count. The layer is called exactly as ``conv`` is.

    Selection passes no gradient, so :math:`G` learns only from
    :class:`~torch_bls.MetaReweighter` or :func:`~torch_bls.pseudo_loss`. Until one
    of them has supervised it, every edge is kept.

    Args:
        conv: A ``MessagePassing`` layer whose ``forward`` takes node features and
            an ``edge_index``. It stays reachable as ``.conv``.
        rho: The share of neighbours to keep, in ``(0, 1]``.
        classifier: :math:`G`, from features to ``[N]``, ``[N, 1]`` or ``[N, C]``
            logits, or a ``(source, target)`` pair of such modules. By default a
            :class:`~torch_bls.nn.PseudoClassifier`. Layers may share one.
        edge_args: Per-edge arguments of ``conv.forward`` other than
            ``edge_weight``, ``edge_attr`` and ``edge_type``.
        node_types: The types of the two ends of its edges, where neither
            ``to_hetero``, ``HeteroConv`` nor the number of labels tells them.

    Example:
        >>> conv = BLSConv(GCNConv(8, 16), rho=0.5)
        >>> conv(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])).shape
        torch.Size([3, 16])
    """

    supervised: Tensor
    joins_types: Tensor

    def __init__(
        self,
        conv: MessagePassing,
        rho: float = 0.5,
        classifier: Module | tuple[Module, Module] | None = None,
        edge_args: Sequence[str] = (),
        node_types: tuple[str, str] | None = None,
    ) -> None:
        if isinstance(conv, BLSConv):
            raise TypeError("This conv is wrapped in a BLSConv already")
        edge_args = [edge_args] if isinstance(edge_args, str) else edge_args
        names = argument_names(conv, edge_args)
        super().__init__(conv)
        self._names, self._edge_args = names, (*EDGE_ARGS, *edge_args)
        self._supervision = Supervision()
        self.rho = rho
        # Plain assignment would reach a conv's attribute of the same name.
        self.__dict__["node_types"] = node_types
        self._modules["classifier"] = make_classifier(conv, classifier)
        device = next(conv.parameters(), torch.empty(0)).device
        self.register_buffer("supervised", torch.tensor(False, device=device))
        # Whether its two sides are different node types, which only a loss can tell.
        self.register_buffer("joins_types", torch.tensor(False, device=device))

    @property
    def rho(self) -> float:
        """The share of neighbours to keep. A schedule may set it at any time."""
        return float(self._rho)

    @rho.setter
    def rho(self, rho: float) -> None:
        self._rho = torch.tensor(check_rho(rho), dtype=torch.float64, device="cpu")

    def reset_parameters(self) -> None:
        """Resets the conv and the selection."""
        self.conv.reset_parameters()
        self.reset_selection()

    def reset_selection(self) -> None:
        """Resets the pseudo classifier, and keeps every edge again."""
        for module in self.classifier.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        self.supervised.zero_()
        self.joins_types.zero_()

    def forward(self, *args: Any, num_targets: int | None = None, **kwargs: Any) -> Any:
        """Takes and returns what ``conv`` does.

        In a mini-batch whose edges all end in its first ``num_targets`` nodes, that
        argument returns their rows alone, and a fused conv computes no others.
        """
        call = ConvCall(self.conv, self._names, args, kwargs, num_targets)
        if not call.has_features:
            self._supervision.warn_no_features(self.conv)
            return call.run(None, ())
        fused = fused_forward(call)
        needs_graph = fused is not None or call.is_bipartite or self._may_drop()
        graph = call.graph() if needs_graph else None
        labels = predict(self.classifier, call, graph, self.joins_types)  # Eq. 4
        keep = self._keep(graph, labels)  # Eq. 5
        if graph is not None and fused is not None:  # Eq. 6
            out = fused(Neighbors(graph, keep))
        else:
            mask = None if graph is None or keep is None else graph.to_edges(keep)
            out = call.run(mask, self._edge_args)
        return self._supervision.remember(self, call, labels, out)

    @torch.no_grad()
    def select(self, x: Tensor | tuple[Tensor, Tensor], edge_index: Tensor) -> Tensor:
        """The edges that ``forward`` keeps, as a bool mask in the caller's order."""
        call = ConvCall(self.conv, self._names, (x,), {"edge_index": edge_index})
        if call.has_features:
            graph = call.graph()
            keep = self._keep(
                graph, predict(self.classifier, call, graph, self.joins_types)
            )
            if keep is not None:
                return graph.to_edges(keep)
        return torch.ones(call.num_edges, dtype=torch.bool, device=edge_index.device)

    def _may_drop(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        active = self._supervision.is_active(self)
        return self.rho < 1 and (not active.is_cpu or bool(active))

    def _keep(self, graph: Graph | None, labels: PseudoLabels) -> Tensor | None:
        if graph is None or not self._may_drop():
            return None
        target = to_probability(labels.target)
        source = target if labels.source is None else to_probability(labels.source)
        active = self._supervision.is_active(self)
        prob = source, target[: graph.num_targets]
        return select_entries(graph, prob, self._rho, active)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.conv}, rho={self.rho:g})"
