"""Bi-Level Selection for fraud detection on graphs."""

from typing import TYPE_CHECKING, Any

from . import data, metrics, ops
from .config import __version__ as __version__
from .config import show_config
from .meta import MetaReweighter, pseudo_loss, select_meta_set
from .nn import BLSConv, BLSNet, inspect_selection, unwrap_convs, wrap_convs

if TYPE_CHECKING:
    from .detector import BLSDetector as BLSDetector

__all__ = [
    "BLSConv",
    "BLSNet",
    "MetaReweighter",
    "data",
    "inspect_selection",
    "metrics",
    "ops",
    "pseudo_loss",
    "select_meta_set",
    "show_config",
    "unwrap_convs",
    "wrap_convs",
]


def __getattr__(name: str) -> Any:
    # Not in __all__, since `from torch_bls import *` must work without the extra.
    if name != "BLSDetector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .detector import BLSDetector

    return BLSDetector
