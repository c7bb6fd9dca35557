"""The parts of the manual that follow from the code, or from a table in a page."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch_geometric.nn import conv as convs

from torch_bls.nn.conv_call import argument_names
from torch_bls.nn.fused.dispatch import FUSED
from torch_bls.nn.graph_layer import ONE_HOP

DOCS = Path(__file__).parent
OUT = DOCS / "generated"


def path_of(cls: type) -> str:
    conv = cls.__new__(cls)  # Several need packages that the verdict does not.
    torch.nn.Module.__init__(conv)
    try:
        argument_names(conv)
    except TypeError:
        return "refused"
    return "fused" if cls in FUSED else "general"


def write_convs() -> None:
    classes = dict.fromkeys(getattr(convs, name) for name in sorted(convs.__all__))
    del classes[convs.MessagePassing]
    groups: dict[str, list[type]] = {"fused": [], "general": [], "refused": []}
    for cls in classes:
        groups[path_of(cls)].append(cls)
    lines = ["| path | convs |", "|---|---|"]
    for path, members in groups.items():
        names = (f"`{c.__name__}`" + "\N{DAGGER}" * (c in ONE_HOP) for c in members)
        lines.append(f"| {path} ({len(members)}) | {', '.join(names)} |")
    (OUT / "convs.txt").write_text("\n".join(lines) + "\n")


def plot_layers() -> None:
    """The speed-ups of the tables of large graphs at width 64 and rho 0.5."""
    speedups: dict[str, dict[str, float]] = {}
    for line in (DOCS / "benchmarks.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if len(cells) == 8 and cells[1] == "64" and "nodes" not in cells[0]:
            graph = cells[0].partition(", 1/")[0]
            speedups.setdefault(graph, {})[cells[2]] = float(cells[6][:-1])
    figure = Figure((7, 3.8), layout="constrained")
    ax = figure.subplots()
    for (graph, row), marker in zip(speedups.items(), "osD^", strict=True):
        ax.plot(list(row.values()), list(row), marker, label=graph)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="times the speed of the fastest peer")
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ax.grid(alpha=0.3)
    ax.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(OUT / "layers.svg")


def generate() -> None:
    OUT.mkdir(exist_ok=True)
    write_convs()
    plot_layers()
