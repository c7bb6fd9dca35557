"""The connected components and the homophily of a graph."""

import numpy as np
import torch
from torch import Tensor


def connectivity(
    edges: Tensor, y: Tensor, background: Tensor | None
) -> dict[str, float]:
    """Components and homophily, with direction, repeated edges and loops ignored."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    source, target = edges[:, edges[0] != edges[1]].cpu().numpy()
    shape = len(y), len(y)
    directed = coo_array((np.ones(len(source), bool), (source, target)), shape).tocsr()
    adjacency = directed + directed.T  # A sum of bools is their "or".
    found: dict[str, float] = {
        "components": connected_components(adjacency, directed=False)[0]
    }
    is_target = np.ones(len(y), bool)
    if background is not None:
        is_target = ~background.cpu().numpy()
        _, part = connected_components(adjacency[is_target][:, is_target], False)
        sizes = np.bincount(part)
        found["components without background"] = len(sizes)
        found["single nodes without background"] = int((sizes == 1).sum())

    classes = torch.stack([y == 0, y == 1], dim=1).cpu().numpy().astype(np.float64)
    neighbors = adjacency @ classes  # each node's number of neighbours of each class

    def through(middle: np.ndarray) -> float:
        # Counts the paths of two edges without listing them, less those that return.
        counts = neighbors[middle]
        return _homophily(counts.T @ counts - np.diag(counts.sum(axis=0)), classes)

    found["homophily, direct"] = _homophily(classes.T @ neighbors, classes)
    found["homophily through targets"] = through(is_target)
    if background is not None:
        found["homophily through background"] = through(~is_target)
    return found


def _homophily(links: np.ndarray, classes: np.ndarray) -> float:
    """The class-insensitive ratio, from the ``[2, 2]`` counts of links by class."""
    if not (links.any() and classes.any(axis=0).all()):
        return float("nan")
    within = links.diagonal() / links.sum(axis=1).clip(min=1)
    return float((within - classes.sum(axis=0) / classes.sum()).clip(min=0).sum())
