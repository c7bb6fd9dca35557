"""Losses, the meta set and metrics."""

import functools

import torch
import torch.nn.functional as F
from sklearn import metrics as sklearn
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import homophily

from torch_bls import (
    MetaReweighter,
    metrics,
    pseudo_loss,
    select_meta_set,
    wrap_convs,
)
from torch_bls.meta import class_balanced_loss, focal_loss

from .cases import CLASSES, FEATURES, Pair, case


def _balanced(logits: Tensor, data: Data) -> Tensor:
    y = data.classes[data.train_mask]
    return F.cross_entropy(logits[data.train_mask], y, 1 / y.bincount())


def _training(data: Data, rule: str | None) -> Pair:
    model = wrap_convs(GraphSAGE(FEATURES, 24, 2, CLASSES, jk="last"), rho=0.5)
    labels = data.classes, data.train_mask
    meta = select_meta_set(data.edge_index, *labels)
    reweighter = MetaReweighter(model, rule=rule or "suspicion")

    def ours() -> None:
        logits = model(data.x, data.edge_index)
        if rule is None:
            (_balanced(logits, data) + pseudo_loss(model, *labels)).backward()
        else:
            reweighter(logits, *labels, meta).backward()

    for _ in range(6):  # past the warm-up, and with selection on
        ours()
    return ours, lambda: _balanced(model(data.x, data.edge_index), data).backward()


for name, rule in [
    ("`MetaReweighter`", "suspicion"),
    ('`rule="paper"`', "paper"),
    ("`pseudo_loss`", None),
]:
    prepare = functools.partial(_training, rule=rule)
    case(f"a step with {name}", "floor: with cross entropy")(prepare)


class _EdgeModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = GraphSAGE(FEATURES, 24, 2), torch.nn.Linear(24, 2)

    def forward(self, data: Data, ends: Tensor) -> Tensor:
        return self.head(self.encoder(data.x, data.edge_index)[ends].sum(dim=0))


@case("a step with labels on edges", "floor: with cross entropy")
def _(data: Data) -> Pair:
    ends = data.edge_index[:, : data.num_nodes]
    y, rows = data.y[ends[0]], data.train_mask[ends[0]]
    model = wrap_convs(_EdgeModel(), rho=0.5)
    meta = select_meta_set(data.edge_index, y, rows, label_index=ends)
    reweighter, logits = MetaReweighter(model), functools.partial(model, data, ends)

    def ours() -> None:
        reweighter(logits(), y, rows, meta, label_index=ends).backward()

    for _ in range(6):  # past the warm-up, and with selection on
        ours()
    return ours, lambda: F.cross_entropy(logits()[rows], y[rows]).backward()


@case("`MetaReweighter.suspects`", "floor: one sort")
def _(data: Data) -> Pair:
    head, mask = torch.nn.Linear(FEATURES, 1), data.train_mask
    reweighter = MetaReweighter(head)
    reweighter(
        head(data.x), data.y, mask, select_meta_set(data.edge_index, data.y, mask)
    )
    return reweighter.suspects, data.x[mask, 0].sort


@case("`select_meta_set`, on a new graph", "floor: PyG's `homophily`")
def _(data: Data) -> Pair:
    return (
        lambda: select_meta_set(data.edge_index.clone(), data.classes, data.train_mask),
        lambda: homophily(data.edge_index.clone(), data.classes, method="node"),
    )


@case("`class_balanced_loss`", "`F.cross_entropy`")
def _(data: Data) -> Pair:
    logits = data.x[:, :CLASSES].clone().requires_grad_()
    return (
        lambda: class_balanced_loss(logits, data.classes, data.train_mask).backward(),
        lambda: _balanced(logits, data).backward(),
    )


@case("`focal_loss`", "its formula in torch")
def _(data: Data) -> Pair:
    logits, mask = data.x[:, :CLASSES].clone().requires_grad_(), data.train_mask

    def formula() -> None:
        y = data.classes[mask]
        loss = F.cross_entropy(logits[mask], y, reduction="none")
        alpha = torch.where(y > 0, 0.25, 0.75)
        (alpha * (1 - (-loss).exp()) ** 2 * loss).mean().backward()

    return lambda: focal_loss(logits, data.classes, mask).backward(), formula


def _metric(data: Data, name: str) -> Pair:
    score, known = data.x[:, 0].sigmoid(), data.y >= 0
    return (
        lambda: getattr(metrics, name)(data.y, score),
        lambda: _PEERS[name](data.y[known].numpy(), score[known].numpy()),
    )


_PEERS = {
    "auc": sklearn.roc_auc_score,
    "average_precision": sklearn.average_precision_score,
    "best_threshold": sklearn.roc_curve,
    "g_mean": lambda y, score: sklearn.recall_score(y, score >= 0.5, average=None),
    "f1_macro": lambda y, score: sklearn.f1_score(y, score >= 0.5, average="macro"),
    "recall_at_k": lambda y, s: sklearn.recall_score(y, (-s).argsort().argsort() < 99),
}
for name in _PEERS:
    case(f"`metrics.{name}`", "scikit-learn")(functools.partial(_metric, name=name))
