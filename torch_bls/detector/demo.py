"""Synthetic tables that show the formats. They say nothing about real data."""

import datetime

import numpy as np
import polars as pl

from ..data import synthetic_fraud_graph
from .tables.spans import DAY

LABEL_DELAY_DAYS = 7
_DAYS, _EACH_DAY, _CARDS, _TERMINALS = 91, 500, 600, 400
_START = datetime.datetime(2025, 1, 1)


def transactions(seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Ninety days of card payments, whose last week has no labels yet, and one more.

    Some terminals are compromised for three weeks. Some cards are stolen for ten
    days, in which half of their payments are the thief's larger ones.
    """
    rng, size = np.random.default_rng(seed), _DAYS * _EACH_DAY
    day = np.sort(rng.uniform(0, _DAYS, size))
    card, terminal = (
        rng.integers(_CARDS, size=size),
        rng.integers(_TERMINALS, size=size),
    )

    def is_hit(owner: np.ndarray, share: float, days: int) -> np.ndarray:
        # Most periods begin after the table ends.
        start = rng.uniform(-days, _DAYS / share, owner.max() + 1)[owner]
        return (start <= day) & (day < start + days)

    is_stolen = is_hit(card, 0.25, 10) & (rng.random(size) < 0.5)
    is_fraud = is_stolen | (is_hit(terminal, 0.1, 21) & (rng.random(size) < 0.8))
    usual = rng.lognormal(3.5, 0.6, _CARDS)[card] * np.where(is_stolen, 4, 1)
    rows = pl.DataFrame(
        {
            "id": [f"t{number:05}" for number in range(size)],
            "time": _START
            + pl.Series((day * DAY).astype(int) * 10**6, dtype=pl.Duration),
            "card": [f"c{number:03}" for number in card],
            "terminal": terminal + 1000,
            "amount": (usual * rng.lognormal(0, 0.4, size)).round(2),
            "channel": rng.choice(["chip", "contactless", "online"], size),
            "label": is_fraud.astype(int),
        }
    )
    is_young = pl.Series(day >= _DAYS - 1 - LABEL_DELAY_DAYS)
    rows = rows.with_columns(
        pl.col("time").dt.to_string("%F %T"), rows["label"].set(is_young, None)
    )
    return rows.filter(day < _DAYS - 1), rows.filter(day >= _DAYS - 1).drop("label")


def accounts(seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Nodes and edges, without times."""
    data = synthetic_fraud_graph(num_nodes=3000, num_features=8, degree=12, seed=seed)
    ids = pl.Series("id", [f"{number:05}" for number in range(data.num_nodes)])
    # The graph's test nodes play the accounts that nobody has looked at yet.
    label = pl.Series("label", data.y.masked_fill(data.test_mask, -1).numpy())
    nodes = pl.DataFrame(
        data.x.numpy(), [f"feature_{n}" for n in range(data.x.size(1))]
    )
    source, target = data.edge_index.numpy()
    edges = pl.DataFrame({"src": ids[source], "dst": ids[target]})
    return nodes.select(ids, pl.all(), label.replace(-1, None)), edges
