"""The paper's experiments and their controls: trains, then writes tables and plots.

Each finished trial is kept in --results, so an interrupted run goes on from there.
Empty that folder after changing the library. The published YelpChi and Amazon are
read from, or downloaded to, folders of those names in TORCH_BLS_DATA.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch
from tqdm import tqdm

from ..graphs import FILES, PUBLISHED, load
from .report import write_report
from .store import path_of, run_and_store
from .studies import STUDIES, all_trials


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experiments", None, __doc__)
    names = [*FILES, *PUBLISHED]
    parser.add_argument("--graphs", nargs="+", choices=names, default=list(FILES))
    parser.add_argument("--pages", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--results", type=Path, default=Path("results/experiments"))
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads())
    args = parser.parse_args()

    paths = {
        trial: path_of(args.results, trial)
        for trial in all_trials(args.graphs, args.pages)
    }
    todo = [trial for trial, path in paths.items() if not path.exists()]
    for graph in dict.fromkeys(trial.graph for trial in todo):
        load(graph)  # once, before several workers would download it
    args.results.mkdir(parents=True, exist_ok=True)
    # glibc would hand each step's memory back to the system, and fault it in again.
    for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
        os.environ.setdefault(name, str(2 * 10**9))
    pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
    try:
        running = [pool.submit(run_and_store, trial, paths[trial]) for trial in todo]
        for finished in tqdm(as_completed(running), total=len(todo), unit="trial"):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)

    results = {trial: json.loads(path.read_text()) for trial, path in paths.items()}
    write_report(results, args.graphs, args.pages, args.out)
    hours = sum(result["seconds"] for result in results.values()) / 3600
    print(f"{len(results)} trials in {hours:.1f} core hours; see {args.out}")


if __name__ == "__main__":
    main()
