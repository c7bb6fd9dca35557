"""Instance-level selection: which training nodes count, and how much."""

from .imbalance import class_balanced_loss, focal_loss
from .meta_set import select_meta_set
from .pseudo_loss import pseudo_loss
from .reweighter import MetaReweighter

__all__ = [
    "MetaReweighter",
    "class_balanced_loss",
    "focal_loss",
    "pseudo_loss",
    "select_meta_set",
]
