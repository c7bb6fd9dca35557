"""Data sets, splits and synthetic graphs."""

from .published import Amazon, YelpChi
from .split import hide_frauds, stratified_split
from .synthetic import synthetic_fraud_graph

__all__ = [
    "Amazon",
    "YelpChi",
    "hide_frauds",
    "stratified_split",
    "synthetic_fraud_graph",
]
