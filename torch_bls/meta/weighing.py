"""Computing one step's weights with the chosen rule, and updating the nodes' state."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.dtypes import cast, without_autocast
from ..ops.inputs import as_labels
from . import checks
from .calls import Call
from .classifier import classifier_of
from .head import Head
from .losses import fraud_logit, normalised
from .nodes import check_weights
from .paper_rule import paper_weights
from .ranks import Ranks
from .step import Step
from .suspicion_rule import Suspicion, corrected_logits

RULES = ("suspicion", "paper")
Rule = str | Callable[[Tensor, Tensor], Tensor]


class Last(NamedTuple):
    """What the diagnostics need of the last step."""

    theta: Tensor
    y: Tensor
    meta: tuple[Tensor, Tensor] | None  # its logits and labels


class Weigher:
    """Every rank weights the joined batch, and keeps the state of all nodes."""

    def __init__(self, head: Head, distributed: bool) -> None:
        self.suspicion = Suspicion()
        self.last: Last | None = None
        self._head, self._distributed = head, distributed
        self._graph_size = 0  # where rows are known by their place alone

    def __call__(
        self, step: Step, calls: list[Call], rule: Rule, lr: float, floor: float
    ) -> tuple[Tensor, int]:
        """The weights of this rank's training rows, and the number of ranks."""
        logits, train, meta = step.logits, step.labels.train, step.meta
        last = self._head.take()
        if meta is None and rule == "paper":
            raise ValueError("rule='paper' needs a meta set: see select_meta_set")
        checks.check_shapes(logits, step.labels, meta)
        rows = last and checks.head_rows(last, logits, step.labels, calls)
        if meta is not None:
            checks.check_head(last, rows)
        ranks = Ranks(len(train.ids), logits.device, self._distributed)

        with torch.no_grad(), without_autocast(logits):
            if step.has_suspect_logits or ranks.count > 1 or (last and last.displaced):
                used = train.ids if meta is None else torch.cat([train.ids, meta.ids])
                checks.check_values(logits, used, self._head, last, rows, ranks)
            if ranks.rows == 0:
                return logits.new_zeros(0), ranks.count
            ids, y = ranks.join(train.global_ids), ranks.join(train.y)
            self._check_same_graph(step, ids, y, ranks)

            theta = of_meta = None
            if meta is None or last is None or rows is None:
                fraud_logits = fraud_logit(logits.index_select(0, train.ids))
            else:
                fraud_logits = corrected_logits(
                    last.features, rows, logits, train, meta, ranks
                )
                of_meta = logits.index_select(0, meta.ids), meta.y
                if rule == "paper":
                    classifier = classifier_of(self._head, last, logits, rows)
                    theta = paper_weights(classifier, train, meta, lr, floor, ranks)
            if callable(rule):
                theta = _custom_weights(rule, ranks.join(logits[train.ids]), y)

            (first, last_id), top = train.id_range, train.num_classes - 1
            if ranks.count > 1:
                first, last_id, top = torch.stack([*ids.aminmax(), y.max()]).tolist()
            if first < 0:
                raise IndexError(f"Node ids must not be negative (got {first})")
            self.suspicion.cover(last_id + 1, logits.device)
            self._forget_unlabelled(step, ranks)
            self.suspicion.update(ids, y, ranks.join(fraud_logits))
            if theta is None:
                trusted = ranks.join(step.is_meta.index_select(0, train.ids))
                theta = self.suspicion.weights(ids, y, trusted, top + 1, floor)
            theta = cast(theta, logits.dtype)
            if step.weight is not None:
                theta = normalised(theta * ranks.join(step.weight.to(theta.dtype)))
        self.last = Last(theta, y, of_meta)
        return ranks.own(theta), ranks.count

    def _check_same_graph(
        self, step: Step, ids: Tensor, y: Tensor, ranks: Ranks
    ) -> None:
        if step.has_n_id:
            return
        size = len(step.y) if step.global_ids is None else self._graph_size
        is_in_doubt = step.has_cleared_frauds or ranks.count > 1
        if size < self._graph_size or (
            is_in_doubt and self.suspicion.contradicts(ids, y)
        ):
            raise ValueError(
                "These rows are not those of the earlier steps: there are fewer, or "
                "many have traded labels. The reweighter remembers each node, so where "
                "the graph changes, pass the nodes' global ids as 'n_id'."
            )
        self._graph_size = size

    def _forget_unlabelled(self, step: Step, ranks: Ranks) -> None:
        count = step.labels.train.num_unknown
        if count == 0 and ranks.count == 1:
            return
        is_unknown = as_labels(step.y[: step.batch_size], check_values=False) < 0
        rows = is_unknown.nonzero_static(size=count).squeeze(1)
        ids = rows if step.global_ids is None else step.global_ids[rows]
        self.suspicion.forget(ranks.gather(ids))


def _custom_weights(
    rule: Callable[[Tensor, Tensor], Tensor], logits: Tensor, y: Tensor
) -> Tensor:
    weight = rule(logits, y)
    if not isinstance(weight, Tensor) or weight.shape != y.shape:
        raise ValueError(f"'rule' must return one weight for each of the {len(y)} rows")
    return normalised(check_weights("The rule's weights", weight).to(logits.dtype))
