"""Tensors in, tensors out: selection and aggregation over CSR."""

from .select import select_neighbors

__all__ = ["select_neighbors"]
