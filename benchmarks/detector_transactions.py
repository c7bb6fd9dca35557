"""BLSDetector on timed transactions, and LightGBM on hand-made windows.

Each finished fit is appended to the results file, so a second run continues the first.
"""

import argparse
import datetime
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import polars as pl
import torch
from torch import Tensor
from tqdm import tqdm

from torch_bls import metrics
from torch_bls.detector import read_tables
from torch_bls.detector.features.labels import latest_start
from torch_bls.detector.model.timed_model import TimedModel
from torch_bls.detector.model.timed_scores import TimedScores, first_history
from torch_bls.detector.model.trees import MAX_TRAIN
from torch_bls.detector.tables.spans import DAY

from . import analyst
from .detector import cell, resume
from .graphs import data_folder
from .tables import print_columns, print_row

ROWS = {
    "hand-made": "LightGBM on hand-made windows",
    "more keys": "the same, with the categories as further keys",
    "all": "BLSDetector",
    "streaks": "without pseudo labels",
    "windows": "without recency and streaks too",
}
PROTOCOL = "handbook, its own protocol"
_FIRST_DAY = datetime.datetime(2018, 7, 25, tzinfo=datetime.UTC).timestamp()


class Task(NamedTuple):
    rows: pl.DataFrame  # sorted by time
    keys: list[str]
    categories: list[str]
    spans: list[int]
    delay: int
    has_dates: bool


class Split(NamedTuple):
    train: Tensor
    val: Tensor
    test: Tensor


@functools.cache
def load(name: str) -> Task:
    folder = data_folder() / "tables"
    if name == "s_ffsd":
        rows = pl.read_csv(folder / "s_ffsd/S-FFSD.csv.gz").rename(str.lower)
        rows = rows.rename({"labels": "y"}).with_columns(pl.col("y").replace(2, -1))
        keys, spans = ["source", "target"], [100, 1000, 10_000]
        return Task(rows.sort("time"), keys, ["location", "type"], spans, 5000, False)
    rows = pl.read_parquet(folder / "handbook/transactions.parquet")
    rows.columns = ["id", "time", "customer", "terminal", "amount", "y"]
    rows = rows.with_columns(pl.col("time").dt.epoch("s")).sort("time", "id")
    spans = [days * DAY for days in (1, 7, 30)]
    return Task(rows, ["customer", "terminal"], [], spans, 7 * DAY, True)


def split(name: str, task: Task, part: str) -> Split:
    """Train, validate, wait for the delay, test. For validation, the end is cut off."""
    time, y = task.rows["time"].to_torch().double(), task.rows["y"].to_torch()
    if name == PROTOCOL:
        first = _FIRST_DAY - 21 * DAY * (part == "validation")
        day = ((time - first) // DAY).long()
        known = (day >= 0) & (day < 7)
        # Cards that are known to be compromised would be blocked, and are left out.
        frauds = task.rows.with_columns(day=day.numpy())
        since = pl.col("day").filter(pl.col("y") == 1, pl.col("day") >= 0).min()
        blocked = frauds.select(
            (pl.col("day") >= since.over("customer") + 8).fill_null(False)
        )
        test = (day >= 14) & (day < 21) & ~blocked.to_series().to_torch()
    else:
        end, start = torch.inf, latest_start(time, 0.2)
        if part == "validation":
            end = start - task.delay
            start = latest_start(time[time < end], 0.2)
        known = (y >= 0) & (time + task.delay < start)
        test = (y >= 0) & (time >= start) & (time < end)
    val = known & (time >= latest_start(time[known], 0.2))
    return Split(known & ~val, val, test)


def detector(task: Task, parts: Split, level: str, seed: int) -> Tensor:
    """What ``BLSDetector.fit`` does, on given rows and with a choice of features."""
    rows = task.rows
    if task.has_dates:
        rows = rows.with_columns(pl.from_epoch("time"))
    data = read_tables(rows, label="y", link=task.keys)
    time = data.node_time
    before = time < time[parts.test].min()
    history = first_history(data.subgraph(before), task.delay)
    masks = parts.train[before], parts.val[before]
    quiet = functools.partial(tqdm, disable=True)
    model = TimedModel.fit(history, *masks, task.delay, False, seed, quiet, level)
    return TimedScores(model, history, data).scores(parts.test.nonzero().squeeze(1))


def hand_made(task: Task, parts: Split, keys: list[str], seed: int) -> Tensor:
    """Like the detector, it samples the benign rows, and ends with a fit on all."""
    rows, y = task.rows, task.rows["y"].to_numpy()
    own = [pl.col("amount", *task.categories)]
    if task.has_dates:
        time = pl.from_epoch("time")
        own += [time.dt.hour().alias("hour"), time.dt.weekday().alias("weekday")]
    features = rows.select(*own, *analyst.windows(rows, keys, task.spans, task.delay))
    train, val, test = (mask.numpy() for mask in parts)
    share = MAX_TRAIN / ((train | val) & (y == 0)).sum()
    drawn = (y == 1) | (np.random.default_rng(seed).random(len(y)) < share)
    best = analyst.fit_lightgbm(features, y, train & drawn, val & drawn, seed)
    (x, categories), both = analyst.matrix(features), (train | val) & drawn
    settings = best.params | {"num_iterations": best.best_iteration}
    fitted = lightgbm.Dataset(x[both], y[both], categorical_feature=categories)
    return torch.as_tensor(lightgbm.train(settings, fitted).predict(x[test]))


def measure(name: str, part: str, seed: int, fit: str) -> dict[str, float]:
    task = load("handbook" if name == PROTOCOL else name)
    parts = split(name, task, part)
    if fit == "hand-made":
        score = hand_made(task, parts, task.keys, seed)
    elif fit == "more keys":
        if not task.categories:
            return {}
        score = hand_made(task, parts, task.keys + task.categories, seed)
    else:
        score = detector(task, parts, fit, seed)
    y = task.rows["y"].to_torch()[parts.test]
    found = {"AP": metrics.average_precision(y, score), "AUC": metrics.auc(y, score)}
    return found | {"rows": len(y), "frauds": int(y.sum())}


def main() -> None:
    names = ["handbook", "s_ffsd", PROTOCOL]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--fits", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--results", type=Path, default=Path("results/timed.jsonl"))
    args = parser.parse_args()

    seeds = range(args.seeds)
    runs = itertools.product(args.tables, [args.part], seeds, args.fits)
    results = resume(args.results, runs, measure)
    for metric in ("AP", "AUC"):
        print(f"\n{metric} on the {args.part} rows\n")
        print_columns("", *args.tables)
        for fit in args.fits:
            found = (
                [results[n, args.part, s, fit] for s in seeds] for n in args.tables
            )
            cells = (cell([100 * r[metric] for r in each if r]) for each in found)
            print_row(ROWS[fit], *cells)


if __name__ == "__main__":
    main()
