"""Scoring a rho by how well a layer's output at it predicts the training labels.

The model's own gradient cannot measure that, since its weights have adapted to the
current rho. So each output gets a linear readout of its own, in closed form.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.node_types import as_key
from ..nn.probe import Probe
from ..nn.pseudo_classifier import as_logits
from ..nn.rho import Evidence
from ..ops.dtypes import without_autocast
from .calls import ModelPass
from .hetero import fit_rows
from .labels import Labels
from .losses import fraud_logit
from .paper_rule import WeightedLabels
from .ranks import Ranks

# Chosen on validation nodes; docs/method.md has the formulas.
_MAX_ROWS = 4096
_RIDGE = 0.3  # for each feature, over the effective number of rows
_SKIP_PATH = 0.4  # The input explains this share of the residual if there is one.


@torch.no_grad()
def search_rho(
    last: ModelPass,
    labels: Labels,
    known: dict[str, WeightedLabels],
    propagated: dict[str, Tensor],
    distributed: bool,
) -> None:
    """One step of each layer's search. Only one with a probe waits for the device."""
    evidence = dict.fromkeys(last.searching, Evidence())
    if probing := [layer for layer in evidence if layer._rho.probe is not None]:
        device = probing[0].supervised.device
        sums = torch.zeros(len(probing), 3, device=device)
        scores = _scores(last.output, labels)
        for call in last.calls:
            if (probe := call.record.probe) is None or call.layer not in probing:
                continue
            kind, size = call.types[1], len(probe.current)
            if kind in known:
                rows = _labelled_rows(*known[kind], scores, size)
            else:
                mass = fit_rows(propagated[kind], size)
                rows = _sample(
                    mass[:, 0], mass[:, 1:].sum(1), mass.new_zeros(size), size
                )
            with without_autocast(sums):
                sums[probing.index(call.layer)] += _compare(probe, rows, call.layer.rho)
        totals = Ranks(0, device, distributed).sum(sums).tolist()
        evidence |= zip(probing, map(Evidence._make, totals), strict=True)
    for layer, new in evidence.items():
        layer._rho.step(new)


class _Rows(NamedTuple):
    ids: Tensor
    weight: Tensor  # Each class has half of it.
    label: Tensor  # the frauds' share of a node's weight
    score: Tensor  # the model's


def _compare(probe: Probe, rows: _Rows, rho: float) -> Tensor:
    """The three sums of an ``Evidence``."""
    x, current, other = (part.index_select(0, rows.ids).float() for part in probe)
    targets = torch.stack([rows.label, rows.score], dim=1)
    here = _fit([current, x], targets, rows.weight)
    there = _fit([other, x], targets[:, :1], rows.weight)

    def errors(fitted: Tensor) -> Tensor:
        return rows.weight * (rows.label - fitted[..., 0].clamp(0, 1)).square()

    # Where a skip path carries the layer's input, selection must add to that.
    residual, with_input = (rows.score - here[..., 1]).square() @ rows.weight
    has_skip = with_input < (1 - _SKIP_PATH) * residual
    before, after = (errors(torch.where(has_skip, f[1], f[0])) for f in (here, there))
    if rho == 1:  # Nor is it worth starting for what later layers find by themselves.
        model = errors(_fit([targets[:, 1:]], targets[:, :1], rows.weight)[0])
        before = torch.where(model.sum() < before.sum(), model, before)
    gain = before - after
    sums = torch.stack([before.sum(), gain.sum(), gain.square().sum()])
    return sums.where(sums.isfinite().all(), 0)  # as for a batch of one class


def _fit(blocks: list[Tensor], targets: Tensor, weight: Tensor) -> Tensor:
    """Leave-one-out predictions of weighted ridge regressions, ``[blocks, N, T]``.

    The first is from the first block of features, the next from the first two.
    """
    mean = weight @ targets
    features = torch.cat(blocks, dim=1)
    features.sub_(weight @ features)
    gram = (weight[:, None] * features).t() @ features
    ridge = 1e-3 + _RIDGE * blocks[0].size(1) * weight.square().sum()
    gram.diagonal().mul_(1 + ridge).add_(1e-12)
    # The factor is triangular, so a block's columns depend on no later block.
    factor, _ = torch.linalg.cholesky_ex(gram, upper=True)
    basis = torch.linalg.solve_triangular(factor, features, upper=True, left=False)
    parts = basis.split([block.size(1) for block in blocks], dim=1)
    weighted = weight[:, None] * (targets - mean)
    fitted = torch.stack([part @ (part.t() @ weighted) for part in parts]).cumsum(0)
    spread = torch.stack([part.square().sum(dim=1) for part in parts]).cumsum(0)
    leverage = (weight * (1 + spread)).clamp(max=0.99)[..., None]
    return targets - (targets - mean - fitted) / (1 - leverage)


def _scores(output: Any, labels: Labels) -> Tensor:
    """The model's score for each training row; 0 where its output has other rows."""
    train = labels.train
    if isinstance(output, dict):
        by_key = {as_key(str(key)): value for key, value in output.items()}
        output = by_key.get(labels.types[0])
    is_matrix = isinstance(output, Tensor) and output.dim() in (1, 2)
    if not (is_matrix and train.num_rows <= len(output) <= train.num_nodes):
        return torch.zeros(len(train.ids), device=train.ids.device)
    return fraud_logit(as_logits(output.index_select(0, train.ids))).float()


def _labelled_rows(
    ids: Tensor, y: Tensor, theta: Tensor, scores: Tensor, size: int
) -> _Rows:
    """One row for each node, however many labels it has."""
    scores = scores.repeat(len(ids) // max(len(scores), 1))  # for both ends of an edge
    columns = theta.float() * torch.stack([y == 0, y > 0, scores])
    table = columns.new_zeros(3, size + 1).index_add_(1, ids.clamp(max=size), columns)
    benign, fraud, score = table[:, :size]
    return _sample(benign, fraud, score / (benign + fraud), len(ids))


def _sample(benign: Tensor, fraud: Tensor, score: Tensor, count: int) -> _Rows:
    """Balances the classes. Of many nodes with weight, priority sampling takes some."""
    # The weights are NaN where a class is missing.
    benign, fraud = benign / benign.sum(), fraud / fraud.sum()
    weight = F.pad(benign + fraud, (0, 1))
    # Evenly spread numbers stand in for random ones, and leave the generator alone.
    draw = (torch.arange(len(weight), device=weight.device) * 40503 % 65537 + 1) / 65537
    priority, ids = (weight / draw).topk(min(count, len(fraud), _MAX_ROWS) + 1)
    ids = ids[:-1].clamp(max=len(fraud) - 1)
    label = (fraud[ids] / weight[ids]).nan_to_num()
    weight = weight[ids].clamp(min=priority[-1]) * (priority[:-1] > 0)
    return _Rows(ids, weight / weight.sum(), label, score[ids].nan_to_num())
