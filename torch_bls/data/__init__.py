"""Data sets, splits, transforms, mini-batches, statistics and synthetic graphs."""

from . import transforms
from .dgraph import DGraph
from .dgraph_synthetic import (
    synthetic_dgraph,
    synthetic_dgraph_arrays,
    write_synthetic_dgraph,
)
from .loader import link_loader, neighbor_loader
from .meta_seeds import add_meta_seeds
from .observations import Observations
from .published import Amazon, YelpChi
from .sampler import CSRSampler
from .split import hide_frauds, stratified_split
from .statistics import observe
from .synthetic import synthetic_fraud_graph

__all__ = [
    "Amazon",
    "CSRSampler",
    "DGraph",
    "Observations",
    "YelpChi",
    "add_meta_seeds",
    "hide_frauds",
    "link_loader",
    "neighbor_loader",
    "observe",
    "stratified_split",
    "synthetic_dgraph",
    "synthetic_dgraph_arrays",
    "synthetic_fraud_graph",
    "transforms",
    "write_synthetic_dgraph",
]
