"""The peer to beat on tables: LightGBM on an analyst's hand-made aggregates."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import polars as pl

_FOLDS, _PRIOR, _COMMON = 10, 5, 20


class Aggregates(NamedTuple):
    """``features`` has the nodes' rows. Each of ``keys`` pairs ``row`` and ``key``."""

    features: pl.DataFrame
    keys: list[pl.DataFrame]
    peers: pl.DataFrame | None = None  # a ``row`` and the ``key`` of a row next to it


def _statistics(name: str) -> Iterator[pl.Expr]:
    for statistic in ("sum", "mean", "median", "min", "max", "std"):
        yield getattr(pl.col(name), statistic)().alias(f"{name}_{statistic}")


def baskets(folder: Path) -> Aggregates:
    rows = (
        pl.read_csv(folder / "baskets.csv.gz")
        .select(basket_ID="ID")
        .with_row_index("row")
    )
    lines = pl.read_csv(
        folder / "products.csv.gz", schema_overrides={"goods_code": pl.String}
    )
    lines = lines.join(rows, on="basket_ID", maintain_order="left").with_columns(
        unit_price=pl.col("cash_price") / pl.col("Nbr_of_prod_purchas")
    )
    names = "item", "make", "model", "goods_code"
    counts = [
        (pl.col(name) == value).sum().alias(f"{name}_{number}")
        for name in names[:2]
        for number, value in enumerate(
            lines[name].value_counts(sort=True)[name][:_COMMON]
        )
    ]
    found = lines.group_by("row").agg(
        pl.len(),
        *_statistics("cash_price"),
        *_statistics("unit_price"),
        *_statistics("Nbr_of_prod_purchas"),
        pl.col(names).n_unique().name.suffix("_distinct"),
        pl.col(names).get(pl.col("cash_price").arg_max()).name.suffix("_dearest"),
        *counts,
    )
    keys = [lines.select("row", key=name).unique(maintain_order=True) for name in names]
    return Aggregates(found.sort("row").drop("row"), keys)


def amlsim(folder: Path) -> Aggregates:
    found = pl.read_csv(folder / "nodes.csv.gz").select("init_balance", row="nodeid")
    transfers, peers = pl.read_csv(folder / "transactions.csv.gz"), []
    for side, (own, other) in enumerate(
        itertools.permutations(["sourceNodeId", "targetNodeId"])
    ):
        summary = transfers.group_by(row=own).agg(
            pl.len(),
            pl.col(other, "value", "time").n_unique().name.suffix("_distinct"),
            *_statistics("value"),
            *_statistics("time"),
            span=pl.col("time").max() - pl.col("time").min(),
        )
        summary = summary.select("row", pl.exclude("row").name.suffix(f"_{side}"))
        found = found.join(summary, on="row", how="left", maintain_order="left")
        peers.append(transfers.select(row=own, key=other))
    found = found.with_columns(
        flow=pl.col("value_sum_0") / pl.col("value_sum_1"),
        fan=pl.col("len_0") / pl.col("len_1"),
        drain=pl.col("value_mean_0") / pl.col("init_balance"),
    )
    pairs = pl.concat(peers).filter(pl.col("row") != pl.col("key"))
    return Aggregates(found.drop("row"), [], pairs.unique(maintain_order=True))


def yelpchi(folder: Path) -> Aggregates:
    reviews = pl.read_csv(folder / "reviews.csv", try_parse_dates=True).with_row_index(
        "row"
    )
    reviews = reviews.with_columns(pl.col("date").cast(pl.Int32))
    rating, date = pl.col("rating"), pl.col("date")
    columns = [rating, date]
    for key in ("user", "product"):
        per_key = [
            pl.len(),
            *_statistics("rating"),
            (rating - rating.median()).alias("rating_gap"),
            (rating - rating.mean()).abs().alias("rating_distance"),
            (rating == 5).mean().alias("best"),
            (rating == 1).mean().alias("worst"),
            (date - date.median()).alias("date_gap"),
            (date - date.min()).alias("age"),
            (date.max() - date.min()).alias("span"),
            date.n_unique().alias("days"),
        ]
        columns += [each.over(key).name.suffix(f"_{key}") for each in per_key]
        columns.append(pl.len().over(key, "date").alias(f"same_day_{key}"))
    keys = [reviews.select("row", key=key) for key in ("user", "product")]
    return Aggregates(reviews.select(*columns), keys)


