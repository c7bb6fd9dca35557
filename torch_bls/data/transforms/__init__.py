"""Transforms for missing values, background nodes, direction and time.

Each is called on a ``Data`` object, and leaves that object unchanged.
"""

from .background import BackgroundRelations, FlagBackground, RemoveBackground
from .direction import AddDegrees, AddEdgeTypeCounts, AddReverseEdges
from .missing import FlagMissing, ImputeMissing
from .temporal_split import TemporalSplit
from .time import AddEdgeIntervals, EncodeEdgeTime

__all__ = [
    "AddDegrees",
    "AddEdgeIntervals",
    "AddEdgeTypeCounts",
    "AddReverseEdges",
    "BackgroundRelations",
    "EncodeEdgeTime",
    "FlagBackground",
    "FlagMissing",
    "ImputeMissing",
    "RemoveBackground",
    "TemporalSplit",
]
