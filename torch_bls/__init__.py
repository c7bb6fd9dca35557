"""Bi-Level Selection for fraud detection on graphs."""

from . import data, metrics, ops
from .meta import MetaReweighter, pseudo_loss, select_meta_set
from .nn import BLSConv, BLSNet, wrap_convs
from .ops import show_config

__version__ = "0.1.0"

__all__ = [
    "BLSConv",
    "BLSNet",
    "MetaReweighter",
    "data",
    "metrics",
    "ops",
    "pseudo_loss",
    "select_meta_set",
    "show_config",
    "wrap_convs",
]
