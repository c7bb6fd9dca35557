"""Per-node losses for heads with one logit or with one for each class."""

import torch
from torch import Tensor

from ..ops.cross_entropy import cross_entropy, fraud_logit
from .nodes import Nodes

__all__ = [
    "balance",
    "check_logits",
    "cross_entropy",
    "fraud_logit",
    "normalised",
    "residual",
]


def check_logits(logits: Tensor, nodes: Nodes) -> None:
    if len(logits) < nodes.num_rows:
        raise ValueError(
            f"'logits' has {len(logits)} rows, but node {nodes.num_rows - 1} needs "
            "one. Pass the model's whole output, not logits[mask] or "
            "logits[:batch_size]."
        )
    if nodes.num_classes > max(logits.size(1), 2):
        raise ValueError(
            f"'y' holds the label {nodes.num_classes - 1}, but the logits stand for "
            f"{max(logits.size(1), 2)} classes. Unknown labels must be negative."
        )


def residual(logits: Tensor, y: Tensor) -> Tensor:
    """The gradient of each node's cross entropy with respect to its logits."""
    if logits.size(1) == 1:
        return logits.sigmoid() - (y > 0).to(logits.dtype)[:, None]
    classes = torch.arange(logits.size(1), device=y.device)
    return logits.softmax(dim=1) - (y[:, None] == classes).to(logits.dtype)


def balance(weight: Tensor, y: Tensor, num_classes: int) -> Tensor:
    """Scales weights so that they sum to 1, equally shared by the classes present."""
    member = y == torch.arange(num_classes, device=y.device)[:, None]
    totals = (member * weight).sum(dim=1)
    present = totals > 0
    return weight * torch.where(present, 1 / (totals * present.sum()), 0)[y]


def normalised(weight: Tensor) -> Tensor:
    """Weights that sum to 1, unless all are 0."""
    return weight / weight.sum().clamp(min=torch.finfo(weight.dtype).tiny)
