"""The reweighter, which weights the nodes of each step and returns its loss."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..nn.pseudo_classifier import as_logits
from ..nn.record import watch
from ..nn.wrap import find_layers
from .calls import take_pass
from .head import Head
from .labels import NodeType
from .losses import cross_entropy
from .paper_rule import WeightedLabels
from .step import read_step
from .supervision import supervise
from .total_loss import total_loss
from .weighing import RULES, Weigher

STATE_VERSION = 1
PerRow = Callable[[Tensor, Tensor], Tensor]


class MetaReweighter:
    r"""Weights each training node by what it does for a small, trusted meta set.

    Calling it gives the loss of Eq. 7: the weighted cross entropy of the model,
    plus that of every pseudo classifier under the same weights :math:`\theta`.
    It needs no second-order autograd, and leaves the model's weights, its optimizer
    and its batch-norm statistics alone. Build it before the forward pass.

    Args:
        model: The model, with or without :class:`BLSConv` layers.
        head: The module that produces the logits: a linear layer, an MLP or a
            conv. By default ``model.head``, or else the last layer that was added.
            The model may go on to scale or shift its output, or add a skip path.
        rule: ``"suspicion"`` balances the classes and lowers the labels that
            the model, corrected by the meta gradient, keeps contradicting.
            ``"paper"`` is Eq. 1-3. A callable ``rule(logits, y)`` gets the
            ``[M, C]`` logits and the labels of the training rows, and returns a
            weight for each.
        lr: The look-ahead step :math:`\alpha` of the paper's rule.
        min_weight: The floor :math:`\theta_{th}` of the two named rules, relative
            to a full weight.
        node_type: In a heterogeneous model, the node type that has the labels, or
            for labels on edges, their edge type.
        distributed: Whether the processes of ``torch.distributed``, if there are
            any, train one model. Each step then weights their joined batch, so all
            must call it. Pass ``False`` where each trains a model of its own.
        loss_fn: Takes the place of cross entropy in the model's own term.
            ``loss_fn(logits, y)`` gets the training rows of both, in the shapes and
            types that you pass, and returns one loss for each.

    Attributes:
        weights: The last step's :math:`\theta`, in the order of the training rows.
            It sums to 1, over all processes; an unlabelled row has 0.

    Example:
        >>> model = BLSNet(8, conv="sage")
        >>> meta = select_meta_set(data.edge_index, data.y, data.train_mask)
        >>> reweighter = MetaReweighter(model, head=model.head)
        >>> logits = model(data.x, data.edge_index)
        >>> reweighter(logits, data.y, data.train_mask, meta).backward()
    """

    def __init__(
        self,
        model: Module,
        head: Module | None = None,
        rule: str | PerRow = "suspicion",
        lr: float = 0.01,
        min_weight: float = 0.01,
        node_type: NodeType = None,
        distributed: bool = True,
        loss_fn: PerRow | None = None,
    ) -> None:
        if not (callable(rule) or rule in RULES):
            raise ValueError(
                f"'rule' must be one of {RULES} or callable (got {rule!r})"
            )
        if not 0 <= lr < torch.inf:
            raise ValueError(f"'lr' must be finite and not negative (got {lr})")
        if not 0 <= min_weight <= 1:
            raise ValueError(f"'min_weight' must lie in [0, 1] (got {min_weight})")
        self.rule, self.lr, self.min_weight = rule, lr, min_weight
        self.loss_fn = loss_fn
        self.weights: Tensor | None = None
        self._model, self._head = model, Head(model, head, node_type)
        self._weigher = Weigher(self._head, distributed)
        if layers := find_layers(model):
            watch(model, layers.values())

    def __call__(
        self,
        logits: Tensor | Mapping[Any, Tensor],
        y: Tensor,
        index: Tensor,
        meta: Tensor | None = None,
        n_id: Tensor | None = None,
        batch_size: int | None = None,
        label_index: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        """The loss of the model's last forward pass.

        Args:
            logits: The model's output: ``[N]``, ``[N, 1]`` or ``[N, C]``.
            y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
            index: The training rows, as a mask or indices. Unlabelled ones are
                skipped; with none left, the loss is 0.
            meta: The meta set, from :func:`select_meta_set`, or any rows whose
                labels you trust. It needs both classes. Without one, the default
                rule runs uncorrected.
            n_id: The global id of each row, where the graph changes from step to
                step. ``meta`` stays in global ids, and must be in the batch.
            batch_size: In a mini-batch, the number of seeds. Only they are trained on.
            label_index: What the rows of ``logits`` and ``y`` stand for, if not for
                all nodes: ``[N]`` node ids, or the ``[2, N]`` ends of labelled edges.
            weight: ``[N]``, your own weight for each row, such as an amount. It
                multiplies the rule's.

        Raises:
            FloatingPointError: If a training or meta row has a non-finite logit.
                The reweighter's state is then unchanged.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "MetaReweighter gives a training loss; it needs gradients"
            )
        out, y, index = map(self._head.select, (logits, y, index))
        given = as_logits(out.detach()), y, index, meta, n_id, batch_size, label_index
        step = read_step(*given, weight, self._head.node_type, self._weigher.suspicion)
        last = take_pass(find_layers(self._model), step.labels)
        train = step.labels.train

        theta, count = self._weigher(
            step, last.calls, self.rule, self.lr, self.min_weight
        )
        self.weights = theta
        if len(theta) < train.size:
            self.weights = theta.new_zeros(train.size).index_put_(
                (train.position,), theta
            )
        if count > 1:  # DistributedDataParallel takes the mean of the ranks.
            theta = theta * count

        layers = supervise(last._replace(output=out), step.labels, theta, count > 1)
        loss_fn = None
        if self.loss_fn is not None:
            loss_fn = partial(_own_losses, self.loss_fn, y[train.ids])
        return total_loss(
            out, WeightedLabels(train.ids, train.y, theta), layers, loss_fn
        )

    def suspects(self) -> tuple[Tensor, Tensor]:
        """The benign-labelled training nodes, the likeliest missed frauds first.

        Returns:
            Their global ids, and their fraud probabilities, averaged over the run
            as logits. These are good for ranking, but overstate the risk. For
            labelled edges the ids are their ``n_id``, or else their rows.
        """
        state = self._weigher.suspicion
        if state.steps == 0:
            raise RuntimeError("There are no suspects before the first training step")
        ids = ((state.mass > 0) & ~state.is_fraud).nonzero().squeeze(1)
        suspicion, order = state.of(ids).sort(descending=True, stable=True)
        return ids[order], suspicion.sigmoid()

    def diagnostics(self) -> dict[str, Tensor]:
        """Figures of the last step, for a log. Before the first there are none.

        Returns:
            ``fraud_weight``, the frauds' share of the weight; ``effective_share``,
            the effective sample size over the number of training rows; and with a
            meta set ``meta_loss``, its mean cross entropy in this process. Each layer
            that learns its rho adds ``rho/<name>``.
        """
        if self._weigher.last is None:
            return {}
        theta, y, meta = self._weigher.last
        figures = {
            "fraud_weight": (theta * (y > 0)).sum(),
            "effective_share": 1 / (len(theta) * theta.square().sum()),
        }
        if meta is not None:
            figures["meta_loss"] = cross_entropy(*meta).mean()
        for name, layer in find_layers(self._model).items():
            if layer.is_auto:
                figures[f"rho/{name}".rstrip("/")] = torch.tensor(layer.rho)
        return figures

    def state_dict(self) -> dict[str, Any]:
        """What it has learned about the training nodes; loads with ``weights_only``."""
        rule = self.rule if isinstance(self.rule, str) else "callable"
        state = {"version": STATE_VERSION, "rule": rule, "weights": self.weights}
        return state | self._weigher.suspicion.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a :meth:`state_dict` of a reweighter with the same rule."""
        own = self.state_dict()
        if state.get("version") != STATE_VERSION or not own.keys() <= state.keys():
            raise ValueError(
                f"This is no complete MetaReweighter state of version {STATE_VERSION} "
                f"(its version is {state.get('version')})"
            )
        if state["rule"] != own["rule"]:
            raise ValueError(
                f"The state is of rule={state['rule']!r}, not {own['rule']!r}"
            )
        self._weigher.suspicion.load_state_dict(dict(state))
        self.weights = state["weights"]


def _own_losses(loss_fn: PerRow, y: Tensor, logits: Tensor) -> Tensor:
    losses, rows = loss_fn(logits, y), len(logits)
    if losses.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"'loss_fn' must give one loss for each of the {rows} training rows, as "
            f"with reduction='none' (got the shape {list(losses.shape)})"
        )
    return losses.flatten()
