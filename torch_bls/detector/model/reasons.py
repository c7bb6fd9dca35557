"""The main reasons for a score, from the contributions of the model's features."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

REASONS = 3
_COLUMNS = pl.Schema(
    {"node": pl.Int64, "reason": pl.String, "contribution": pl.Float32}
)


def no_reasons() -> pl.DataFrame:
    return _COLUMNS.to_frame()


def main_reasons(
    nodes: Sequence[int],
    contributions: np.ndarray,
    topics: Sequence[str],
    say: Callable[[int, int], str],
) -> pl.DataFrame:
    """The topics that raise each node's logit most, each in its top feature's words.

    Args:
        nodes: What the rows of ``contributions`` stand for.
        contributions: ``[nodes, features]``, in logits.
        topics: For each feature. Those of one topic share their credit.
        say: Gives the phrase of a feature for a row.
    """
    names, topic = np.unique(topics, return_inverse=True)
    found = []
    for row, (node, parts) in enumerate(zip(nodes, contributions, strict=True)):
        totals = np.bincount(topic, parts, len(names))
        for best in np.argsort(-totals, kind="stable")[:REASONS]:
            if totals[best] > 0:
                feature = int(np.where(topic == best, parts, -np.inf).argmax())
                found.append((node, say(feature, row), float(totals[best])))
    return pl.DataFrame(found, _COLUMNS, orient="row")
