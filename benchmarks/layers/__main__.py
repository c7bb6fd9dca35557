"""Forward and backward of BLSConv, beside the fastest other way to run its conv.

The peers are DGL, torch's CSR product with a cached transpose, and PyG on an
edge_index, a sorted EdgeIndex, a CSR tensor, or compiled. They use every edge.
"""

import argparse
import functools

import torch

from ..shapes import GRAPHS, TITLES, parser
from ..tables import print_header, print_row, times
from ..timing import race, time_once
from . import peers
from .convs import CONVS, Step, Workload, as_edge_index, sorted_graph

# How many [E, F] tensors the most frugal peer holds at once, roughly.
COPIES = {"GATv2": 4, "Transformer": 8, "RGCN": 1, "Cheb": 3, "GEN": 10}
SAMPLE_EDGES = 150_000  # the least in the graph on which the peers are first tried
FORMS = "edge_index", "EdgeIndex", "CSR", "compiled"
# The convs for each width. Width 16 is where BLSConv loses, and 100 is no multiple of
# the vector length.
GRID = {
    16: ["SAGE", "GCN", "GAT"],
    64: ["SAGE", "GCN", "GIN", "GraphConv", "GAT", "GATv2"],
    100: ["GCN"],
    256: ["SAGE"],
}


def fitting_scale(graph: str, conv: str, width: int, gigabytes: float) -> float:
    """The largest of 1, 1/2, 1/4, ... of the edges at which a peer should fit."""
    num_edges, num_nodes = size_of(graph)
    rows = COPIES.get(conv, 0) * (num_edges + num_nodes) + 24 * num_nodes
    scale = 1.0
    while scale * rows * width * 4 > gigabytes * 1e9:
        scale /= 2
    return scale


@functools.cache
def size_of(graph: str) -> tuple[int, int]:
    edge_index, num_nodes = GRAPHS[graph](1)
    return edge_index.size(1), num_nodes


def tried(step: Step) -> float:
    return min(time_once(step) for _ in range(3))


def fastest_peer(
    work: Workload, graph: str, scale: float, args: argparse.Namespace
) -> tuple[str, Step]:
    """Peers that take 2.5 times the best time on a smaller graph are not run on all."""
    makers = {
        f"PyG {form}": functools.partial(peers.pyg, form=form)
        for form in args.forms
        if form != "CSR" or work.name not in ("RGCN", "Cheb")
    }
    if work.name in peers.SUMS and not args.only_pyg:
        makers["torch CSR"] = peers.csr_product
    if args.dgl and work.name in args.dgl.convs:
        makers["DGL"] = args.dgl.step
    if work.edge_index.size(1) >= 2 * SAMPLE_EDGES:
        while size_of(graph)[0] * scale >= 2 * SAMPLE_EDGES:
            scale /= 2
        sample = Workload(
            work.name, sorted_graph(graph, scale), work.x.size(1), args.device
        )
        ms = {name: tried(make(sample)) for name, make in makers.items()}
        makers = {n: makers[n] for n in makers if ms[n] < 2.5 * min(ms.values())}
    steps = {name: make(work) for name, make in makers.items()}
    ms = {name: tried(step) if len(steps) > 1 else 0 for name, step in steps.items()}
    best = min(ms, key=ms.__getitem__)
    return best, steps[best]


def measure(graph: str, name: str, width: int, args: argparse.Namespace) -> None:
    scale = fitting_scale(graph, name, width, args.gigabytes)
    work = Workload(name, sorted_graph(graph, scale), width, args.device)
    best, peer = fastest_peer(work, graph, scale, args)
    edges, half = as_edge_index(work.edge_index, work.num_nodes), work.wrapped(0.5)
    ours = {
        "whole": work.step(work.wrapped(1), edges),
        "half": work.step(half, edges),
        "plain": work.step(half, work.edge_index),
    }
    for step in ours.values():
        step()
    ms = race({"peer": peer, **ours}, args.rounds, warm_up=False, turn=60, summary=min)
    print_row(
        TITLES[graph] + ("" if scale == 1 else f", 1/{round(1 / scale)}"),
        str(width),
        name,
        best,
        ms["peer"],
        *(times(ms["peer"] / ms[key]) for key in ours),
    )


if __name__ == "__main__":
    arguments = parser(__doc__, ["yelpchi", "random", "power", "dgraph"])
    add = arguments.add_argument
    add("--convs", nargs="+", choices=list(CONVS), help="by default, some per width")
    add("--widths", nargs="+", type=int, default=list(GRID))
    add("--dgl", type=peers.DGL, help="a Python that has DGL")
    add("--forms", nargs="+", choices=FORMS, default=FORMS, help="of PyG")
    add("--only-pyg", action="store_true", help="leaves out torch's CSR product")
    add("--gigabytes", type=float, default=3, help="for a peer")
    add("--rounds", type=int, default=3)
    args = arguments.parse_args()
    print(f"DGL {args.dgl.version}" if args.dgl else "Without DGL")
    columns = (
        "fastest peer",
        "its time",
        "rho 1",
        "rho 0.5",
        "rho 0.5, plain edge_index",
    )
    print_header(args.device, ["graph", "width", "conv", *columns])
    for width in args.widths:
        for conv in args.convs or GRID.get(width, GRID[16]):
            torch.compiler.reset()
            for graph in args.graphs:
                measure(graph, conv, width, args)
