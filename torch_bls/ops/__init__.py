"""Tensors in, tensors out: selection and aggregation over CSR."""

from .library import show_config
from .select import select_neighbors

__all__ = ["select_neighbors", "show_config"]
