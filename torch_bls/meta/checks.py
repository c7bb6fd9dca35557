"""The reweighter's checks of the logits, and of their match with the head's rows."""

import math

import torch
from torch import Tensor

from .calls import Call
from .head import Head, HeadPass
from .labels import Labels
from .losses import check_logits, fraud_logit
from .nodes import Nodes
from .ranks import Ranks

_MANY = 32  # rows, of which true logits would hardly all lie between 0 and 1
SLICING_ADVICE = (
    "The meta set follows a batch's seeds, so cut nothing to [:batch_size]. Pass the "
    "model's whole output, all of 'y' and 'n_id', and 'batch_size'. A model that cuts "
    "its own rows must keep the first batch.num_sampled_nodes[0]."
)


def check_shapes(logits: Tensor, labels: Labels, meta: Nodes | None) -> None:
    given = labels.train.num_nodes
    if len(logits) > given:
        raise ValueError(
            f"'logits' has {len(logits)} rows, but 'y' has {given}. They must stand "
            "for the same nodes or edges."
        )
    check_logits(logits, labels.train)
    if meta is not None:
        if labels.is_batch and len(logits) < meta.num_rows:
            raise ValueError(f"'logits' has only {len(logits)} rows. {SLICING_ADVICE}")
        check_logits(logits, meta)
        if not (meta.has_benign and meta.num_classes > 1):
            raise ValueError("The meta set needs labelled nodes of both classes")


def head_rows(
    last: HeadPass, logits: Tensor, labels: Labels, calls: list[Call]
) -> Tensor | None:
    """The head's row for each row of ``logits``, or ``None`` if that is unclear."""
    size, own = len(last.features), torch.arange(len(logits), device=logits.device)
    if labels.ends is None or len(labels.ends) == 2:
        return own if size in (len(logits), labels.train.num_nodes) else None
    nodes = labels.ends[0, : len(logits)]
    if size not in (len(logits), labels.train.num_nodes):  # Rows were picked after it.
        return (
            nodes if labels.node_ranges[0][1] < size or (nodes < size).all() else None
        )
    # With as many rows as nodes, they may have been picked before or after the head.
    is_whole = any(len(side) == size for call in calls for _, side in call.sides())
    return None if is_whole and not torch.equal(nodes, own) else own


def check_head(last: HeadPass | None, rows: Tensor | None) -> None:
    if last is None:
        raise RuntimeError(
            "The head has not run with gradients since the MetaReweighter was built. "
            "Build it before the forward pass, and before the first call of a compiled "
            "model. Give torch's checkpoint use_reentrant=False."
        )
    if rows is None:
        raise ValueError(
            f"Cannot tell which of the head's {len(last.features)} rows the logits "
            "come from. Pass the module that produces the logits as 'head', say with "
            "'label_index' which rows you picked, or use no meta set."
        )


def are_suspect(low: float, high: float) -> bool:
    """Whether logits within these bounds could fail :func:`check_values`."""
    return not -math.inf < low <= high < math.inf or 0 <= low <= high <= 1


def check_values(
    logits: Tensor,
    ids: Tensor,
    head: Head,
    last: HeadPass | None,
    rows: Tensor | None,
    ranks: Ranks,
) -> None:
    """Checks the rows ``ids``. All ranks raise together."""
    given = logits.index_select(0, ids)
    is_finite = given.sum(dim=0).isfinite().all()
    low, high = given.aminmax() if len(given) else given.new_tensor([-1, -1])
    figures = [~is_finite, (low >= 0) & (high <= 1), torch.zeros_like(is_finite)]
    if last is not None and rows is not None and last.displaced:
        # Only here could the logits be those of an earlier pass.
        own = head.logits([call.out for call in last.calls])[rows[ids]]
        figures[2] = ~_is_close(fraud_logit(given), fraud_logit(own))
    not_finite, are_shares, are_stale = ranks.sum(torch.stack(figures)).tolist()

    if not_finite:
        raise FloatingPointError(
            "Some logits of the training or meta nodes are not finite. Check the "
            "features for NaN, or lower the learning rate."
        )
    if are_shares:
        before = None
        if last is not None and rows is not None:
            before = head.logits([last.linear_out])[rows[ids]]
        if ranks.sum(_are_probabilities(given, before)):
            raise ValueError(
                "'logits' holds probabilities. Pass what comes before them: remove the "
                "sigmoid or the softmax from the end of the model."
            )
    if are_stale:
        raise ValueError(
            "The model ran twice since the last loss, and 'logits' are not the head's "
            "last output. Take each loss before the next pass, and run passes that get "
            "no loss under torch.no_grad()."
        )


def _are_probabilities(given: Tensor, head_out: Tensor | None) -> Tensor:
    if not len(given):
        return given.new_zeros((), dtype=torch.bool)
    low, high = given.aminmax()
    signs = [(low < 0.01) & (high > 0.99) & (len(given) >= _MANY)]
    if given.size(1) > 1:
        signs.append(((given.sum(dim=1) - 1).abs() < 1e-6).all())
    if head_out is not None and head_out.shape == given.shape:
        squashed = [head_out.sigmoid(), head_out.softmax(dim=1)][: given.size(1)]
        # A logit near 0.66 is its own sigmoid.
        is_own = (given == head_out).all()
        signs += [_is_close(given, each) & ~is_own for each in squashed]
    return torch.stack(signs).any() & (low >= 0) & (high <= 1)


def _is_close(a: Tensor, b: Tensor) -> Tensor:
    """Equal but for the rounding of bfloat16."""
    return torch.isclose(a, b, rtol=2**-6, atol=2**-6).all()
