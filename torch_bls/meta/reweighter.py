"""Eq. 7: the training loss, with each node weighted by a meta gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..nn.pseudo_classifier import as_logits
from .classifier import classifier_of
from .head import Head, HeadCall
from .losses import check_logits, cross_entropy, fraud_logit
from .nodes import Nodes, labelled, locate
from .paper_rule import paper_weights
from .pseudo_loss import find_layers, supervise
from .ranks import Ranks
from .suspicion_rule import Suspicion, corrected_logits

RULES = ("suspicion", "paper")
STATE_VERSION = 1


class MetaReweighter:
    r"""Weights each training node by what it does for a small, trusted meta set.

    Calling it gives the loss of Eq. 7: the weighted cross entropy of the model,
    plus that of every pseudo classifier under the same weights :math:`\theta`.
    It needs no second-order autograd, and leaves the model, its optimizer and its
    batch-norm statistics alone. Build it before the forward pass.

    Args:
        model: The model, with or without :class:`BLSConv` layers.
        head: The module that produces the logits: a linear layer, an MLP or a
            conv. By default ``model.head``, or else the last layer that was added.
        rule: ``"suspicion"`` balances the classes and lowers the labels that
            the model, corrected by the meta gradient, keeps contradicting.
            ``"paper"`` is Eq. 1-3.
        lr: The look-ahead step :math:`\alpha` of the paper's rule.
        min_weight: The floor :math:`\theta_{th}`, relative to a full weight.
        node_type: In a heterogeneous model, the type that has the labels.
        distributed: Whether the processes of ``torch.distributed``, if there are
            any, train one model. Each step then weights their joined batch, so all
            must call it. Pass ``False`` where each trains a model of its own.

    Attributes:
        weights: The last step's :math:`\theta`, in the order of the training nodes.
            It sums to 1, over all processes; an unlabelled node has 0.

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
        rule: str = "suspicion",
        lr: float = 0.01,
        min_weight: float = 0.01,
        node_type: str | None = None,
        distributed: bool = True,
    ) -> None:
        if rule not in RULES:
            raise ValueError(f"'rule' must be one of {RULES} (got {rule!r})")
        if not 0 <= lr < torch.inf:
            raise ValueError(f"'lr' must be finite and not negative (got {lr})")
        if not 0 <= min_weight <= 1:
            raise ValueError(f"'min_weight' must lie in [0, 1] (got {min_weight})")
        self.rule, self.lr, self.min_weight = rule, lr, min_weight
        self.weights: Tensor | None = None
        self._model, self._head = model, Head(model, head, node_type)
        self._suspicion, self._distributed = Suspicion(), distributed
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(
        self,
        logits: Tensor | Mapping[str, Tensor],
        y: Tensor,
        index: Tensor,
        meta: Tensor,
        n_id: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The loss of the model's last forward pass.

        Args:
            logits: The model's output: ``[N]``, ``[N, 1]`` or ``[N, C]``.
            y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
            index: The training nodes, as a mask or indices. Unlabelled ones are
                skipped; with none left, the loss is 0.
            meta: The meta set, from :func:`select_meta_set`, or any nodes whose
                labels you trust. It needs both classes.
            n_id: In a mini-batch, the global id of each node. ``meta`` stays in
                global ids, and must be in the batch. Without it a node is known by
                its row, and a row with a new label clears all that was learned.
            batch_size: In a mini-batch, the number of seeds. Only they are trained on.

        Raises:
            FloatingPointError: If a training or meta node has a non-finite logit.
                The reweighter's state is then unchanged.
        """
        logits = as_logits(self._head.select(logits))
        y, index = self._head.select(y), self._head.select(index)
        if batch_size is not None and batch_size < 0:
            raise ValueError(f"'batch_size' must not be negative (got {batch_size})")
        is_whole = n_id is None  # A mini-batch does not come back.
        meta = meta if n_id is None else locate(meta, n_id, batch_size)
        train = labelled("index", index, y, batch_size, cache=is_whole)
        trusted = labelled("meta", meta, y, cache=is_whole)
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "MetaReweighter gives a training loss; it needs gradients"
            )
        calls, h = self._head.take()
        ranks = Ranks(len(train.ids), logits.device, self._distributed)
        with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
            self._check(logits, calls, train, trusted, ranks)
            theta = self._weigh(logits.detach(), calls, h, train, trusted, n_id, ranks)
            theta = ranks.own(theta).to(logits.dtype)
            self.weights = theta.new_zeros(train.size).index_copy_(
                0, train.position, theta
            )

        theta = theta * ranks.count  # DistributedDataParallel takes the ranks' mean.
        loss = (theta * cross_entropy(logits.index_select(0, train.ids), train.y)).sum()
        if layers := find_layers(self._model):
            loss = loss + supervise(layers, train, theta, self._head.node_type)
        return loss

    def _weigh(
        self,
        logits: Tensor,
        calls: list[HeadCall],
        h: Tensor,
        train: Nodes,
        meta: Nodes,
        n_id: Tensor | None,
        ranks: Ranks,
    ) -> Tensor:
        """The weights of the joined batch. Every rank keeps the state of all nodes."""
        if ranks.rows == 0:
            return logits.new_zeros(0)
        ids = train.ids if n_id is None else n_id.to(h.device)[train.ids].long()
        ids, y = ranks.join(ids), ranks.join(train.y)
        size, classes = train.num_rows, train.num_classes
        if n_id is not None or ranks.count > 1:
            size, classes = (torch.stack([ids.max(), y.max()]) + 1).tolist()
        if n_id is None and self._suspicion.contradicts(ids, y):
            self._suspicion = Suspicion()  # These rows are another graph's nodes.
        judged = ranks.join(corrected_logits(h, logits, train, meta, ranks))
        self._suspicion.update(ids, y, judged, size)

        if self.rule == "paper":
            classifier = classifier_of(self._head, calls, h)
            theta = paper_weights(
                classifier, train, meta, self.lr, self.min_weight, ranks
            )
        else:
            is_meta = ids.new_zeros(
                max(train.num_rows, meta.num_rows), dtype=torch.bool
            )
            trusted = ranks.join(is_meta.index_fill_(0, meta.ids, True)[train.ids])
            theta = self._suspicion.weights(ids, y, trusted, classes, self.min_weight)
        self._last = theta, y, cross_entropy(logits[meta.ids], meta.y)
        return theta

    def suspects(self) -> tuple[Tensor, Tensor]:
        """The benign-labelled training nodes, the likeliest missed frauds first.

        Returns:
            Their global ids, and their fraud probabilities, averaged over the run
            as logits. These are good for ranking, but overstate the risk.
        """
        state = self._suspicion
        if state.steps == 0:
            raise RuntimeError("There are no suspects before the first training step")
        ids = ((state.mass > 0) & ~state.is_fraud).nonzero().squeeze(1)
        suspicion, order = state.of(ids).sort(descending=True, stable=True)
        return ids[order], suspicion.sigmoid()

    def diagnostics(self) -> dict[str, Tensor]:
        """Figures of the last step, for a log. Before the first there are none.

        Returns:
            ``fraud_weight``, the frauds' share of the weight; ``effective_share``,
            the effective sample size over the number of training nodes; and
            ``meta_loss``, the mean cross entropy of this process's meta nodes.
        """
        if self._last is None:
            return {}
        theta, y, meta_losses = self._last
        return {
            "fraud_weight": (theta * (y > 0)).sum(),
            "effective_share": 1 / (len(theta) * theta.square().sum()),
            "meta_loss": meta_losses.mean(),
        }

    def _check(
        self,
        logits: Tensor,
        calls: list[HeadCall],
        train: Nodes,
        meta: Nodes,
        ranks: Ranks,
    ) -> None:
        own = self._head.logits([call.out for call in calls])
        rows = max(train.num_rows, meta.num_rows)
        check_logits(logits, train)
        check_logits(logits, meta)
        if not (meta.has_benign and meta.num_classes > 1):
            raise ValueError("The meta set needs labelled nodes of both classes")

        ids = torch.cat([train.ids, meta.ids])
        given = logits.index_select(0, ids)
        matches: Tensor | bool = len(own) >= rows
        finite = given.sum(dim=0).isfinite().all()
        # Only the paper's rule needs to know how several convs are combined.
        if matches and (len(calls) == 1 or self.rule == "paper"):
            gap = fraud_logit(given) - fraud_logit(own.index_select(0, ids))
            matches = gap.abs().max() <= 0.02 * (1 + given.abs().max())
        # All ranks raise together, in the one synchronisation of a full-batch step.
        faults = ranks.sum(torch.stack([~finite, ~(finite & matches)])).tolist()
        if not any(faults):
            return
        if faults[0]:
            raise FloatingPointError(
                "Some logits of the training or meta nodes are not finite. Check the "
                "features for NaN, or lower the learning rate."
            )
        raise ValueError(
            "'logits' are not what the head produced in the last forward pass. Pass "
            "the model's last layer as 'head', and take each loss before the next pass."
        )

    def state_dict(self) -> dict[str, Any]:
        """What it has learned about the training nodes; loads with ``weights_only``."""
        state = {"version": STATE_VERSION, "rule": self.rule, "weights": self.weights}
        return state | self._suspicion.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a :meth:`state_dict` of a reweighter with the same rule."""
        if (
            state.get("version") != STATE_VERSION
            or not self.state_dict().keys() <= state.keys()
        ):
            raise ValueError(
                f"This is no complete MetaReweighter state of version {STATE_VERSION} "
                f"(its version is {state.get('version')})"
            )
        if state["rule"] != self.rule:
            raise ValueError(
                f"The state is of rule={state['rule']!r}, not {self.rule!r}"
            )
        self._suspicion.load_state_dict(dict(state))
        self.weights = state["weights"]
