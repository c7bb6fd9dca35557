"""What the search for rho adds to a training run of the experiments.

The same run is timed with ``rho="auto"``, and with each layer's rho set by hand to
the values that the search went through. Needs TORCH_BLS_DATA.
"""

import argparse
import functools

import torch
from torch_geometric.data import Data

from torch_bls import MetaReweighter
from torch_bls.nn.wrap import find_layers

from .experiments.models import make_model
from .experiments.trial import LEARNING_RATE, Trial, prepare
from .graphs import FILES
from .tables import print_header, print_row
from .timing import race

STEPS = 100


def train(name: str, data: Data, course: list[list[float]] | None) -> list[list[float]]:
    torch.manual_seed(0)
    model = make_model(name, data, 32, "auto", random=False)
    layers, reweighter = find_layers(model).values(), MetaReweighter(model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    taken = []
    for step in range(STEPS):
        for layer, rho in zip(layers, course[step] if course else (), strict=False):
            if layer.is_auto or layer.rho != rho:
                layer.rho = rho
        taken.append([layer.rho for layer in layers])
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index, data.edge_type)
        reweighter(logits, data.y, data.train_mask, data.meta).backward()
        optimizer.step()
    return taken


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.auto_rho", None, __doc__)
    graphs = ["YelpChi-21", "Amazon-UPU", "Tolokers", "Reddit"]
    parser.add_argument("--graphs", nargs="+", choices=FILES, default=graphs)
    parser.add_argument("--models", nargs="+", default=["GCN", "SAGE", "GAT"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print_header("cpu", ["graph", *args.models])
    for graph in args.graphs:
        data, cells = prepare(Trial(graph, 0, "")), []
        for name in args.models:
            run = functools.partial(train, name, data)
            course = run(None)
            runs = {
                "auto": functools.partial(run, None),
                "set": functools.partial(run, course),
            }
            times = race(runs, args.rounds, warm_up=False)
            cells.append(f"{times['auto'] / times['set'] - 1:+.0%}")
        print_row(graph, *cells)


if __name__ == "__main__":
    main()
