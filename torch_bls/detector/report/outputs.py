"""The CSV files that the command writes."""

from pathlib import Path

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..features.labels import known_labels, node_mask, unlabelled
from ..model.calibration import shortlist

# Where a spreadsheet may start a cell, then what starts a formula. Apostrophes count
# too, so that ids which differ only in them stay different.
_FORMULA = r"""((?:^|[,;|\t\r\n])[\s"]*)('*[=+\-@])"""


def node_ids(data: Data) -> pl.Series:
    if hasattr(data, "ids"):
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
    table = pl.DataFrame(columns)
    if "schema" in data:  # Accounts that only the edges name are no rows.
        table = table.filter(~node_mask(data, "background_mask").numpy())
    return table.sort("score", descending=True, maintain_order=True)


def suspect_table(data: Data, score: Tensor, threshold: float) -> pl.DataFrame:
    nodes, scores = shortlist(score, known_labels(data) == 0, threshold, None)
    return pl.DataFrame({"id": node_ids(data)[nodes.numpy()], "score": scores.numpy()})


def write_csv(table: pl.DataFrame, path: Path) -> None:
    """What a spreadsheet would run as a formula gets an apostrophe, or quotes."""
    ids = table["id"]
    escaped = ids.str.replace_all(_FORMULA, "${1}'${2}")
    ids = ids.zip_with(ids.str.contains(r"^[+-][0-9]+$"), escaped)
    # Any other character may be taken for the separator too, but not inside quotes.
    needs_quotes = ids.str.contains(r"\W[=+\-@]").any()
    table.with_columns(id=ids).write_csv(
        path, quote_style="non_numeric" if needs_quotes else "necessary"
    )
