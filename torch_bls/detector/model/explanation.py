"""The neighbours that the network kept and dropped, as a table."""

import polars as pl
import torch
from torch import Tensor

from ...nn.inspection import affinity
from ..features.inputs import Inputs
from ..features.relations import degree
from .graph_model import GraphModel

NEIGHBOR_COLUMNS = pl.Schema(
    {
        "node": pl.Int64,
        "relation": pl.String,
        "neighbor": pl.Int64,
        "kept": pl.Boolean,
        "affinity": pl.Float32,
        "score": pl.Float32,
        "label": pl.Int64,
    }
)


def neighbor_table(
    model: GraphModel,
    inputs: Inputs,
    nodes: Tensor,
    prob: Tensor,
    score: Tensor,
    y: Tensor,
) -> pl.DataFrame:
    """One row for each neighbour of ``nodes``, those with the most affinity first."""
    parts = [NEIGHBOR_COLUMNS.to_frame()]
    names = model.featurizer.layout.names
    for name, relation in zip(names, inputs.relations, strict=True):
        rows = relation[nodes.numpy()]
        if not rows.nnz:
            continue
        node = nodes.repeat_interleave(degree(rows))
        neighbor = torch.from_numpy(rows.indices).long()
        kept = model.network.select(rows, prob, nodes)
        nearness = affinity(prob[neighbor, None], prob[node, None])
        columns = node, neighbor, kept, nearness, score[neighbor], y[neighbor]
        values: list[object] = [column.numpy() for column in columns]
        values.insert(1, pl.repeat(name, len(node), dtype=pl.String, eager=True))
        parts.append(pl.DataFrame(dict(zip(NEIGHBOR_COLUMNS, values, strict=True))))
    return sorted_neighbors(parts)


def sorted_neighbors(parts: list[pl.DataFrame]) -> pl.DataFrame:
    order = "relation", "kept", "affinity"
    return pl.concat(parts).sort(
        order, descending=[False, True, True], maintain_order=True
    )
