"""BLSDetector on raw tables, and LightGBM on hand-made aggregates, on the same splits.

Each finished fit is appended to the results file, so a second run continues the first.
"""

import argparse
import functools
import itertools
import statistics
from pathlib import Path

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from torch_bls import BLSDetector, metrics
from torch_bls.data import stratified_split
from torch_bls.detector import read_tables

from . import analyst
from .detector import cell, resume
from .graphs import data_folder
from .tables import print_columns, print_row

AGGREGATES = {
    "bnp_baskets": analyst.baskets,
    "amlsim": analyst.amlsim,
    "yelpchi": analyst.yelpchi,
}
ROWS = {
    "aggregates": "LightGBM on hand-made aggregates",
    "rates": "the same with hand-made fraud rates",
    "detector": "BLSDetector on the raw tables",
}


@functools.cache
def read(name: str) -> Data:
    """The tables as they were published, with nothing but their columns named."""
    folder = data_folder() / "tables" / name
    if name == "bnp_baskets":
        join = [(folder / "products.csv.gz", "basket_id=id")]
        return read_tables(folder / "baskets.csv.gz", join=join, label="fraud_flag")
    if name == "amlsim":
        return read_tables(
            folder / "nodes.csv.gz",
            folder / "transactions.csv.gz",
            id="nodeid",
            label="isFraud",
            src="sourceNodeId",
            dst="targetNodeId",
            ignore=["fraudStep"],  # It gives the label away.
        )
    return read_tables(folder / "reviews.csv", link=["user", "product"], time="none")


def scores(name: str, fit: str, seed: int, data: Data, known: Tensor) -> Tensor:
    """Every model trains on the training labels, and may read ``known`` to score."""
    if fit == "detector":
        detector = BLSDetector(seed, progress=False).fit(data)
        return detector.predict_proba(data.clone().update({"y": known}))
    found = AGGREGATES[name](data_folder() / "tables" / name)
    fitted = scored = found.features
    if fit == "rates":
        fitted, scored = (
            pl.DataFrame([*fitted, *analyst.fraud_rates(found, y.numpy(), seed)])
            for y in (data.y.where(data.train_mask, -1), known)
        )
    parts = data.y.numpy(), data.train_mask.numpy(), data.val_mask.numpy()
    trees = analyst.fit_lightgbm(fitted, *parts, seed)
    return torch.as_tensor(trees.predict(analyst.matrix(scored)[0]))


def measure(name: str, part: str, seed: int, fit: str) -> dict[str, float]:
    data, y = read(name).clone(), read(name).y
    data.train_mask, data.val_mask, test = stratified_split(y, seed=seed)
    data.y, judged = y.masked_fill(test, -1), test if part == "test" else data.val_mask
    score = scores(name, fit, seed, data, data.y.masked_fill(judged, -1))[judged]
    return {
        "AP": metrics.average_precision(y[judged], score),
        "AUC": metrics.auc(y[judged], score),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", choices=AGGREGATES, default=[*AGGREGATES]
    )
    parser.add_argument("--fits", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--results", type=Path, default=Path("results/tables.jsonl"))
    args = parser.parse_args()

    runs = itertools.product(args.tables, [args.part], range(args.seeds), args.fits)
    results = resume(args.results, runs, measure)
    for metric in ("AP", "AUC"):
        print(f"\n{metric} on the {args.part} rows\n")
        print_columns("", *args.tables, "mean")
        for fit in args.fits:
            values = [
                [
                    100 * results[name, args.part, s, fit][metric]
                    for s in range(args.seeds)
                ]
                for name in args.tables
            ]
            mean = statistics.mean(map(statistics.mean, values))
            print_row(ROWS[fit], *map(cell, values), cell([mean]))


if __name__ == "__main__":
    main()
