"""Data sets, splits and synthetic graphs."""

from .dgraph import DGraph
from .dgraph_synthetic import (
    synthetic_dgraph,
    synthetic_dgraph_arrays,
    write_synthetic_dgraph,
)
from .published import Amazon, YelpChi
from .split import hide_frauds, stratified_split
from .synthetic import synthetic_fraud_graph

__all__ = [
    "Amazon",
    "DGraph",
    "YelpChi",
    "hide_frauds",
    "stratified_split",
    "synthetic_dgraph",
    "synthetic_dgraph_arrays",
    "synthetic_fraud_graph",
    "write_synthetic_dgraph",
]
