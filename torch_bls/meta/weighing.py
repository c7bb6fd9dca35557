"""One step's weights: checking its input, remembering its rows, and asking the rule."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.checks import check_index_type
from . import checks
from .calls import Call
from .classifier import classifier_of
from .head import Head
from .labels import Labels
from .losses import cross_entropy, fraud_logit, normalised
from .nodes import Nodes, check_weights, labelled, locate
from .paper_rule import paper_weights
from .ranks import Ranks
from .suspicion_rule import Suspicion, corrected_logits

RULES = ("suspicion", "paper")
Rule = str | Callable[[Tensor, Tensor], Tensor]


class Step(NamedTuple):
    logits: Tensor
    y: Tensor
    labels: Labels
    calls: list[Call]
    meta: Tensor | None
    n_id: Tensor | None
    batch_size: int | None

    def ids_of(self, rows: Tensor) -> Tensor:
        """The global ids by which the reweighter remembers rows."""
        if self.n_id is not None:
            return self.n_id.to(rows.device)[rows].long()
        ends = self.labels.ends
        return ends[0, rows] if ends is not None and len(ends) == 1 else rows


class Weigher:
    """Every rank weights the joined batch, and keeps the state of all nodes."""

    def __init__(self, head: Head, distributed: bool) -> None:
        self.suspicion = Suspicion()
        self.last: tuple[Tensor, Tensor, Tensor | None] | None = None
        self._head, self._distributed = head, distributed
        self._graph_size = 0  # where rows are known by their place alone

    def __call__(
        self, step: Step, rule: Rule, lr: float, floor: float, weight: Tensor | None
    ) -> tuple[Tensor, int]:
        """The weights of this rank's training rows, and the number of ranks."""
        logits, train, last = step.logits, step.labels.train, self._head.take()
        meta = _read_meta(step, rule)
        checks.check_shapes(logits, step.labels, meta)
        rows = last and checks.head_rows(last, logits, step.labels, step.calls)
        if meta is not None:
            checks.check_head(last, rows)
        weight = None if weight is None else _read_weight(weight, step)
        ranks = Ranks(len(train.ids), logits.device, self._distributed)

        with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
            used = train.ids if meta is None else torch.cat([train.ids, meta.ids])
            checks.check_values(logits, used, self._head, last, rows, ranks)
            if ranks.rows == 0:
                return logits.new_zeros(0), ranks.count
            ids, y = ranks.join(step.ids_of(train.ids)), ranks.join(train.y)
            self._check_same_graph(step, ids, y)

            is_meta = torch.zeros(len(step.y), dtype=torch.bool, device=y.device)
            theta = meta_losses = None
            if meta is None or last is None or rows is None:
                judged = fraud_logit(logits.index_select(0, train.ids))
            else:
                judged = corrected_logits(
                    last.features, rows, logits, train, meta, ranks
                )
                is_meta.index_fill_(0, meta.ids, True)
                meta_losses = cross_entropy(logits[meta.ids], meta.y)
                if rule == "paper":
                    classifier = classifier_of(self._head, last, logits, rows)
                    theta = paper_weights(classifier, train, meta, lr, floor, ranks)
            if callable(rule):
                theta = _ask(rule, ranks.join(logits[train.ids]), y)

            first, last_id, top = torch.stack([*ids.aminmax(), y.max()]).tolist()
            if first < 0:
                raise IndexError(f"Node ids must not be negative (got {first})")
            self._forget_unlabelled(step, ranks)
            self.suspicion.update(ids, y, ranks.join(judged), last_id + 1)
            if theta is None:
                trusted = ranks.join(is_meta[train.ids])
                theta = self.suspicion.weights(ids, y, trusted, top + 1, floor)
            theta = theta.to(logits.dtype)
            if weight is not None:
                theta = normalised(theta * ranks.join(weight.to(theta.dtype)))
        self.last = theta, y, meta_losses
        return ranks.own(theta), ranks.count

    def _check_same_graph(self, step: Step, ids: Tensor, y: Tensor) -> None:
        if step.n_id is not None:
            return
        ends = step.labels.ends
        size = 0 if ends is not None and len(ends) == 1 else len(step.y)
        if size < self._graph_size or self.suspicion.contradicts(ids, y):
            raise ValueError(
                "These rows are not those of the earlier steps: there are fewer, or "
                "many have traded labels. The reweighter remembers each node, so where "
                "the graph changes, pass the nodes' global ids as 'n_id'."
            )
        self._graph_size = size

    def _forget_unlabelled(self, step: Step, ranks: Ranks) -> None:
        y = step.y[: step.batch_size].flatten()
        ids = step.ids_of((~(y >= 0)).nonzero().squeeze(1))  # NaN is unknown too.
        self.suspicion.forget(ranks.gather(ids))


def _read_meta(step: Step, rule: Rule) -> Nodes | None:
    meta, n_id = step.meta, step.n_id
    if n_id is not None:
        check_index_type("n_id", n_id)
        if n_id.shape != step.y.shape[:1]:
            raise ValueError(
                f"'n_id' needs one global id for each of the {len(step.y)} rows of 'y' "
                f"(got the shape {list(n_id.shape)})"
            )
    if meta is None:
        if rule == "paper":
            raise ValueError("rule='paper' needs a meta set: see select_meta_set")
        return None
    rows = meta if n_id is None else locate(meta, n_id, step.batch_size)
    return labelled("meta", rows, step.y)


def _read_weight(weight: Tensor, step: Step) -> Tensor:
    if weight.shape not in ((len(step.y),), (len(step.y), 1)):
        raise ValueError(
            f"'weight' needs one value for each of the {len(step.y)} rows of 'y' "
            f"(got the shape {list(weight.shape)})"
        )
    rows = step.labels.train.ids
    return check_weights("'weight'", weight.flatten().to(rows.device)[rows])


def _ask(rule: Callable[[Tensor, Tensor], Tensor], logits: Tensor, y: Tensor) -> Tensor:
    weight = rule(logits, y)
    if not isinstance(weight, Tensor) or weight.shape != y.shape:
        raise ValueError(f"'rule' must return one weight for each of the {len(y)} rows")
    return normalised(check_weights("The rule's weights", weight).to(logits.dtype))
