"""The observations of section 4 of the DGraph paper, for any graph."""

import os
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask, scatter

from ..ops.inputs import as_index
from . import fields
from .connectivity import connectivity
from .observations import Observations
from .transforms.direction import count_edges
from .transforms.time import intervals

_MAX_DEGREE = 10  # of the curve of intervals
_CHUNK = 1 << 20  # feature values that are gathered at a time


def observe(
    data: Data,
    figure: str | os.PathLike[str] | None = None,
    index: Tensor | None = None,
    marker: float | None = -1.0,
    title: str | None = None,
) -> Observations:
    """Measures how frauds, benign nodes and background nodes differ.

    The measures are those of section 4 of the DGraph paper: degrees, similarity to
    neighbours, missing values, intervals between edges, background shares, components
    and homophily. Those that need ``x``, ``edge_time`` or ``background_mask`` are left
    out for a graph without them. Time and memory do not grow with the square of any
    degree, so hubs are no problem.

    Args:
        data: A directed graph with ``[N]`` labels ``y``.
        figure: An image file in which to draw the paper's Figures 2 and 3b-d. This
            needs matplotlib, which the extra ``plot`` installs.
        index: The nodes whose labels may be read, as a mask or indices; by default
            all. Pass the training nodes if what you see will shape a model.
        marker: The value that means missing, besides NaN. ``None`` for NaN alone.
        title: A title for the figure.

    Returns:
        The :class:`Observations`, which print as a table.

    Example:
        >>> from torch_bls.data import observe, synthetic_dgraph
        >>> found = observe(synthetic_dgraph(10_000))
        >>> round(found.table["out-degree"]["benign"], 2)
        1.73
    """
    if figure is not None:  # Without matplotlib, fail before the work.
        from .figures import draw

    data = fields.original_edges(data)
    y = fields.labels(data)
    if (y > 1).any():
        raise ValueError(
            f"'y' holds the label {int(y.max())}. Labels are 0, 1 or negative, and "
            "background nodes go in 'background_mask'."
        )
    if index is not None:
        y = y.where(index_to_mask(as_index("index", index, len(y)), len(y)), -1)
    background = fields.background(data) if "background_mask" in data else None
    groups = {"benign": y == 0, "fraud": y == 1}
    if background is not None:
        groups["background"] = background
    groups["all"] = torch.ones_like(y, dtype=torch.bool)

    found = Observations({"nodes": {g: int(mask.sum()) for g, mask in groups.items()}})
    measures = dict(_node_measures(data, background, marker))
    for name, values in measures.items():
        found.table[name] = {g: _mean(values[mask]) for g, mask in groups.items()}
    for name, value in connectivity(fields.edges(data), y, background).items():
        found.table[name] = {"all": value}

    for group, mask in groups.items():
        if "missing values" in measures:
            counts = measures["missing values"][mask].long().bincount()
            found.missing[group] = dict(enumerate((counts / mask.sum()).tolist()))
        if "out-edge interval" in measures:
            degree, gap = (
                measures[m][mask] for m in ("out-degree", "out-edge interval")
            )
            found.intervals[group] = {
                k: _mean(gap[degree == k]) for k in range(2, _MAX_DEGREE + 1)
            }
    if figure is not None:
        draw(found, figure, title)
    return found


def _mean(values: Tensor) -> float:
    return float(values.double().nanmean())


def _node_measures(
    data: Data, background: Tensor | None, marker: float | None
) -> Iterator[tuple[str, Tensor]]:
    """Each measure for every node, or NaN where a node does not have it."""
    edges, size = fields.edges(data), data.num_nodes
    source, target = edges
    sides = {"in": (target, source), "out": (source, target)}

    def mean_at(nodes: Tensor, values: Tensor) -> Tensor:
        return scatter(values.double(), nodes, 0, size) / nodes.bincount(minlength=size)

    yield from zip(("in-degree", "out-degree"), count_edges(data).t(), strict=True)
    if "x" in data:
        x = fields.matrix(data).detach()
        similarity = _cosine(x.masked_fill(x.isnan(), marker or 0), edges)
        for side, (own, _) in sides.items():
            yield f"similarity to {side}-neighbours", mean_at(own, similarity)
        count = fields.is_missing(x, marker).sum(dim=1, dtype=torch.int32)
        yield "missing values", count
        yield "share without missing values", count == 0
    if "edge_time" in data:
        gaps, nodes = intervals(source, fields.times(data, "edge_time", len(source)))
        yield "out-edge interval", mean_at(nodes, gaps)
    if background is not None:
        for side, (own, other) in sides.items():
            share = mean_at(own, background[other])
            yield f"background among {side}-neighbours", share


def _cosine(x: Tensor, edges: Tensor) -> Tensor:
    unit = F.normalize(x.float(), dim=1)
    parts = edges.split(max(_CHUNK // max(x.size(1), 1), 1), dim=1)
    return torch.cat([(unit[i] * unit[j]).sum(dim=1) for i, j in parts])
