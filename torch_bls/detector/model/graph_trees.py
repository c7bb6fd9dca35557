"""Boosted trees on a node's features, its neighbourhood and its label features."""

from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from ..features.inputs import CHUNK, Inputs, Rows
from ..features.label_features import PER_RELATION
from .trees import Trees, boost

_LABEL_DROPOUT = 0.3  # the training nodes that are repeated without label features


def train_trees(
    inputs: Inputs,
    y: Tensor,
    train: Tensor,
    val: Tensor,
    trust: Tensor,
    seed: int,
    progress: Callable[..., tqdm],
) -> Trees:
    """Nodes are indices, and ``trust`` is the weight of each training label."""
    labels, rng = inputs.labels.size(1), torch.Generator().manual_seed(seed)
    again = torch.rand(len(train), generator=rng) < (_LABEL_DROPOUT if labels else 0)
    nodes, weight = torch.cat([train, train[again]]), torch.cat([trust, trust[again]])
    x = _matrix(inputs, nodes)
    x[len(train) :, :labels] = 0
    held_out = _matrix(inputs, val), y[val]
    # A value's rate leaves out the node's own fold, so within one value it is lower
    # where that fold has more frauds. Unconstrained, the trees would learn this.
    rising = torch.zeros(x.size(1), dtype=torch.long)
    rising[PER_RELATION * len(inputs.relations) : labels] = 1
    settings = {"monotone_constraints": rising.tolist()}
    with progress(desc="trees", unit="tree") as bar:
        booster = boost((x, y[nodes]), held_out, seed, weight, bar.update, **settings)
    return Trees.of(booster)


def tree_columns(rows: Rows) -> Tensor:
    contrast = rows.own[:, None] - rows.context[:, 0]  # Trees cannot subtract.
    parts = rows.labels, rows.own, rows.context.flatten(1), contrast.flatten(1)
    return torch.cat(parts, dim=1)


def tree_width(own: int, relations: int, labels: int) -> int:
    return labels + own * (1 + 3 * relations)


def _matrix(inputs: Inputs, nodes: Tensor) -> Tensor:
    x = torch.empty(len(nodes), tree_columns(inputs.rows(nodes[:0])).size(1))
    for part, out in zip(nodes.split(CHUNK), x.split(CHUNK), strict=True):
        out.copy_(tree_columns(inputs.rows(part)))
    return x
