"""Boosted trees on a node's features, its neighbourhood and its label features."""

import sys
from collections.abc import Callable

import lightgbm
import torch
from torch import Tensor
from tqdm import tqdm

from ..features.inputs import CHUNK, Inputs, Rows
from ..features.label_features import PER_RELATION
from .tree_text import checked_text

_MAX_TREES, _PATIENCE = 1000, 50
_LABEL_DROPOUT = 0.3  # the training nodes that are repeated without label features
_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 31,
    "feature_fraction": 0.4,
    "min_data_in_leaf": 10,
    "min_sum_hessian_in_leaf": 1,
    "lambda_l2": 5,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class Trees:
    """LightGBM's text model, which is checked before LightGBM reads it."""

    def __init__(self, text: str, widths: tuple[int, int, int]) -> None:
        own, relations, labels = widths
        self.text, width = text, labels + own * (1 + 3 * relations)
        self.booster = lightgbm.Booster(model_str=checked_text(text, width))

    def logits(self, rows: Rows) -> Tensor:
        return tree_logits(self.booster, _columns(rows))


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
    with progress(desc="trees", total=_MAX_TREES, unit="tree") as bar:
        booster = boost((x, y[nodes]), held_out, seed, weight, bar.update, **settings)
    widths = inputs.own.size(1), len(inputs.relations), labels
    return Trees(booster.model_to_string(), widths)


def boost(
    train: tuple[Tensor, Tensor],
    val: tuple[Tensor, Tensor],
    seed: int,
    weight: Tensor | None = None,
    on_tree: Callable[[], object] = lambda: None,
    **settings: object,
) -> lightgbm.Booster:
    """Adds trees for ``(x, y)`` until the validation loss stops falling."""
    weights = None if weight is None else weight.numpy()
    return lightgbm.train(
        _SETTINGS | settings | {"seed": seed, "num_threads": _threads()},
        lightgbm.Dataset(train[0].numpy(), train[1].numpy(), weight=weights),
        _MAX_TREES,
        [lightgbm.Dataset(val[0].numpy(), val[1].numpy())],
        callbacks=[
            lightgbm.early_stopping(_PATIENCE, verbose=False),
            lambda _: on_tree(),
        ],
    )


def tree_logits(booster: lightgbm.Booster, x: Tensor) -> Tensor:
    logits = booster.predict(x.numpy(), raw_score=True, num_threads=_threads())
    return torch.as_tensor(logits).float()


def _threads() -> int:
    # On macOS, torch and LightGBM each bring an OpenMP runtime, and the process
    # crashes once LightGBM's starts a worker thread.
    return 1 if sys.platform == "darwin" else torch.get_num_threads()


def _columns(rows: Rows) -> Tensor:
    contrast = rows.own[:, None] - rows.context[:, 0]  # Trees cannot subtract.
    parts = rows.labels, rows.own, rows.context.flatten(1), contrast.flatten(1)
    return torch.cat(parts, dim=1)


def _matrix(inputs: Inputs, nodes: Tensor) -> Tensor:
    x = torch.empty(len(nodes), _columns(inputs.rows(nodes[:0])).size(1))
    for part, out in zip(nodes.split(CHUNK), x.split(CHUNK), strict=True):
        out.copy_(_columns(inputs.rows(part)))
    return x
