"""BLSConv alone, at rho 0.5: in other types, on one thread, and on a new graph."""

import torch

from ..shapes import TITLES, parser
from ..tables import print_header, print_row, times
from ..timing import peak_megabytes, race, time_once
from .convs import CONVS, Step, Workload, as_edge_index, sorted_graph

SCALES = {"dgraph": 1 / 4}
DTYPES = torch.float32, torch.bfloat16, torch.float16


def on_one_thread(step: Step) -> Step:
    def run() -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        step()
        torch.set_num_threads(before)

    return run


def measure(graph: str, name: str, width: int, device: str) -> None:
    scale, steps = SCALES.get(graph, 1), {}
    for dtype in DTYPES[::-1]:
        work = Workload(name, sorted_graph(graph, scale), width, device, dtype)
        layer = work.wrapped(0.5)
        steps[dtype] = work.step(layer, as_edge_index(work.edge_index, work.num_nodes))
    steps["one"] = on_one_thread(steps[torch.float32])
    ms = race(steps, turn=60, summary=min)

    shuffled = work.edge_index[:, torch.randperm(work.edge_index.size(1))]
    first = min(time_once(work.step(layer, shuffled.clone())) for _ in range(3))
    peak = peak_megabytes(work.step(layer, shuffled))
    title = TITLES[graph] + ("" if scale == 1 else f", 1/{round(1 / scale)}")
    ratios = (times(ms[torch.float32] / ms[key]) for key in (*DTYPES[1:], "one"))
    print_row(title, name, ms[torch.float32], *ratios, first, f"{peak:,.0f}")


if __name__ == "__main__":
    arguments = parser(__doc__, ["yelpchi", "dgraph", "star"])
    arguments.add_argument(
        "--convs", nargs="+", choices=list(CONVS), default=["SAGE", "GAT"]
    )
    arguments.add_argument("--width", type=int, default=64)
    args = arguments.parse_args()
    columns = "float32", "bfloat16", "float16", "one thread", "first call", "its MB"
    print_header(args.device, ["graph", "conv", *columns])
    for graph in args.graphs:
        for conv in args.convs:
            measure(graph, conv, args.width, args.device)
