"""Layers and models."""

from .bls_conv import BLSConv
from .bls_net import BLSNet
from .inference import GraphLayer, layerwise
from .pseudo_classifier import PseudoClassifier
from .wrap import wrap_convs

__all__ = [
    "BLSConv",
    "BLSNet",
    "GraphLayer",
    "PseudoClassifier",
    "layerwise",
    "wrap_convs",
]
