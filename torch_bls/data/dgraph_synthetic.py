"""A synthetic graph with the format and the published statistics of DGraph-Fin.

Nodes are laid out by *rank*: by class, and within a class by how many values they
lack. Drawing a node of some kind is then drawing a number from a range. One
permutation turns ranks into ids, so that no order gives a label away.
"""

import os
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from . import dgraph_file
from .split import stratified_split

# From sections 3 and 4 of Huang et al. (2022). Triples are benign, fraud, background.
_NUM_NODES, _NUM_EDGES = 3_700_550, 4_300_999
_NUM_BENIGN, _NUM_FRAUDS = 1_210_092, 15_509
_NUM_FEATURES, _MOST_MISSING, _LAST_DAY = 17, 14, 821
_OUT_DEGREE = 1.73, 0.75  # The background has the remaining edges.

# Chosen so that the paper's other figures come out.
_COMPLETE = np.array([0.418, 0.190, 0.324])  # the share that lacks no value
_PARTIAL = 0.08  # the share that lacks some, but fewer than most do
_CONTACTS = np.array(  # A row holds the classes that one class's edges lead to.
    [[0.3759, 0.0041, 0.62], [0.669, 0.02, 0.311], [0.22, 0.0034, 0.7766]]
)
_ALIKE = np.array([0.29, 0.055, 0.29])  # edges drawn among equally complete nodes
_LONGEST_SPAN = np.array([800, 400, 800])  # of the days of a node's out-edges

_CHUNK = 1 << 16  # rows of features at a time, which keeps temporaries small


def synthetic_dgraph_arrays(
    num_nodes: int = _NUM_NODES, seed: int = 0
) -> dict[str, np.ndarray]:
    """The NumPy arrays that :func:`write_synthetic_dgraph` writes.

    Args:
        num_nodes: The number of nodes, at least 10. The default is the real graph's.
        seed: The random seed of the graph and of its 70/15/15 split.

    Returns:
        The arrays by their names in DGraph-Fin's file: ``x`` ``[N, 17]``, ``y``
        ``[N]``, ``edge_index`` ``[E, 2]``, ``edge_type`` and ``edge_timestamp``
        ``[E]``, and the node ids ``train_mask``, ``valid_mask`` and ``test_mask``.

    Example:
        >>> from torch_bls.data import synthetic_dgraph_arrays
        >>> synthetic_dgraph_arrays(1000)["edge_index"].shape
        (1162, 2)
    """
    if num_nodes < 10:
        raise ValueError(f"'num_nodes' must be at least 10 (got {num_nodes})")
    rng = np.random.default_rng(seed)
    scale = num_nodes / _NUM_NODES
    targets = [round(_NUM_BENIGN * scale), max(1, round(_NUM_FRAUDS * scale))]
    sizes = np.array([*targets, num_nodes - sum(targets)])
    ids = rng.permutation(num_nodes)

    y = np.empty(num_nodes, np.int64)
    y[ids] = np.repeat(np.arange(3), sizes)
    num_missing = np.empty(num_nodes, np.int8)
    num_missing[ids] = np.concatenate([*map(_count_missing, sizes, _COMPLETE)])

    edges = _draw_edges(sizes, round(_NUM_EDGES * scale), rng)
    edges = ids[edges[rng.permutation(len(edges))]]
    masks = stratified_split(torch.from_numpy(np.where(y < 2, y, -1)), 0.7, 0.15, seed)
    arrays = {
        "edge_index": edges,
        "edge_type": rng.integers(1, 12, len(edges)),
        "edge_timestamp": _draw_days(y, edges[:, 0], rng),
        "x": _draw_features(y == 1, num_missing, rng),
        # The real file has two kinds of background nodes, labelled 2 and 3.
        "y": y + ((y == 2) & (rng.random(num_nodes) < 1 / 3)),
    }
    for key, mask in zip(dgraph_file.MASKS, masks, strict=True):
        arrays[key] = np.flatnonzero(mask.numpy())
    return arrays


