"""The CSV files that the command writes."""

from pathlib import Path

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..features.labels import known_labels, unlabelled
from ..model.calibration import shortlist


def node_ids(data: Data) -> pl.Series:
    if "ids" in data:
        return data.ids
    numbers = data.get("original_id", torch.arange(data.num_nodes))
    return pl.Series(numbers.numpy()).cast(pl.String)


def score_table(
    data: Data, score: Tensor, threshold: float, budget: int | None
) -> pl.DataFrame:
    """Every node, highest score first. Only a node without a label is an alert."""
    alerts, _ = shortlist(score, unlabelled(data), threshold, budget)
    columns = {
        "id": node_ids(data),
        "score": score.numpy(),
        "alert": torch.zeros(len(score), dtype=torch.int8)
        .index_fill(0, alerts, 1)
        .numpy(),
        "label": pl.Series(known_labels(data).numpy()).replace(-1, None),
    }
    return pl.DataFrame(columns).sort("score", descending=True, maintain_order=True)


def suspect_table(data: Data, score: Tensor, threshold: float) -> pl.DataFrame:
    nodes, scores = shortlist(score, known_labels(data) == 0, threshold, None)
    return pl.DataFrame({"id": node_ids(data)[nodes.numpy()], "score": scores.numpy()})


def write_csv(table: pl.DataFrame, path: Path) -> None:
    """An id that a spreadsheet would run as a formula gets a leading apostrophe."""
    ids = pl.col("id")
    runs = ids.str.contains(r"^[=+\-@\t\r]") & ~ids.str.contains(r"^[+-][0-9]+$")
    table.with_columns(id=pl.when(runs).then("'" + ids).otherwise(ids)).write_csv(path)
