"""Edges between the rows that share a value."""

import polars as pl
import torch
from torch import Tensor

REACH = 16  # rows to either side


def link_rows(values: pl.Series, order: Tensor) -> Tensor:
    """Links the rows of each value, in both directions. A null links nothing.

    The rows of a value stand in a ring, in the given ``order`` of all rows, and
    each is linked to the next :data:`REACH` on either side. A small group thus
    becomes a clique, and a large one costs no more for each row.
    """
    group = torch.tensor(values.rank("dense").fill_null(0).cast(pl.Int64).to_numpy())
    order = order[group[order] > 0]
    rows = order[group[order].argsort(stable=True)]
    sizes = group[rows].unique_consecutive(return_counts=True)[1]
    size = sizes.repeat_interleave(sizes)
    start = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)

    edges = torch.empty(2, int((size - 1).clamp(max=2 * REACH).sum()), dtype=torch.long)
    place, filled = torch.arange(len(rows)), 0
    for distance in range(1, REACH + 1):
        # Half way round an even ring, both directions reach the same row.
        for step, least in ((distance, 2 * distance), (-distance, 2 * distance + 1)):
            place = place[size[place] >= least]
            other = start[place] + (place - start[place] + step) % size[place]
            edges[:, filled : filled + len(place)] = rows[torch.stack([other, place])]
            filled += len(place)
    return edges
