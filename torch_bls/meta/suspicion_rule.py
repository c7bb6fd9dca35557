"""The default rule: balanced classes, less the benign labels that look wrong.

The paper's weights hand most of the loss to one class or the other from step to
step. Here each class keeps its share, and the meta gradient only says which
benign labels pull against the meta set, on average over the run.
"""

from typing import Any

import torch
from torch import Tensor

from .losses import balance, fraud_logit
from .nodes import Nodes

_WARM_UP = 20  # steps
_MEMORY = 5  # The t-th visit has the weight 5 / t: about the last third counts.
_BINS = 5
_MAX_HIDDEN = 0.4  # hidden frauds that are assumed, at most, per labelled one
_PER_NODE = ("suspicion", "visits", "is_fraud")


class SuspicionRule:
    def __init__(self) -> None:
        self.steps = 0
        self.suspicion = torch.zeros(0)
        self.visits = torch.zeros(0)
        self.is_fraud = torch.zeros(0, dtype=torch.bool)
        self.bin_edges, self.bin_weights = torch.zeros(_BINS - 1), torch.ones(_BINS)
        self.since_binning = 0
        self._last_ids: Tensor | None = None
        self._frauds: Tensor | None = None  # kept, since listing them waits for a GPU

    def __call__(
        self,
        h: Tensor,
        logits: Tensor,
        train: Nodes,
        meta: Nodes,
        ids: Tensor,
        size: int,
    ) -> Tensor:
        """The training nodes' weights. Their global ``ids`` lie below ``size``."""
        self._fit(size, h.device)
        self._remember(ids, train.y > 0, _suspicion(h, logits, train, meta))
        self.steps += 1
        self.since_binning += len(ids)
        # Binning reads every node, which a small batch should not pay for each time.
        due = self.steps == _WARM_UP or 8 * self.since_binning >= len(self.visits)
        if self.steps >= _WARM_UP and due:
            self._bin()

        trusted = torch.zeros(
            max(train.num_rows, meta.num_rows), dtype=torch.bool, device=h.device
        )
        trusted = trusted.index_fill_(0, meta.ids, True)[train.ids] | (train.y > 0)
        weight = self.bin_weights[self._bin_of(self.suspicion[ids])].masked_fill(
            trusted, 1
        )
        return balance(weight.to(logits.dtype), train.y, train.num_classes)

    def _fit(self, size: int, device: torch.device) -> None:
        for name in (*_PER_NODE, "bin_edges", "bin_weights"):
            value = getattr(self, name).to(device)
            if name in _PER_NODE and len(value) < size:
                value = torch.cat([value, value.new_zeros(size - len(value))])
            setattr(self, name, value)

    def _remember(self, ids: Tensor, is_fraud: Tensor, suspicion: Tensor) -> None:
        if ids is not self._last_ids:
            self._last_ids, self._frauds = ids, None
        visits = self.visits[ids] + 1
        rate = (_MEMORY / visits).clamp(max=1)
        self.suspicion[ids] = self.suspicion[ids].lerp(suspicion, rate)
        self.visits[ids], self.is_fraud[ids] = visits, is_fraud

    def _bin_of(self, suspicion: Tensor) -> Tensor:
        return (suspicion > self.bin_edges[:, None]).sum(dim=0)

    def _bin(self) -> None:
        """Hidden frauds spread over the bins as the labelled ones do.

        The top bin bounds how many there are for each labelled one, and a benign
        label's weight is the share of its bin that they leave unexplained.
        """
        self.since_binning = 0
        if self._frauds is None:
            self._frauds = self.is_fraud.nonzero().squeeze(1)
        known = self.suspicion[self._frauds].sort().values
        if len(known) < 2 * _BINS:
            return
        self.bin_edges = known[
            torch.arange(1, _BINS, device=known.device) * len(known) // _BINS - 1
        ]
        benign = self.suspicion.masked_fill(
            self.is_fraud | (self.visits == 0), torch.nan
        )
        n_fraud, n_benign = self._count(known), self._count(benign)
        hidden = (n_benign[-1] / n_fraud[-1].clamp(min=1)).clamp(max=_MAX_HIDDEN)
        self.bin_weights = (1 - hidden * n_fraud / n_benign.clamp(min=1)).clamp(min=0)

    def _count(self, values: Tensor) -> Tensor:
        """How many of the values that are not NaN lie in each bin."""
        edges = torch.nn.functional.pad(self.bin_edges, (1, 0), value=-torch.inf)
        above = (values > edges[:, None]).sum(dim=1)
        return -above.diff(append=above.new_zeros(1))

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return {k: v.clone() if isinstance(v, Tensor) else v for k, v in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        values = {name: state[name] for name in self.state_dict()}
        vars(self).update(
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in values.items()}
        )
        self._last_ids = None


def _suspicion(h: Tensor, logits: Tensor, train: Nodes, meta: Nodes) -> Tensor:
    """How much a benign label at each node would raise the meta loss; standardised.

    This is Eq. 2 for a linear classifier on centred features. Without centring,
    the bias decides the sign and treats a whole class alike.
    """
    p_meta = fraud_logit(logits[meta.ids]).sigmoid()
    h_meta = h[meta.ids].to(p_meta.dtype)
    centre = h_meta.mean(dim=0)
    gradient = (p_meta - (meta.y > 0).to(p_meta.dtype)) @ (h_meta - centre)
    gradient = gradient / gradient.abs().max().clamp(min=1e-30)  # Its scale cancels.
    along = (h[: train.num_rows].to(gradient.dtype) @ gradient)[
        train.ids
    ] - centre @ gradient
    a = -fraud_logit(logits.index_select(0, train.ids)).sigmoid() * along
    deviation, mean = torch.std_mean(a, correction=0)
    return ((a - mean) / deviation.clamp(min=1e-30)).float()
