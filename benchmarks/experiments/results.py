"""Finished trials, looked up by the rows of studies.py."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torch_bls.nn.rho import LADDER

from .studies import trials_of
from .trial import Trial

Row = dict[str, Any]
Cells = dict[str, np.ndarray]  # for each graph, a value for each seed


class Results:
    def __init__(
        self, results: Mapping[Trial, Mapping[str, Any]], graphs: Sequence[str]
    ) -> None:
        self.results, self.graphs = results, graphs

    def of(self, row: Row, metric: str = "ap") -> Cells:
        """Leaves out the graphs on which the row is not run."""
        trials = {graph: trials_of(graph, row) for graph in self.graphs}
        return {
            graph: np.array([self.results[trial][metric] for trial in seeds])
            for graph, seeds in trials.items()
            if seeds[0] in self.results
        }

    def gain(self, row: Row, over: Row, metric: str = "ap") -> Cells:
        return difference(self.of(row, metric), self.of(over, metric))

    def at_best_rho(self, row: Row, metric: str) -> Cells:
        """Each seed takes the rho with the highest validation AP."""
        val, test = (
            [self.of(row | {"rho": rho}, name) for rho in LADDER]
            for name in ("val_ap", metric)
        )
        return {
            g: np.argmax([v[g] for v in val], axis=0).choose([t[g] for t in test])
            for g in self.graphs
        }


def difference(cells: Cells, other: Cells) -> Cells:
    """Paired: the same seed is the same split."""
    return {graph: cells[graph] - other[graph] for graph in cells}


def mean(cells: Cells) -> float:
    """Each graph counts once."""
    return float(np.mean([values.mean() for values in cells.values()]))
