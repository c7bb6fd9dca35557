"""Layers and models."""

from .bls_conv import BLSConv
from .bls_net import BLSNet
from .pseudo_classifier import PseudoClassifier
from .wrap import wrap_convs

__all__ = ["BLSConv", "BLSNet", "PseudoClassifier", "wrap_convs"]
