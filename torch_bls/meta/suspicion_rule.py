"""The default rule: balanced classes, less the labels that look wrong.

The paper's weights hand most of the loss to one class or the other from step to
step. Here each class keeps its share. The meta gradient corrects the head, and the
corrected head judges each label, on average over the run.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .losses import balance, fraud_logit
from .nodes import Nodes
from .ranks import Ranks

# Chosen on validation nodes; docs/method.md has the formulas.
_META_STEP = 2.0  # half a Newton step where the loss is most curved
_WARM_UP = 5  # steps
_MIN_FRAUDS = 10
_TOP = 0.2  # the share of the labelled frauds that counts as the clearest
_GAIN = 2.0  # makes up for the hidden frauds that the model has learned as benign
_MAX_HIDDEN = 0.5  # for each labelled fraud; more harms classes that merely overlap
_FRAUD_POWER = 0.4


def corrected_logits(
    h: Tensor, rows: Tensor, logits: Tensor, train: Nodes, meta: Nodes, ranks: Ranks
) -> Tensor:
    """The training rows' fraud logits after one step of the head on the meta set.

    ``h[rows]`` is the head's input for each row of ``logits``. Centring keeps the
    step from moving all logits alike, and dividing by the variance makes it
    independent of the features' scale.
    """
    z_meta, z = (fraud_logit(logits.index_select(0, n.ids)) for n in (meta, train))
    h = h.flatten(1).to(z.dtype)
    h_meta, is_fraud = h[rows[meta.ids]], (meta.y > 0).to(z.dtype)
    classes = torch.stack([1 - is_fraud, is_fraud], dim=1)
    share = classes @ (0.5 / ranks.sum(classes.sum(dim=0)))
    centre = ranks.sum(share @ h_meta)
    h_meta = h_meta - centre
    gradient = ranks.sum((share * (z_meta.sigmoid() - is_fraud)) @ h_meta)
    variance = ranks.sum(share @ h_meta.square().sum(dim=1))
    step = _META_STEP * gradient / variance.clamp(min=1e-30)
    return z - ((h @ step)[rows[train.ids]] - centre @ step)


class Suspicion:
    """Each training node's mean fraud logit, in which step t has the weight t."""

    _PER_NODE = ("total", "mass", "is_fraud")

    def __init__(self) -> None:
        self.total, self.mass = torch.zeros(0), torch.zeros(0)
        self.is_fraud = torch.zeros(0, dtype=torch.bool)
        self.steps = self.since_estimate = 0
        # Added to a benign node's suspicion, the log-odds that it is a hidden fraud.
        self.offset: Tensor | None = None

    def of(self, ids: Tensor | slice) -> Tensor:
        """NaN for a node that has not been trained on."""
        return self.total[ids] / self.mass[ids]

    def contradicts(self, ids: Tensor, y: Tensor) -> bool:
        """Whether these labels differ from the earlier ones as another graph's would.

        A review confirms frauds or clears a few. It does not trade many for others.
        """
        covered = ids < len(self.mass)
        ids, y = ids[covered].to(self.mass.device), y[covered].to(self.mass.device)
        was, now = self.is_fraud[ids], (y > 0) & (self.mass[ids] > 0)
        counts = torch.stack([was, was & ~now, now & ~was]).sum(dim=1)
        frauds, cleared, confirmed = counts.tolist()
        return min(cleared, confirmed) > max(1, frauds / 4)

    def forget(self, ids: Tensor) -> None:
        """Drops the nodes that have lost their label."""
        ids = ids[(ids >= 0) & (ids < len(self.mass))].to(self.mass.device)
        for name in self._PER_NODE:
            getattr(self, name).index_fill_(0, ids, 0)

    def update(self, ids: Tensor, y: Tensor, logit: Tensor, size: int) -> None:
        """Takes in one step. Its global ``ids`` lie below ``size``, and may repeat."""
        self._fit(size, logit.device)
        self.steps += 1
        self.total.index_add_(0, ids, logit.float(), alpha=self.steps)
        self.mass.index_add_(0, ids, self.mass.new_ones(len(ids)), alpha=self.steps)
        self.is_fraud[ids] = y > 0
        # An estimate reads every node, which a small batch should not pay each time.
        self.since_estimate += len(ids)
        if self.steps >= _WARM_UP and 16 * self.since_estimate >= len(self.mass):
            self._estimate_offset()

    def weights(
        self, ids: Tensor, y: Tensor, trusted: Tensor, num_classes: int, floor: float
    ) -> Tensor:
        """The nodes' weights: they sum to 1, and equally over each class."""
        suspicion = self.of(ids)
        if self.offset is None:
            return balance(torch.ones_like(suspicion), y, num_classes)
        # A fraud that looks benign throughout could only be learned by heart.
        as_fraud = (_FRAUD_POWER * F.logsigmoid(suspicion)).exp()
        as_benign = (-suspicion - self.offset).sigmoid()
        weight = torch.where(y > 0, as_fraud, as_benign).masked_fill(trusted, 1)
        return balance(weight.clamp(min=max(floor, 1e-12)), y, num_classes)

    def _estimate_offset(self) -> None:
        """Hidden frauds lie among the labelled ones, so the benign labels among the
        clearest frauds bound how many there are for each labelled one."""
        self.since_estimate = 0
        frauds = self.is_fraud.nonzero().squeeze(1)
        num_frauds = len(frauds)
        if num_frauds < _MIN_FRAUDS:
            self.offset = None
            return
        top = round(_TOP * num_frauds)
        cut = self.of(frauds).topk(top, sorted=False).values.min()
        among_top = ((self.of(slice(None)) >= cut) & ~self.is_fraud).count_nonzero()
        hidden = (_GAIN * among_top / top).clamp(max=_MAX_HIDDEN)
        num_benign = (self.mass.count_nonzero() - num_frauds).clamp(min=1)
        self.offset = (hidden * num_frauds / num_benign).log()

    def _fit(self, size: int, device: torch.device) -> None:
        for name in self._PER_NODE:
            value = getattr(self, name).to(device)
            if len(value) < size:  # With room to spare, for batches in ascending order.
                value = F.pad(value, (0, max(size - len(value), len(value) // 8)))
            setattr(self, name, value)
        if self.offset is not None:
            self.offset = self.offset.to(device)

    def state_dict(self) -> dict[str, Any]:
        return _cloned(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(_cloned({name: state[name] for name in self.state_dict()}))


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    return {k: v.clone() if isinstance(v, Tensor) else v for k, v in state.items()}
