"""Layers and models."""

from .bls_conv import BLSConv
from .bls_net import BLSNet
from .graph_layer import GraphLayer
from .inference import layerwise
from .inspection import LayerSelection, SelectionReport, inspect_selection
from .pseudo_classifier import PseudoClassifier
from .wrap import unwrap_convs, wrap_convs

__all__ = [
    "BLSConv",
    "BLSNet",
    "GraphLayer",
    "LayerSelection",
    "PseudoClassifier",
    "SelectionReport",
    "inspect_selection",
    "layerwise",
    "unwrap_convs",
    "wrap_convs",
]
