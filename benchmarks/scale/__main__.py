"""Training, scoring and sampling on the synthetic DGraph, beside PyG.

Each contender runs in a process of its own, back to back, so that its peak memory is
its own. That includes the interpreter and the graph.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torch_bls.data import synthetic_dgraph

from ..tables import print_columns, print_header, print_row, times

FULL_SIZE = 3_700_550
Run = Callable[..., dict[str, float]]


def stored(folder: str, num_nodes: int) -> tuple[Run, int]:
    """Writes a graph with its edges in both directions. Also returns their number."""
    data, path = synthetic_dgraph(num_nodes), Path(folder, f"{num_nodes}.pt")
    edges = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
    kept = {key: data[key] for key in ("x", "y", "train_mask")}
    torch.save(kept | {"edge_index": edges}, path)

    def run(*job: Any, python: str = sys.executable) -> dict[str, float]:
        command = [python, "-m", f"{__package__}.jobs", json.dumps([str(path), *job])]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    return run, edges.size(1)


def against_ours(title: str, kinds: list[str], measure: Run, rounds: int) -> None:
    """Shows each contender's median run. They take turns, to meet the same noise."""
    turns = [{kind: measure(kind) for kind in [*kinds, "BLS"]} for _ in range(rounds)]
    results = {
        kind: sorted((t[kind] for t in turns), key=lambda r: r["seconds"])[rounds // 2]
        for kind in turns[0]
    }
    for kind, found in results.items():
        ratio = found["seconds"] / results["BLS"]["seconds"]
        lead = "" if kind == "BLS" else times(ratio)
        print_row(title, kind, found["seconds"], lead, found["MB"] / 1000)


def sampling(run: Run, python: str) -> None:
    print()
    columns = "pyg-lib, s", "ours, s", "speed-up", "setup, s: pyg-lib", "ours"
    print_columns("batch", "neighbours", *columns)
    for job in ((1024, [10, 10]), (8192, [25, 10, 5])):
        theirs, ours = (
            run("sampling", "pyg-lib", *job, python=python),
            run("sampling", "ours", *job),
        )
        seconds = theirs["seconds"], ours["seconds"]
        lead, setups = times(seconds[0] / seconds[1]), (theirs["setup"], ours["setup"])
        print_row(f"{job[0]:,}", str(job[1]), *seconds, lead, *setups)


def growth(folder: str, num_nodes: int) -> None:
    print()
    memory = "training, bytes per edge", "scoring, bytes per edge"
    print_columns("nodes", "edges", *memory, "scoring, s", "selection, ms", "gathers")
    for size in (num_nodes // 10, num_nodes, num_nodes * 10):
        run, edges = stored(folder, size)
        training, scoring, ms = run("steps"), run("scoring", "BLS"), run("selection")
        per_edge = [1e6 * (r["MB"] - r["imports"]) / edges for r in (training, scoring)]
        gathers = times(ms["select"] / ms["gather"])
        print_row(size, edges, *per_edge, scoring["seconds"], ms["select"], gathers)


def main(folder: str) -> None:
    parts = ["epoch", "scoring", "sampling", "growth"]
    parser = argparse.ArgumentParser("python -m benchmarks.scale", None, __doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--num-nodes", type=int, default=FULL_SIZE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1024, 8192])
    parser.add_argument(
        "--pyg-lib", default=sys.executable, help="a Python that has pyg-lib"
    )
    args = parser.parse_args()

    run, _ = stored(folder, args.num_nodes)
    print_header("cpu", ["job", "model", "seconds", "BLS is faster by", "peak GB"])
    for size in args.batch_sizes if "epoch" in args.parts else ():
        title, kinds = f"epoch, batches of {size:,}", ["PyG", "PyG, trimmed"]
        against_ours(title, kinds, partial(run, "epoch", size), args.rounds)
    if "scoring" in args.parts:
        kinds = ["PyG", "PyG, CSR"]
        against_ours("scoring", kinds, partial(run, "scoring"), args.rounds)
    if "sampling" in args.parts:
        sampling(run, args.pyg_lib)
    if "growth" in args.parts:
        growth(folder, args.num_nodes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
