"""Boosted trees, through LightGBM."""

import sys
from collections.abc import Callable
from typing import Any

import lightgbm
import torch
from torch import Tensor

from .tree_text import checked_text, summed_text

MAX_TRAIN = 200_000  # rows of each class
_MAX_TREES, _PATIENCE = 1000, 50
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
QUICK: dict[str, Any] = {"learning_rate": 0.15, "num_leaves": 15, "max_bin": 63}


class Trees:
    """LightGBM's text model, which is checked before LightGBM reads it."""

    def __init__(self, text: str, width: int) -> None:
        self.text, self.width = text, width
        self.booster = lightgbm.Booster(model_str=checked_text(text, width))

    @classmethod
    def of(cls, *boosters: lightgbm.Booster) -> "Trees":
        """The sum of their logits."""
        text = summed_text([booster.model_to_string() for booster in boosters])
        return cls(text, boosters[0].num_feature())

    def logits(self, x: Tensor) -> Tensor:
        return self._predict(x, raw_score=True)

    def contributions(self, x: Tensor) -> Tensor:
        """Each column's Shapley value, in logits."""
        return self._predict(x, pred_contrib=True)[:, :-1]

    def _predict(self, x: Tensor, **kind: bool) -> Tensor:
        if x.size(1) != self.width:
            raise ValueError(
                "The detector is damaged: its trees do not fit its features"
            )
        return torch.as_tensor(
            self.booster.predict(x.numpy(), num_threads=_threads(), **kind)
        ).float()


def boost(
    train: tuple[Tensor, Tensor],
    until: tuple[Tensor, Tensor] | int,
    seed: int,
    weight: Tensor | None = None,
    on_tree: Callable[[], object] = lambda: None,
    **settings: object,
) -> lightgbm.Booster:
    """Grows trees on ``(x, y)``: so many, or while the loss on other rows falls."""
    weights = None if weight is None else weight.numpy()
    count, held_out, callbacks = _MAX_TREES, [], [lambda _: on_tree()]
    if isinstance(until, int):
        count = min(until, count)
    else:
        held_out.append(lightgbm.Dataset(until[0].numpy(), until[1].numpy()))
        callbacks.append(lightgbm.early_stopping(_PATIENCE, verbose=False))
    return lightgbm.train(
        _SETTINGS | settings | {"seed": seed, "num_threads": _threads()},
        lightgbm.Dataset(train[0].numpy(), train[1].numpy(), weight=weights),
        count,
        held_out,
        callbacks=list(callbacks),
    )


def _threads() -> int:
    # On macOS, torch and LightGBM each bring an OpenMP runtime, and the process
    # crashes once LightGBM's starts a worker thread.
    return 1 if sys.platform == "darwin" else torch.get_num_threads()
