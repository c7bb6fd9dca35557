"""The plots of the README and the results pages, drawn from the published tables."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .pages import experiment, number, rows
from .summaries import RATIO

COLORS = "#0072b2", "#d55e00", "#009e73", "#666666"


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    # Text stays text, which keeps the file small, and equal tables give equal files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": path.name}):
        figure.savefig(path, metadata={"Date": None})


def layers(path: Path) -> None:
    """Our speed over the fastest peer's, at a usual width and at our worst."""
    graphs = {
        "YelpChi-21": "YelpChi-21 (real, dense)",
        "random": "random (synthetic, dense)",
        "power law": "power law (synthetic, dense)",
        "DGraph-shaped": "DGraph-shaped (synthetic, sparse)",
    }
    tables = {width: rows("layers", width=width) for width in ("64", "16")}
    convs = {w: list(dict.fromkeys(r["conv"] for r in t)) for w, t in tables.items()}
    figure = Figure((7.5, 4.2), layout="constrained")
    heights = [len(names) for names in convs.values()]
    panels = figure.subplots(2, sharex=True, height_ratios=heights)
    for axes, (width, found) in zip(panels, tables.items(), strict=True):
        for place, (graph, label) in enumerate(graphs.items()):
            own = [row for row in found if row["graph"].startswith(graph)]
            x = [number(row[RATIO]) for row in own]
            y = [convs[width].index(row["conv"]) + 0.14 * (place - 1.5) for row in own]
            axes.plot(x, y, "osD^"[place], ms=5, color=COLORS[place], label=label)
        axes.set_yticks(range(len(convs[width])), convs[width])
        axes.set(xscale="log", ylim=(len(convs[width]) - 0.5, -0.5))
        axes.set_ylabel(f"width {width}", fontweight="bold")
        axes.axvline(1, color="black", linewidth=1)
        axes.grid(alpha=0.25)
    ticks = 0.5, 1, 2, 5, 10, 20, 50
    axes.set_xticks(ticks, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(
        "BLSConv's speed over the fastest peer's, forward and backward, CPU"
    )
    figure.align_ylabels()
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    _save(figure, path)


def selection(path: Path) -> None:
    """Each conv's AP on all edges, and with the learned rho."""
    found, convs = experiment("selection", "in full batches"), ("GCN", "GAT", "SAGE")
    graphs = [name for name in found["GCN"] if name != "mean"]
    figure = Figure((7.5, 2.7), layout="constrained")
    panels = figure.subplots(1, len(convs), sharex=True, sharey=True)
    for axes, conv in zip(panels, convs, strict=True):
        plain = [number(found[conv][graph]) for graph in graphs]
        gains = [number(found[f"{conv}, auto"][graph]) for graph in graphs]
        selected = [ap + gain for ap, gain in zip(plain, gains, strict=True)]
        axes.hlines(graphs, plain, selected, color=COLORS[0])
        axes.plot(plain, graphs, "o", ms=9, mfc="white", c="0.4", label="all edges")
        axes.plot(selected, graphs, "o", ms=5, c=COLORS[0], label='rho="auto"')
        axes.set(title=conv, xlim=(0, 100), xlabel="test AP, %")
        axes.grid(alpha=0.25)
    axes.set_ylim(len(graphs) - 0.5, -0.5)
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    _save(figure, path)
