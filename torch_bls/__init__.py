"""Bi-Level Selection for fraud detection on graphs, as a PyTorch Geometric plugin.

:func:`wrap_convs` makes each conv of a model aggregate only the neighbours that
resemble a node, and :class:`MetaReweighter` gives a training loss in which doubtful
labels count less. ``BLSDetector`` goes from tables to alerts without a model of yours.
"""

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
