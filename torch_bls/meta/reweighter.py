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
    r"""Weights each training node with the help of a small, trusted meta set.

    Calling it gives the loss of Eq. 7: the weighted cross entropy of the model,
    plus that of every pseudo classifier under the same weights :math:`\theta`.
    It needs no second-order autograd, and does not change the model's weights, its
    optimizer or its batch-norm statistics. Build it before the first forward pass.

    Args:
        model: The model, with or without :class:`BLSConv` layers.
        head: The module that produces the logits: a linear layer, an MLP or a
            conv. The default is ``model.head``, or else the layer that was added last.
            The model may go on to scale or shift its output, or add a skip connection.
        rule: How the weights are computed. ``"suspicion"`` balances the classes, and
            lowers the weight of labels that the model keeps contradicting once the meta
            gradient has corrected it. ``"paper"`` is Eq. 1-3. A callable
            ``rule(logits, y)`` gets the ``[M, C]`` logits and the ``[M]`` labels of the
            training rows, and returns ``[M]`` weights.
        lr: The size :math:`\alpha` of the look-ahead step in the paper's rule.
        min_weight: The lowest weight :math:`\theta_{th}` that the two named rules give,
            relative to a full weight.
        node_type: In a heterogeneous model, the node type that has the labels. For
            labels on edges, it is their edge type.
        distributed: Whether the processes of ``torch.distributed``, if there are
            any, train one model. Each step then weights their joined batch, so all of
            them must call it. Pass ``False`` if each trains a model of its own.
        loss_fn: A loss that replaces cross entropy in the model's own term.
            ``loss_fn(logits, y)`` gets the training rows of both, in the shapes and
            types that you pass, and returns one loss for each row.

    Attributes:
        weights: The ``[M]`` weights :math:`\theta` of the last step, in the order of
            the training rows. They sum to 1 over all processes, and an unlabelled row
            has 0.

    Example:
        >>> import torch
        >>> from torch_bls import BLSNet, MetaReweighter, select_meta_set
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300, num_features=8)
        >>> meta = select_meta_set(data.edge_index, data.y, data.train_mask)
        >>> model = BLSNet(8, conv="sage")
        >>> reweighter = MetaReweighter(model)
        >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        >>> for epoch in range(3):
        ...     optimizer.zero_grad()
        ...     logits = model(data.x, data.edge_index)
        ...     reweighter(logits, data.y, data.train_mask, meta).backward()
        ...     optimizer.step()
        >>> reweighter.weights.shape
        torch.Size([120])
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
        """Computes the loss of the model's last forward pass.

        Args:
            logits: The model's whole output, as ``[N]``, ``[N, 1]`` or ``[N, C]``.
            y: The ``[N]`` labels: 0 for benign, 1 for fraud and negative for unknown.
            index: The training rows, as a mask or indices. Unlabelled ones are
                skipped. If none is left, the loss is 0.
            meta: The meta set from :func:`select_meta_set`, or any rows whose labels
                you trust. It needs both classes. Without one, the default rule uses
                the model's logits as they are.
            n_id: The ``[N]`` global id of each row, if the graph changes from step to
                step. ``meta`` then holds global ids, all of which must be in the batch.
            batch_size: The number of seeds in a mini-batch. Only they are trained on.
            label_index: What the rows of ``logits`` and ``y`` stand for, if they are
                not all nodes: ``[N]`` node ids, or the ``[2, N]`` ends of edges.
            weight: Your own ``[N]`` weight for each row, such as an amount of money. It
                multiplies the weight that the rule gives.

        Returns:
            The loss of Eq. 7, as a scalar.

        Raises:
            FloatingPointError: If a training or meta row has a non-finite logit.
                The reweighter's state is then unchanged.

        Example:
            >>> from torch_bls import BLSNet, MetaReweighter, select_meta_set
            >>> from torch_bls.data import neighbor_loader, synthetic_fraud_graph
            >>> data = synthetic_fraud_graph(300, num_features=8)
            >>> meta = select_meta_set(data.edge_index, data.y, data.train_mask)
            >>> model = BLSNet(8, conv="sage")
            >>> reweighter = MetaReweighter(model)
            >>> for b in neighbor_loader(data, [5, 5], data.train_mask, 60, meta=meta):
            ...     z = model(b.x, b.edge_index)
            ...     loss = reweighter(z, b.y, b.train_mask, meta, b.n_id, b.batch_size)
            >>> loss.shape, reweighter.weights.shape
            (torch.Size([]), torch.Size([60]))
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
        """Ranks the training nodes that are labelled benign, likeliest fraud first.

        Returns:
            The ``[K]`` global ids of those nodes, and their ``[K]`` fraud probabilities
            from the logits averaged over the run. The probabilities are good for
            ranking, but they overstate the risk. For labelled edges, the ids are their
            ``n_id``, or else their rows.

        Example:
            >>> from torch_bls import BLSNet, MetaReweighter
            >>> from torch_bls.data import synthetic_fraud_graph
            >>> data = synthetic_fraud_graph(300, num_features=8)
            >>> model = BLSNet(8, conv="sage")
            >>> reweighter = MetaReweighter(model)
            >>> logits = model(data.x, data.edge_index)
            >>> loss = reweighter(logits, data.y, data.train_mask)
            >>> ids, probability = reweighter.suspects()
            >>> data.y[ids].unique()
            tensor([0])
        """
        state = self._weigher.suspicion
        if state.steps == 0:
            raise RuntimeError("There are no suspects before the first training step")
        ids = ((state.mass > 0) & ~state.is_fraud).nonzero().squeeze(1)
        suspicion, order = state.of(ids).sort(descending=True, stable=True)
        return ids[order], suspicion.sigmoid()

    def diagnostics(self) -> dict[str, Tensor]:
        """Summarises the last step, for a log.

        Returns:
            A dictionary of scalars, which is empty before the first step.
            ``fraud_weight`` is the frauds' share of the weight. ``effective_share`` is
            the effective sample size divided by the number of training rows. With a
            meta set, ``meta_loss`` is its mean cross entropy in this process. Each
            layer that learns its rho adds ``rho/<name>``.

        Example:
            >>> from torch_bls import BLSNet, MetaReweighter
            >>> from torch_bls.data import synthetic_fraud_graph
            >>> data = synthetic_fraud_graph(300, num_features=8)
            >>> model = BLSNet(8, conv="sage")
            >>> reweighter = MetaReweighter(model)
            >>> logits = model(data.x, data.edge_index)
            >>> loss = reweighter(logits, data.y, data.train_mask)
            >>> round(float(reweighter.diagnostics()["fraud_weight"]), 2)
            0.5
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
        """Gives what the reweighter has learned about the training nodes.

        Returns:
            A dictionary for a checkpoint, which ``torch.load`` reads with
            ``weights_only=True``.

        Example:
            >>> from torch_bls import BLSNet, MetaReweighter
            >>> from torch_bls.data import synthetic_fraud_graph
            >>> data = synthetic_fraud_graph(300, num_features=8)
            >>> model = BLSNet(8, conv="sage")
            >>> reweighter = MetaReweighter(model)
            >>> logits = model(data.x, data.edge_index)
            >>> loss = reweighter(logits, data.y, data.train_mask)
            >>> reweighter.state_dict()["steps"]
            1
        """
        rule = self.rule if isinstance(self.rule, str) else "callable"
        state = {"version": STATE_VERSION, "rule": rule, "weights": self.weights}
        return state | self._weigher.suspicion.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the state of a reweighter with the same rule.

        Args:
            state: The result of :meth:`state_dict`.

        Raises:
            ValueError: If the state is incomplete, or is of another rule or version.

        Example:
            >>> from torch_bls import BLSNet, MetaReweighter
            >>> from torch_bls.data import synthetic_fraud_graph
            >>> data = synthetic_fraud_graph(300, num_features=8)
            >>> model = BLSNet(8, conv="sage")
            >>> reweighter = MetaReweighter(model)
            >>> logits = model(data.x, data.edge_index)
            >>> loss = reweighter(logits, data.y, data.train_mask)
            >>> resumed = MetaReweighter(BLSNet(8, conv="sage"))
            >>> resumed.load_state_dict(reweighter.state_dict())
            >>> resumed.weights.equal(reweighter.weights)
            True
        """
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