def synthetic_dgraph(num_nodes: int = _NUM_NODES, seed: int = 0) -> Data:
    """The synthetic graph of :func:`write_synthetic_dgraph`, without a file.

    Args:
        num_nodes: The number of nodes, at least 10. The default is the real graph's.
        seed: The random seed of the graph and of its 70/15/15 split.

    Returns:
        A graph with the attributes of :class:`DGraph`.

    Example:
        >>> from torch_bls.data import synthetic_dgraph
        >>> data = synthetic_dgraph(1000)
        >>> data.x.shape, data.edge_index.shape
        (torch.Size([1000, 17]), torch.Size([2, 1162]))
    """
    return dgraph_file.to_data(synthetic_dgraph_arrays(num_nodes, seed))


def write_synthetic_dgraph(
    path: str | os.PathLike[str], num_nodes: int = _NUM_NODES, seed: int = 0
) -> None:
    """Writes a synthetic graph in the format of DGraph-Fin.

    The graph follows the DGraph paper's class sizes, degrees, missing values, neighbour
    similarity and background shares, and its frauds add contacts in quicker
    succession. Everything else is invented. Use it to measure time and memory: it says
    nothing about accuracy on the real graph.

    Args:
        path: A ``.zip`` or ``.npz`` file. ``DGraph(root)`` reads
            ``root/raw/DGraphFin.zip``.
        num_nodes: The number of nodes, at least 10. The default is the real graph's.
        seed: The random seed of the graph and of its 70/15/15 split.

    Raises:
        FileExistsError: If ``path`` exists and is not a synthetic file.

    Example:
        >>> from torch_bls.data import DGraph, write_synthetic_dgraph
        >>> write_synthetic_dgraph("data/synthetic/raw/DGraphFin.zip", num_nodes=1000)
        >>> DGraph("data/synthetic")[0].num_nodes
        1000
    """
    path = Path(path).expanduser()
    if path.suffix not in (".zip", ".npz"):
        raise ValueError(f"'path' must end in .zip or .npz (got {path})")
    if path.exists() and not dgraph_file.is_synthetic(path):
        raise FileExistsError(f"{path} exists and is not synthetic; it is left alone")
    dgraph_file.write_synthetic(path, synthetic_dgraph_arrays(num_nodes, seed))


def _count_missing(size: int, complete: float) -> np.ndarray:
    beyond = (np.arange(size) + 0.5) / size - complete
    counts = np.ceil(beyond / _PARTIAL * (_MOST_MISSING - 1))
    return counts.clip(0, _MOST_MISSING).astype(np.int8)


def _draw_edges(
    sizes: np.ndarray, num_edges: int, rng: np.random.Generator
) -> np.ndarray:
    """``[E, 2]`` ranks."""
    counts = (sizes[:2] * _OUT_DEGREE).round().astype(int).tolist()
    starts, parts = sizes.cumsum() - sizes, []
    for own, count in enumerate([*counts, num_edges - sum(counts)]):
        # A place is a node's position within its class, from 0 to 1.
        place, other_place = rng.random((2, count))
        other = rng.choice(3, count, p=_CONTACTS[own])
        cut = _COMPLETE[other]
        alike = np.where(
            place < _COMPLETE[own], other_place * cut, cut + other_place * (1 - cut)
        )
        other_place = np.where(rng.random(count) < _ALIKE[own], alike, other_place)
        source = starts[own] + (place * sizes[own]).astype(np.int64)
        target = starts[other] + (other_place * sizes[other]).astype(np.int64)
        target += source == target  # no self loops
        parts.append(np.stack([source, target % sizes.sum()], axis=1))
    return np.concatenate(parts)


def _draw_days(
    y: np.ndarray, source: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    span = _LONGEST_SPAN[y] * rng.random(len(y))
    first = (_LAST_DAY - span) * rng.random(len(y))
    return 1 + (first[source] + span[source] * rng.random(len(source))).astype(np.int64)


def _draw_features(
    is_fraud: np.ndarray, num_missing: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    x, columns = np.empty((len(is_fraud), _NUM_FEATURES)), np.arange(_NUM_FEATURES)
    for start in range(0, len(x), _CHUNK):
        rows = slice(start, start + _CHUNK)
        z = rng.standard_normal(x[rows].shape, np.float32)
        # A factor that all columns share gives an imputer something to learn.
        z += rng.standard_normal((len(z), 1), np.float32)
        z[is_fraud[rows]] += 0.4 * (-1) ** columns
        values = np.exp(0.5 * z - 1)  # positive, so that -1 means only "missing"
        lacking = columns >= _NUM_FEATURES - num_missing[rows, None]
        x[rows] = np.where(lacking, -1, values)
    return x
