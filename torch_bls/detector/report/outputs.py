"""The CSV files that the command writes."""

from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from ..detector import Scores, suspect_mask
from ..features.labels import known_labels, node_mask
from ..model.calibration import shortlist
from ..model.reasons import REASONS

REASON_COLUMNS = [f"reason_{number + 1}" for number in range(REASONS)]

# Where a spreadsheet may start a cell, then what starts a formula. Apostrophes count
# too, so that ids which differ only in them stay different.
_FORMULA = r"""((?:^|[,;|\t\r\n])[\s"]*)('*[=+\-@])"""
# Quotes guard only a line's first cell against another separator. Numbers may stay.
_FORMULA_IN_WORDS = r"(^|\W)([=+@]|-[\d,.]*(?:e-?\d+)?[^\d,.e :])"


def node_ids(data: Data) -> pl.Series:
    if hasattr(data, "ids"):
        return data.ids
    numbers = data.get("original_id", torch.arange(data.num_nodes))
    return pl.Series(numbers.numpy()).cast(pl.String)


def score_table(scores: Scores, budget: int | None) -> pl.DataFrame:
    """Every node, highest score first, with the reasons for each alert."""
    data, score = scores.data, scores.score
    alerts, _ = shortlist(score, scores.is_open, scores.model.threshold, budget)
    columns = {
        "node": np.arange(len(score)),
        "id": node_ids(data),
        "score": score.numpy(),
        "alert": index_to_mask(alerts, len(score)).to(torch.int8).numpy(),
        "label": pl.Series(known_labels(data).numpy()).replace(-1, None),
    }
    table = with_reasons(pl.DataFrame(columns), scores, alerts)
    if "schema" in data:  # Accounts that only the edges name are no rows.
        table = table.filter(~node_mask(data, "background_mask").numpy())
    return table.sort("score", descending=True, maintain_order=True)


def with_reasons(table: pl.DataFrame, scores: Scores, nodes: Tensor) -> pl.DataFrame:
    reasons = (
        scores.reasons(nodes)
        .group_by("node")
        .agg(
            pl.col("reason").get(number, null_on_oob=True).alias(name)
            for number, name in enumerate(REASON_COLUMNS)
        )
    )
    return table.join(reasons, "node", "left", maintain_order="left")


def suspect_table(scores: Scores) -> pl.DataFrame:
    among, threshold = suspect_mask(scores), scores.model.threshold
    nodes, score = shortlist(scores.score, among, threshold, None)
    ids = node_ids(scores.data)[nodes.numpy()]
    return pl.DataFrame({"id": ids, "score": score.numpy()})


def write_csv(table: pl.DataFrame, path: Path) -> None:
    """What a spreadsheet would run as a formula gets an apostrophe, or quotes."""
    ids, reasons = pl.col("id"), pl.col(pl.String).exclude("id")
    escaped = ids.str.replace_all(_FORMULA, "${1}'${2}")
    table = table.drop("node", strict=False).with_columns(
        pl.when(ids.str.contains(r"^[+-][0-9]+$")).then(ids).otherwise(escaped),
        reasons.str.replace_all(_FORMULA_IN_WORDS, "${1}'${2}"),
    )
    # Any other character may be taken for the separator too, but not inside quotes.
    needs_quotes = table["id"].str.contains(r"\W[=+\-@]").any()
    table.write_csv(path, quote_style="non_numeric" if needs_quotes else "necessary")
