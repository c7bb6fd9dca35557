"""The neighbours that the network kept and dropped, as a table."""

import polars as pl
import torch
from torch import Tensor

from ..features.featurizer import Inputs
from .model import Model

_COLUMNS = pl.Schema(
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
    model: Model, inputs: Inputs, nodes: Tensor, score: Tensor, y: Tensor
) -> pl.DataFrame:
    prob, parts = model.network.pseudo_labels(inputs), [_COLUMNS.to_frame()]
    for name, channel in zip(
        model.featurizer.layout.names, inputs.channels, strict=True
    ):
        keep, csr = model.network.select(channel, prob).keep, channel.graph.by_target
        assert keep is not None
        _, begin, end, _ = csr.bounds
        sizes = (end - begin)[nodes].long()
        offset = (begin[nodes] - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes)
        entry = offset + torch.arange(len(offset))
        node, neighbor = nodes.repeat_interleave(sizes), csr.col[entry].long()
        affinity = 1 - (prob[node] - prob[neighbor]).abs()
        columns = node, neighbor, keep[entry], affinity, score[neighbor], y[neighbor]
        values: list[object] = [column.numpy() for column in columns]
        values.insert(1, pl.repeat(name, len(node), dtype=pl.String, eager=True))
        parts.append(pl.DataFrame(dict(zip(_COLUMNS, values, strict=True))))
    return pl.concat(parts).sort(
        "node",
        "relation",
        "kept",
        "affinity",
        descending=[False, False, True, True],
        maintain_order=True,
    )
