"""Forward and backward of BLSConv on a plain edge_index, beside the bare conv.

The bare conv runs in the fastest of its input formats, with its cache on for
GCN. First calls and memory compare edge_index with
edge_index, and include building the graph.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, nn
from torch_geometric.utils import to_torch_csr_tensor

from torch_bls import BLSConv, pseudo_loss

from .shapes import GRAPHS, TITLES, parser
from .tables import print_header, print_row, times
from .timing import peak_megabytes, race, time_once

CONVS: dict[str, Callable[[int], nn.MessagePassing]] = {
    "SAGE": lambda w: nn.SAGEConv(w, w),
    "GCN": lambda w: nn.GCNConv(w, w),
    "GraphConv": lambda w: nn.GraphConv(w, w),
    "GIN": lambda w: nn.GINConv(torch.nn.Linear(w, w)),
    "GAT": lambda w: nn.GATConv(w, w),
    "GATv2": lambda w: nn.GATv2Conv(w, w),
    "Transformer": lambda w: nn.TransformerConv(w, w),
    "RGCN": lambda w: nn.RGCNConv(w, w, num_relations=3),
    "APPNP": lambda w: nn.APPNP(K=3, alpha=0.1),
    "Cheb": lambda w: nn.ChebConv(w, w, K=2),
    "GEN": lambda w: nn.GENConv(w, w),
}
# How many [E, F] tensors the bare conv holds at once, roughly.
COPIES = {"GAT": 5, "GATv2": 7, "Transformer": 8, "GEN": 10}
NEEDS_EDGE_INDEX = ("RGCN", "Cheb")


def fitting_scale(graph: str, conv: str, width: int, gigabytes: float) -> float:
    """The largest of 1, 1/2, 1/4, ... of the edges at which the bare conv fits."""
    edge_index, num_nodes = GRAPHS[graph](1)
    rows = COPIES.get(conv, 3) * (edge_index.size(1) + num_nodes) + 3 * num_nodes
    scale = 1.0
    while scale * rows * width * 4 > gigabytes * 1e9:
        scale /= 2
    return scale


def measure(graph: str, name: str, width: int, device: str, gigabytes: float) -> None:
    scale = fitting_scale(graph, name, width, gigabytes)
    edge_index, num_nodes = GRAPHS[graph](scale)
    torch.manual_seed(0)
    edge_index = edge_index.to(device)
    x = torch.randn(num_nodes, width, device=device, requires_grad=True)
    grad, y = torch.randn_like(x), (x[:, 0] > 1).long()
    conv = CONVS[name](width).to(device)

    def step(layer: torch.nn.Module, edges: Tensor) -> Callable[[], None]:
        extra = [(edges[0] + edges[1]) % 3] if name == "RGCN" else []

        def run() -> None:
            layer(x, edges, *extra).backward(grad)
            x.grad = None

        return run

    def wrapped(rho: float) -> BLSConv:
        layer = BLSConv(conv, rho).to(device)
        layer(x[:9], edge_index[:, :0], *([y[:0]] if name == "RGCN" else []))
        pseudo_loss(layer, y[:9], torch.arange(9)).backward()  # switches selection on
        torch.nn.init.normal_(layer.classifier.weight, std=width**-0.5)
        x.grad = None
        return layer

    half, whole = wrapped(0.5), wrapped(1)
    first, peak = {}, {}
    for key, layer in (("bare", conv), ("ours", half)):
        samples = []
        while sum(samples) < 100 * (1 + (device == "cpu") * 9) and len(samples) < 20:
            run = step(layer, edge_index.clone())
            peak[key] = peak_megabytes(lambda: samples.append(time_once(run)))  # noqa: B023
        first[key] = sorted(samples)[(len(samples) - 1) // 2]

    formats = {"edge_index": edge_index}
    formats["EdgeIndex"] = (
        EdgeIndex(edge_index, sparse_size=(num_nodes,) * 2)
        .sort_by("col")[0]
        .fill_cache_()
    )
    if name not in NEEDS_EDGE_INDEX:
        formats["CSR"] = to_torch_csr_tensor(edge_index.flip(0), size=num_nodes)
    bare, trial = {}, {}
    for key, edges in formats.items():
        layer = copy.deepcopy(conv)
        if name == "GCN":
            layer.cached = True
            layer(x, edges)
        bare[key] = step(layer, edges)
        trial[key] = (
            first["bare"]
            if key == "edge_index" and name != "GCN"
            else time_once(bare[key])
        )
        if trial[key] < 1000:  # Setting up may have been most of it.
            trial[key] = race({key: bare[key]}, rounds=1, warm_up=False)[key]
    best = min(trial, key=trial.__getitem__)

    ours = {"half": step(half, edge_index), "whole": step(whole, edge_index)}
    ours["half"]()
    rounds = 5 if trial[best] < 1000 else 3 if trial[best] < 3000 else 2
    ms = race({"bare": bare[best], **ours}, rounds, warm_up=False)
    print_row(
        TITLES[graph] + ("" if scale == 1 else f", 1/{round(1 / scale)}"),
        name,
        best,
        ms["bare"],
        ms["half"],
        *(times(ms["bare"] / ms[key]) for key in ours),
        times(trial["edge_index"] / ms["half"]),
        times(first["bare"] / first["ours"]),
        f"{peak['ours']:,.0f} / {peak['bare']:,.0f}",
    )


if __name__ == "__main__":
    arguments = parser(__doc__, ["yelpchi", "amazon", "dgraph", "small"])
    arguments.add_argument(
        "--convs", nargs="+", choices=list(CONVS), default=list(CONVS)
    )
    arguments.add_argument("--width", type=int, default=64)
    arguments.add_argument(
        "--gigabytes", type=float, default=16, help="for the bare conv"
    )
    args = arguments.parse_args()
    columns = ["graph", "conv", "bare format", "bare", "ours", "speed-up", "at rho 1"]
    print_header(
        args.device, [*columns, "vs edge_index", "first call", "MB, ours / bare"]
    )
    for graph in args.graphs:
        for conv in args.convs:
            measure(graph, conv, args.width, args.device, args.gigabytes)
