"""Training, scoring and sampling on large synthetic graphs, beside PyG.

Each peak of memory is that of a process of its own, with the interpreter and the graph.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import scatter

from examples.payments import make_graph, synthetic_payments
from torch_bls.data import synthetic_dgraph

from ..tables import print_columns, print_header, print_row, times
from .sampling import MODES

FULL_SIZE = 3_700_550
Run = Callable[..., dict[str, Any]]


def dgraph(num_nodes: int, timed: bool = False) -> Data:
    """With its edges in both directions. A node's time is that of its latest edge."""
    source = synthetic_dgraph(num_nodes)
    edges = torch.cat([source.edge_index, source.edge_index.flip(0)], dim=1)
    data = Data(source.x, edges, y=source.y, train_mask=source.train_mask)
    if timed:
        data.edge_time = source.edge_time.repeat(2).long()
        data.time = scatter(data.edge_time, edges[1], 0, num_nodes, "max")
    return data


def payments(count: int, edge_times: bool = False) -> HeteroData:
    """Timed transactions, cards and terminals, all with 16 random features."""
    torch.manual_seed(0)
    data = make_graph(synthetic_payments(count))
    for nodes in data.node_stores:
        nodes.x = torch.randn(nodes.num_nodes, 16)
    data["transaction"].train_mask = torch.ones(count, dtype=torch.bool)
    for edges in data.edge_stores if edge_times else ():
        edges.edge_time = data["transaction"].time
    return data


def stored(folder: str, data: Data | HeteroData) -> Run:
    """Writes a graph in place of the last one. The result runs jobs on it."""
    torch.save(data.to_dict(), path := Path(folder, "graph.pt"))

    def run(*job: Any, python: str = sys.executable) -> dict[str, Any]:
        command = [python, "-m", f"{__package__}.jobs", json.dumps([str(path), *job])]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    return run


def training(run: Run, names: list[str], args: argparse.Namespace) -> None:
    for name, size in itertools.product(names, args.batch_sizes):
        kinds = ["PyG", "BLS"] + ["BLS, untrimmed"] * (name in ("GraphSAGE", "GAT"))
        ms = run("step", name, kinds, size, 4 * args.rounds)
        for kind in kinds[1:]:
            title = name + kind.removeprefix("BLS")
            lead = times(ms["PyG"] / ms[kind])
            print_row(title, size, ms["PyG"], ms[kind], lead)


def memory(run: Run, names: list[str], args: argparse.Namespace) -> None:
    for name, size in itertools.product(names, args.batch_sizes):
        peaks = (run("training", name, kind, size, 2**18) for kind in ("PyG", "BLS"))
        print_row(name, size, *(peak["MB"] / 1000 for peak in peaks))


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


def sampling(run: Run, graph: str, python: str) -> None:
    theirs, ours = run("sampling", False, python=python), run("sampling", True)
    for mode in MODES[graph]:
        ms, setups = ((theirs[mode][key], ours[mode][key]) for key in ("ms", "setup"))
        print_row(graph, mode, *ms, times(ms[0] / ms[1]), *setups)


def growth(folder: str, num_nodes: int) -> None:
    print()
    memory = "training, bytes per edge", "scoring, bytes per edge"
    print_columns("nodes", "edges", *memory, "scoring, s", "selection, ms", "gathers")
    for size in (num_nodes // 10, num_nodes, num_nodes * 10):
        data = dgraph(size)
        run, edges = stored(folder, data), data.num_edges
        del data
        training = run("training", "SAGEConv", "BLS", 1024, 50 * 1024)
        scoring, ms = run("scoring", "BLS"), run("selection")
        per_edge = [1e6 * (r["MB"] - r["imports"]) / edges for r in (training, scoring)]
        gathers = times(ms["select"] / ms["gather"])
        print_row(size, edges, *per_edge, scoring["seconds"], ms["select"], gathers)


def main(folder: str) -> None:
    parts = ["step", "memory", "scoring", "sampling", "growth"]
    parser = argparse.ArgumentParser("python -m benchmarks.scale", None, __doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--num-nodes", type=int, default=FULL_SIZE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1024, 8192])
    parser.add_argument(
        "--pyg-lib", default=sys.executable, help="a Python that has pyg-lib"
    )
    args = parser.parse_args()

    size, names = args.num_nodes, ["SAGEConv", "GraphSAGE", "GATConv", "GAT"]
    for part, measure, columns in (
        ("step", training, ["PyG, ms", "BLS, ms", "speed-up"]),
        ("memory", memory, ["PyG, peak GB", "BLS, peak GB"]),
    ):
        if part in args.parts:
            print_header("cpu", ["model", "batch", *columns])
            measure(stored(folder, dgraph(size)), names, args)
            measure(stored(folder, payments(size // 4)), ["typed"], args)
    if "scoring" in args.parts:
        print_header("cpu", ["job", "model", "seconds", "BLS is faster by", "peak GB"])
        kinds, run = ["PyG", "PyG, CSR"], stored(folder, dgraph(size))
        against_ours("scoring", kinds, partial(run, "scoring"), args.rounds)
    if "sampling" in args.parts:
        columns = ["pyg-lib, ms", "ours, ms", "speed-up", "setup, s: pyg-lib", "ours"]
        print_header("cpu", ["graph", "mode", *columns])
        sampling(stored(folder, dgraph(size, True)), "DGraph", args.pyg_lib)
        sampling(stored(folder, payments(size // 4, True)), "payments", args.pyg_lib)
    if "growth" in args.parts:
        growth(folder, args.num_nodes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
