"""The time and memory of a day's work, on the Handbook's million transactions."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from torch_bls import BLSDetector
from torch_bls.detector import read_tables

from .graphs import data_folder
from .tables import print_header, print_row
from .timing import time_once

NEW = 10_000
_COLUMNS = "--id transaction_id --label tx_fraud --time tx_datetime"
_LINKS = "--link customer_id,terminal_id --label-delay 7d"


def command(words: str, folder: Path) -> tuple[float, float]:
    """Its seconds, and its peak in GB."""
    start, program = time.perf_counter(), [sys.executable, "-m", "torch_bls.detector"]
    process = subprocess.Popen(
        program + words.split(), cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"torch-bls {words} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def main() -> None:
    rows = pl.read_parquet(data_folder() / "tables/handbook/transactions.parquet")
    old, new = rows[:-NEW], rows[-NEW:].drop("TX_FRAUD")
    print_header("cpu", ["job", "seconds", "peak GB"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        old.write_csv(folder / "old.csv")
        new.write_csv(folder / "new.csv")
        fit = f"fit --nodes old.csv {_COLUMNS} {_LINKS} --out model"
        print_row(f"`torch-bls fit`, {len(old):,} rows", *command(fit, folder))
        detector = BLSDetector.load(folder / "model")
        score = "score model --nodes new.csv --out alerts.csv"
        print_row(f"`torch-bls score`, {NEW:,} new rows", *command(score, folder))

    def one_row(number: int) -> float:
        row = new[number : number + 1]
        return time_once(
            lambda: detector.predict_proba(read_tables(row, schema=detector.schema))
        )

    median = statistics.median(map(one_row, range(0, NEW, NEW // 50))) / 1000
    print_row("`read_tables` and `predict_proba`, one new row", median, "")


if __name__ == "__main__":
    main()
