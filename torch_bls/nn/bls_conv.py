"""The layer that applies Eq. 4-6, which are in ``neighborhood.py``, to a PyG conv."""

from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from ..ops.graph import Graph, Neighbors
from ..ops.select import edge_mask
from . import export, state
from .conv_call import EDGE_ARGS, ConvCall, argument_names, as_names
from .conv_wrapper import ConvWrapper, reaching
from .fused import fused_forward, obstacle
from .layer_call import LayerCall
from .neighborhood import PseudoLabels, aggregate, filtered_neighborhood, pseudo_labels
from .probe import probed
from .pseudo_classifier import make_classifier
from .record import Pass, Record, is_exporting, is_recomputing
from .reminders import Reminders
from .rho import Rho, RhoArgument, Share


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
        rho: The share of neighbours to keep, in ``(0, 1]``. With ``"auto"`` the layer
            starts at 1, and drops edges only as far as that predicts the labels better.
        classifier: :math:`G`, from features to ``[N]``, ``[N, 1]`` or ``[N, C]``
            logits, or a ``(source, target)`` pair of such modules. By default a
            :class:`~torch_bls.nn.PseudoClassifier`. Layers may share one.
        edge_args: Per-edge arguments of ``conv.forward`` other than
            ``edge_weight``, ``edge_attr`` and ``edge_type``.
        node_types: The types of the two ends of its edges, in a heterogeneous
            model that uses neither ``to_hetero`` nor ``HeteroConv``.

    Example:
        >>> conv = BLSConv(GCNConv(8, 16))
        >>> conv(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])).shape
        torch.Size([3, 16])
    """

    supervised: Tensor
    record: Record[LayerCall]

    def __init__(
        self,
        conv: MessagePassing,
        rho: RhoArgument = "auto",
        classifier: Module | tuple[Module, Module] | None = None,
        edge_args: Sequence[str] = (),
        node_types: tuple[str, str] | None = None,
    ) -> None:
        if isinstance(conv, BLSConv):
            raise TypeError("This conv is wrapped in a BLSConv already")
        edge_args = as_names(edge_args)
        names = argument_names(conv, edge_args)
        super().__init__(conv)
        self._names, self._edge_args = names, (*EDGE_ARGS, *edge_args)
        self._reminders = Reminders()
        self.rho = rho
        # Plain assignment would reach a conv's attribute of the same name.
        self.__dict__.update(node_types=node_types, record=Record())
        self._modules["classifier"] = make_classifier(conv, classifier)
        device = next(conv.parameters(), torch.empty(0)).device
        self.register_buffer("supervised", torch.tensor(False, device=device))

    @property
    def rho(self) -> float:
        """The current share of neighbours to keep.

        Setting a number fixes it, and setting ``"auto"`` starts again from 1.
        """
        return self._rho.share.value

    @rho.setter
    def rho(self, rho: RhoArgument) -> None:
        self._rho = Rho(rho)

    @property
    def is_auto(self) -> bool:
        """Whether the layer learns its ``rho``."""
        return self._rho.is_auto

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
        if self.is_auto:
            self.rho = "auto"

    def forward(self, *args: Any, num_targets: int | None = None, **kwargs: Any) -> Any:
        """Takes and returns what ``conv`` does.

        In a mini-batch whose edges all end in its first ``num_targets`` nodes, that
        argument returns their rows alone, and a fused conv computes no others.
        """
        call = ConvCall(self.conv, self._names, args, kwargs, num_targets)
        if is_exporting():
            return call.run(export.select(self, call), self._edge_args)
        current = None if is_recomputing() else self.record.current(self.training)
        if not call.has_features:
            self._reminders.on_missing_features(self)
            return call.run(None, ())
        share, is_active, other = self._setting(current)
        fused = fused_forward(call)
        needs_graph = fused or other or call.is_bipartite or _may_drop(share, is_active)
        graph = call.graph() if needs_graph else None

        # A reentrant checkpoint switches gradients off in the middle of a pass.
        with torch.set_grad_enabled(current is None or current.has_grad):
            labels = pseudo_labels(self.classifier, call)  # Eq. 4

        def run(share: Share) -> Any:
            if graph is None:
                return call.run(None, ())
            kept = _keep(graph, labels, share, is_active)  # Eq. 5
            return aggregate(call, kept, fused, self._edge_args)  # Eq. 6

        out, probe = probed(run, share, other, call) if other else (run(share), None)
        if current is not None:
            if not current.calls:
                self._reminders.on_pass(self, current)
            current.calls.append(LayerCall.of(call, labels, probe, graph))
        return reaching(out, self.classifier)

    @final
    @torch.no_grad()
    def select(self, x: Tensor | tuple[Tensor, Tensor], edge_index: Tensor) -> Tensor:
        """The edges that ``forward`` keeps, as a bool mask in the caller's order."""
        call = ConvCall(self.conv, self._names, (x,), {"edge_index": edge_index})
        if call.has_features:
            return edge_mask(self._neighbors(call))
        return torch.ones(call.num_edges, dtype=torch.bool, device=edge_index.device)

    def _neighbors(self, call: ConvCall) -> Neighbors:
        """Eq. 4 and 5 alone, outside of any pass."""
        labels = pseudo_labels(self.classifier, call)
        return _keep(call.graph(), labels, self._rho.share, self.supervised)

    def why_not_fused(
        self, *args: Any, num_targets: int | None = None, **kwargs: Any
    ) -> str | None:
        """Why ``forward`` would take the general path with these arguments.

        Returns ``None`` if it would be fused. Nothing is computed.
        """
        return obstacle(ConvCall(self.conv, self._names, args, kwargs, num_targets))

    def _setting(self, current: Pass | None) -> tuple[Share, Tensor, Share | None]:
        """A pass's rho, whether it selects, and any other rho to compare with."""
        if current is None and self.record.setting is not None:
            share, is_active = self.record.setting  # A checkpoint repeats that pass.
            return share, is_active, None
        if current is None or not current.has_grad:
            return self._rho.share, self.supervised, None
        self.record.setting = setting = self._rho.share, self.supervised.clone()
        return *setting, self._rho.probe if self.training else None

    def on_loss(self) -> None:
        """Called by each loss that trains the pseudo classifier."""
        self.supervised.fill_(True)
        self._reminders.on_loss(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        state.save(self, destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state.load(self, state_dict, prefix, missing=args[2])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __repr__(self) -> str:
        rho = f"{self.rho:g}{' (auto)' if self.is_auto else ''}"
        return f"{type(self).__name__}({self.conv}, rho={rho})"


def _may_drop(share: Share, is_active: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return share.value < 1 and (not is_active.is_cpu or bool(is_active))


def _keep(
    graph: Graph, labels: PseudoLabels, share: Share, is_active: Tensor
) -> Neighbors:
    if not _may_drop(share, is_active):
        return Neighbors(graph)
    return filtered_neighborhood(graph, labels, share.tensor, is_active)
