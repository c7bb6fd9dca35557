"""The reweighter, the paper's rivals to it, and the controls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_bls import BLSConv, MetaReweighter, pseudo_loss
from torch_bls.meta import class_balanced_loss, focal_loss

Loss = Callable[..., Tensor]  # called as a MetaReweighter is


class WithoutMetaSet(MetaReweighter):
    """The default rule, in which the model's own logits judge every label."""

    def __call__(
        self, logits: Tensor, y: Tensor, index: Tensor, _: Tensor, *batch: Any
    ) -> Tensor:
        return super().__call__(logits, y, index, None, *batch)


REWEIGHTERS: dict[str, Callable[[Module], Loss]] = {
    "default": MetaReweighter,
    "paper": lambda model: MetaReweighter(model, rule="paper"),
    "no_meta": WithoutMetaSet,
}
PLAIN: dict[str, Loss] = {
    "balanced": lambda *args: class_balanced_loss(*args, beta=1),
    "oracle": lambda *args: class_balanced_loss(*args, beta=1),
    "cb": class_balanced_loss,
    "focal": focal_loss,
}


def make_loss(name: str, model: Module) -> Loss:
    if name in REWEIGHTERS:
        return REWEIGHTERS[name](model)
    selects = any(
        isinstance(m, BLSConv) and (m.is_auto or m.rho < 1) for m in model.modules()
    )

    def loss(logits: Tensor, y: Tensor, *rest: Any) -> Tensor:
        index = torch.arange(rest[-1])  # the seeds
        total = PLAIN[name](logits, y, index)
        if not selects:
            return total
        labels = y[index]  # The pseudo classifiers get balanced classes.
        weight = 1 / labels.bincount()[labels]
        return total + pseudo_loss(model, y, index, weight, batch_size=len(index))

    return loss
