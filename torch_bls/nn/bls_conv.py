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
    neighbours with the highest affinity :math:`S_{ij}` (Eq. 4-6). Self loops are always
    kept and do not count as neighbours. The layer is called exactly as ``conv`` is.

    Selection passes no gradient, so the pseudo classifier :math:`G` learns only from
    :class:`~torch_bls.MetaReweighter` or :func:`~torch_bls.pseudo_loss`. The layer
    keeps every edge until one of them has given it a loss.

    Args:
        conv: A ``MessagePassing`` layer whose ``forward`` takes node features and
            an ``edge_index``. It stays reachable as ``.conv``.
        rho: The share of neighbours to keep, in ``(0, 1]``. With ``"auto"`` the layer
            starts at 1, and drops edges only as far as that predicts the labels better.
        classifier: The module :math:`G`, which maps ``[N, F]`` features to ``[N]``,
            ``[N, 1]`` or ``[N, C]`` logits, or a ``(source, target)`` pair of such
            modules. The default is a :class:`~torch_bls.nn.PseudoClassifier`. Several
            layers may share one.
        edge_args: The names of further arguments of ``conv.forward`` that have a row
            for each edge, and so must lose the rows of dropped edges. ``edge_weight``,
            ``edge_attr`` and ``edge_type`` need not be listed.
        node_types: The node types of the sources and of the targets. Only a
            heterogeneous model without ``to_hetero`` or ``HeteroConv`` needs them.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import SAGEConv
        >>> from torch_bls import BLSConv
        >>> conv = BLSConv(SAGEConv(8, 16), rho=0.5)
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

        Setting a number fixes it, and setting ``"auto"`` starts the search again at 1.

        Example:
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv
            >>> conv = BLSConv(SAGEConv(8, 16))
            >>> conv.rho
            1.0
            >>> conv.rho = 0.25
            >>> conv
            BLSConv(SAGEConv(8, 16, aggr=mean), rho=0.25)
        """
        return self._rho.share.value

    @rho.setter
    def rho(self, rho: RhoArgument) -> None:
        self._rho = Rho(rho)

    @property
    def is_auto(self) -> bool:
        """Whether the layer learns its ``rho``.

        Example:
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv
            >>> conv = SAGEConv(8, 16)
            >>> BLSConv(conv).is_auto, BLSConv(conv, rho=0.5).is_auto
            (True, False)
        """
        return self._rho.is_auto

    def reset_parameters(self) -> None:
        """Resets the weights of the conv, and calls :meth:`reset_selection`.

        Example:
            >>> import torch
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv
            >>> conv = BLSConv(SAGEConv(8, 16))
            >>> before = conv.lin_l.weight.clone()
            >>> conv.reset_parameters()
            >>> torch.equal(conv.lin_l.weight, before)
            False
        """
        self.conv.reset_parameters()
        self.reset_selection()

    def reset_selection(self) -> None:
        """Resets the pseudo classifier, so that the layer keeps every edge again.

        A learned ``rho`` goes back to 1. A fixed ``rho`` and the conv stay as they are.

        Example:
            >>> import torch
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv
            >>> conv = BLSConv(SAGEConv(8, 16), rho=0.5)
            >>> conv.reset_selection()
            >>> conv.select(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]]))
            tensor([True, True])
        """
        for module in self.classifier.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        self.supervised.zero_()
        if self.is_auto:
            self.rho = "auto"

    def forward(self, *args: Any, num_targets: int | None = None, **kwargs: Any) -> Any:
        """Selects each node's neighbours, and runs the conv on the kept edges.

        Args:
            *args: The conv's own positional arguments. The first is the ``[N, F]``
                node features, or a ``(source, target)`` pair of them. ``edge_index`` is
                a ``[2, E]`` tensor, an ``EdgeIndex`` or a torch sparse tensor.
            num_targets: For a mini-batch whose edges all end in its first
                ``num_targets`` nodes. Only their rows are returned, and a fused conv
                computes no others.
            **kwargs: The conv's own keyword arguments, such as ``edge_weight``.

        Returns:
            What the conv returns, which is usually ``[N, out_channels]``. With
            ``num_targets`` it has that many rows.

        Example:
            >>> import torch
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv
            >>> conv = BLSConv(SAGEConv(8, 16))
            >>> x, edge_index = torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])
            >>> conv(x, edge_index).shape, conv(x, edge_index, num_targets=1).shape
            (torch.Size([3, 16]), torch.Size([1, 16]))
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
        """Tells which edges :meth:`forward` would keep.

        Args:
            x: The ``[N, F]`` node features, or a ``(source, target)`` pair of them.
            edge_index: The ``[2, E]`` edges, or a torch sparse tensor.

        Returns:
            An ``[E]`` bool mask, in the order of the given edges.

        Example:
            >>> import torch
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv, pseudo_loss
            >>> conv = BLSConv(SAGEConv(1, 4), rho=0.5)
            >>> x, y = torch.tensor([[1.0], [-1.0], [0.9]]), torch.tensor([1, 0, 1])
            >>> edge_index = torch.tensor([[1, 2], [0, 0]])
            >>> out = conv(x, edge_index)
            >>> pseudo_loss(conv, y, torch.arange(3)).backward()
            >>> torch.optim.SGD(conv.parameters(), lr=1.0).step()
            >>> conv.select(x, edge_index)  # Node 0 keeps its similar neighbour.
            tensor([False,  True])
        """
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
        """Tells why :meth:`forward` would run PyG's own code and not a fused kernel.

        Both give the same result, but the fused form is faster. Nothing is computed.

        Args:
            *args: The positional arguments of :meth:`forward`.
            num_targets: As for :meth:`forward`.
            **kwargs: The keyword arguments of :meth:`forward`.

        Returns:
            The reason, or ``None`` if the call would be fused.

        Example:
            >>> import torch
            >>> from torch_geometric.nn import SAGEConv
            >>> from torch_bls import BLSConv
            >>> conv = BLSConv(SAGEConv(8, 16, aggr="max"))
            >>> conv.why_not_fused(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]]))
            'its aggregation is neither a sum nor a mean'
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