def fraud_rates(found: Aggregates, y: np.ndarray, seed: int) -> pl.DataFrame:
    """Out of fold: the fraud rate of each row's keys, and of the rows next to it."""
    fold = np.random.default_rng(seed).integers(_FOLDS, size=len(y))
    rows = pl.DataFrame(
        {"fold": fold, "fraud": y == 1, "known": y >= 0}
    ).with_row_index("row")
    prior, parts = _PRIOR * y[y >= 0].mean(), []

    def outside(name: str) -> pl.Expr:
        return pl.col(name).sum().over("key") - pl.col(name).sum().over("key", "fold")

    rate = (outside("fraud") + prior) / (outside("known") + _PRIOR)
    for keys in found.keys:
        rates = (
            keys.cast({"row": pl.UInt32}).join(rows, on="row").select("row", rate=rate)
        )
        parts.append(rates.group_by("row").agg(a=pl.mean("rate"), b=pl.max("rate")))
    if found.peers is not None:
        near = found.peers.cast(pl.UInt32).join(rows, left_on="key", right_on="row")
        rate = (pl.sum("fraud") + prior) / (pl.sum("known") + _PRIOR)
        parts.append(near.group_by("row").agg(a=rate, b=pl.sum("fraud")))
    out = rows.select("row")
    for number, part in enumerate(parts):
        part = part.rename({"a": f"a{number}", "b": f"b{number}"})
        out = out.join(part, on="row", how="left", maintain_order="left")
    return out.drop("row")


def windows(
    rows: pl.DataFrame, keys: list[str], spans: list[int], delay: int
) -> Iterator[pl.Series]:
    """For each key and span: the count, the mean amount, this amount over that mean,
    and the fraud rate of the labels that have matured.

    The rows are sorted by their integer ``time``, and have an ``amount`` and a ``y``.
    """
    rows = rows.with_columns(one=1, fraud=pl.col("y") == 1, known=pl.col("y") >= 0)
    for key, span in itertools.product(keys, spans):

        def total(name: str, span: int, key: str = key) -> pl.Expr:
            return pl.col(name).cast(float).rolling_sum_by("time", f"{span}i").over(key)

        mean = total("amount", span) / total("one", span)
        frauds, known = (
            total(name, delay + 1 + span) - total(name, delay + 1)
            for name in ("fraud", "known")
        )
        columns = [total("one", span), mean, pl.col("amount") / mean, frauds / known]
        yield from rows.select(
            each.alias(f"{key} {span} {number}") for number, each in enumerate(columns)
        )


def matrix(features: pl.DataFrame) -> tuple[np.ndarray, list[int]]:
    """Numbers, and the columns that LightGBM is to treat as categories."""
    categories = [n for n, dtype in enumerate(features.dtypes) if dtype == pl.String]
    numbers = features.with_columns(pl.col(pl.String).rank("dense")).cast(pl.Float64)
    return numbers.to_numpy(), categories


def fit_lightgbm(
    features: pl.DataFrame, y: np.ndarray, train: np.ndarray, val: np.ndarray, seed: int
) -> lightgbm.Booster:
    """Validation stops each early, and picks the size of the trees and the weights."""
    (x, categories), models = matrix(features), []
    for leaves, least, balanced in itertools.product((7, 31), (20, 100), (True, False)):
        settings = {
            "objective": "binary",
            "metric": "average_precision",
            "learning_rate": 0.05,
            "num_leaves": leaves,
            "min_data_in_leaf": least,
            "feature_fraction": 0.5,
            "lambda_l2": 5,
            "is_unbalance": balanced,
            "seed": seed,
            "verbosity": -1,
        }
        fitted = lightgbm.Dataset(x[train], y[train], categorical_feature=categories)
        stop = lightgbm.early_stopping(100, verbose=False)
        held_out = fitted.create_valid(x[val], y[val])
        models.append(
            lightgbm.train(settings, fitted, 2000, [held_out], callbacks=[stop])
        )
    return max(
        models, key=lambda model: model.best_score["valid_0"]["average_precision"]
    )
