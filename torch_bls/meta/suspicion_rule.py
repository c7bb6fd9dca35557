"""The default rule: it balances the classes, and lowers the labels that look wrong.

The paper's weights hand most of the loss to one class or the other from step to
step. Here each class keeps its share. The meta gradient corrects the head, and the
corrected head's fraud logit, averaged over the run, says how doubtful a label is.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.library import define
from ..ops.rows import moved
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

    ``h[rows]`` is the head's input for each row of ``logits``.
    """
    h = h.flatten(1).to(logits.dtype).contiguous()
    given = h, rows.contiguous(), logits.contiguous(), train.ids, meta.ids, meta.y
    if ranks.count > 1:
        return _corrected_logits(*given, _META_STEP, ranks.sum)
    return _correct(*given, _META_STEP)


def _corrected_logits(
    h: Tensor,
    rows: Tensor,
    logits: Tensor,
    train: Tensor,
    meta: Tensor,
    meta_y: Tensor,
    rate: float,
    total: Callable[[Tensor], Tensor] = lambda own: own,  # over the ranks
) -> Tensor:
    """Centring keeps the step from moving all logits alike, and dividing by the
    variance makes it independent of the features' scale."""
    z_meta, z = (fraud_logit(logits.index_select(0, ids)) for ids in (meta, train))
    h_meta, is_fraud = h[rows[meta]], (meta_y > 0).to(z.dtype)
    classes = torch.stack([1 - is_fraud, is_fraud], dim=1)
    share = classes @ (0.5 / total(classes.sum(dim=0)))
    centre = total(share @ h_meta)
    h_meta = h_meta - centre
    gradient = total((share * (z_meta.sigmoid() - is_fraud)) @ h_meta)
    variance = total(share @ h_meta.square().sum(dim=1))
    step = rate * gradient / variance.clamp(min=1e-30)
    return z - ((h @ step)[rows[train]] - centre @ step)


def _add_step(
    total: Tensor,
    mass: Tensor,
    is_fraud: Tensor,
    ids: Tensor,
    y: Tensor,
    logit: Tensor,
    step: int,
) -> None:
    total.index_add_(0, ids, logit, alpha=step)
    mass.index_add_(0, ids, torch.ones_like(logit), alpha=step)
    is_fraud[ids] = y > 0


def _weights(
    total: Tensor,
    mass: Tensor,
    offset: Tensor | None,
    ids: Tensor,
    y: Tensor,
    trusted: Tensor,
    num_classes: int,
    floor: float,
    power: float,
) -> Tensor:
    suspicion = total[ids] / mass[ids]
    if offset is None:
        return balance(torch.ones_like(suspicion), y, num_classes)
    # A fraud that looks benign throughout could only be learned by heart.
    as_fraud = (power * F.logsigmoid(suspicion)).exp()
    as_benign = (-suspicion - offset).sigmoid()
    weight = as_fraud.where(y > 0, as_benign).masked_fill(trusted | offset.isnan(), 1)
    return balance(weight.clamp(min=floor), y, num_classes)


# On the CPU, each of the three is one kernel.
_correct = define(
    "corrected_logits(Tensor h, Tensor rows, Tensor logits, Tensor train, Tensor meta,"
    " Tensor meta_y, float rate) -> Tensor",
    _corrected_logits,
    lambda h, rows, logits, train, *_: logits.new_empty(train.shape),
)
_remember = define(
    "remember(Tensor(a!) total, Tensor(b!) mass, Tensor(c!) is_fraud, Tensor ids,"
    " Tensor y, Tensor logit, int step) -> ()",
    _add_step,
    lambda *_: None,
)
_weigh = define(
    "suspicion_weights(Tensor total, Tensor mass, Tensor? offset, Tensor ids, Tensor y,"
    " Tensor trusted, int num_classes, float floor, float power) -> Tensor",
    _weights,
    lambda total, mass, offset, ids, *_: total.new_empty(ids.shape),
)


class Suspicion:
    """Each training node's mean fraud logit, in which step t has the weight t."""

    _PER_NODE = ("total", "mass", "is_fraud")

    def __init__(self) -> None:
        self.total, self.mass = torch.zeros(0).float(), torch.zeros(0).float()
        self.is_fraud = torch.zeros(0, dtype=torch.bool)
        self.steps = self.since_estimate = 0
        # Added to a benign node's suspicion, the log-odds that it is a hidden fraud.
        # It is NaN while too few frauds are known.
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

    def count_cleared(self, ids: Tensor | None, y: Tensor) -> Tensor:
        """How many rows were frauds and are benign. Without ids, row i is node i."""
        was = F.pad(moved(self.is_fraud, y.device), (0, len(y) + 1))
        was = was[: len(y)] if ids is None else was[ids.clamp(0, len(self.is_fraud))]
        return (was & (y.flatten() == 0)).count_nonzero().view(1)

    def forget(self, ids: Tensor) -> None:
        """Drops the nodes that have lost their label."""
        if len(self.mass) == 0:
            return
        inside = ids.clamp(0, len(self.mass) - 1)
        for state in self.total, self.mass, self.is_fraud.view(torch.uint8):
            state.scatter_reduce_(0, inside, (ids != inside).to(state.dtype), "prod")

    def update(self, ids: Tensor, y: Tensor, logit: Tensor) -> None:
        """Takes in one step. Its global ``ids`` may repeat."""
        self.steps += 1
        state = self.total, self.mass, self.is_fraud
        _remember(*state, ids, y, logit.float().contiguous(), self.steps)
        # An estimate reads every node, which a small batch should not pay each time.
        self.since_estimate += len(ids)
        if self.steps >= _WARM_UP and 16 * self.since_estimate >= len(self.mass):
            self._estimate_offset()

    def weights(
        self, ids: Tensor, y: Tensor, trusted: Tensor, num_classes: int, floor: float
    ) -> Tensor:
        """The nodes' weights: they sum to 1, and equally over each class."""
        state, floor = (self.total, self.mass, self.offset), max(floor, 1e-12)
        return _weigh(*state, ids, y, trusted, num_classes, floor, _FRAUD_POWER)

    def _estimate_offset(self) -> None:
        """Hidden frauds lie among the labelled ones, so the benign labels among the
        clearest frauds bound how many there are for each labelled one."""
        self.since_estimate = 0
        suspicion, num_frauds = self.of(slice(None)), self.is_fraud.count_nonzero()
        if suspicion.is_cpu:
            frauds = F.pad(suspicion[self.is_fraud], (0, 1), value=-torch.inf)
        else:  # Picking them out would wait for the device.
            frauds = suspicion.where(self.is_fraud, -torch.inf)
        top = (_TOP * num_frauds).round().long().clamp(min=1)
        cut = frauds.sort(descending=True).values.gather(0, top.view(1) - 1)
        among_top = ((suspicion >= cut) & ~self.is_fraud).count_nonzero()
        hidden = (_GAIN * among_top / top).clamp(max=_MAX_HIDDEN)
        num_benign = (self.mass.count_nonzero() - num_frauds).clamp(min=1)
        offset = (hidden * num_frauds / num_benign).log().float()
        self.offset = offset.where(num_frauds >= _MIN_FRAUDS, torch.nan)

    def cover(self, size: int, device: torch.device) -> None:
        """Makes room for the global ids below ``size``."""
        if size <= len(self.mass) and self.mass.device == device:
            return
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
