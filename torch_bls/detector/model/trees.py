"""Boosted trees on a node's features, its neighbourhood and the labels it hears."""

from collections.abc import Callable

import lightgbm
import torch
from torch import Tensor
from tqdm import tqdm

from ..features.featurizer import CHUNK, Inputs

_MAX_TREES, _PATIENCE = 1000, 50
_DEAF_SHARE = 0.3  # of training nodes that are repeated without hearing any label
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


def train_trees(
    inputs: Inputs,
    y: Tensor,
    train: Tensor,
    val: Tensor,
    trust: Tensor,
    seed: int,
    progress: Callable[..., tqdm],
) -> lightgbm.Booster:
    """Nodes are indices, and ``trust`` is the weight of each node's label."""
    width, rng = inputs.evidence.size(1), torch.Generator().manual_seed(seed)
    is_deaf = torch.rand(len(train), generator=rng) < (_DEAF_SHARE if width else 0)
    nodes = torch.cat([train, train[is_deaf]])
    rows = _rows(inputs, nodes)
    rows[len(train) :, :width] = 0
    held_out = _rows(inputs, val), y[val]
    with progress(desc="trees", total=_MAX_TREES, unit="tree") as bar:
        return boost((rows, y[nodes]), held_out, seed, trust[nodes], bar.update)


def boost(
    train: tuple[Tensor, Tensor],
    val: tuple[Tensor, Tensor],
    seed: int,
    weight: Tensor | None = None,
    on_tree: Callable[[], object] = lambda: None,
) -> lightgbm.Booster:
    """Adds trees for ``(x, y)`` until the validation loss stops falling."""
    weights = None if weight is None else weight.numpy()
    return lightgbm.train(
        _SETTINGS | {"seed": seed, "num_threads": torch.get_num_threads()},
        lightgbm.Dataset(train[0].numpy(), train[1].numpy(), weight=weights),
        _MAX_TREES,
        [lightgbm.Dataset(val[0].numpy(), val[1].numpy())],
        callbacks=[
            lightgbm.early_stopping(_PATIENCE, verbose=False),
            lambda _: on_tree(),
        ],
    )


def tree_logits(trees: lightgbm.Booster, inputs: Inputs, nodes: Tensor) -> Tensor:
    threads = torch.get_num_threads()
    parts = [
        trees.predict(_rows(inputs, part).numpy(), raw_score=True, num_threads=threads)
        for part in nodes.split(CHUNK)
    ]
    return torch.cat([torch.as_tensor(part) for part in parts]).float()


def _rows(inputs: Inputs, nodes: Tensor) -> Tensor:
    own, context = inputs.own[nodes], inputs.context[nodes]
    contrast = own[:, None] - context[:, 0]  # Trees cannot subtract.
    parts = inputs.evidence[nodes], own, context.flatten(1), contrast.flatten(1)
    return torch.cat(parts, dim=1)
