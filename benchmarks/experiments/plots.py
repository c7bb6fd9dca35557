"""The paper's Figures 2 and 3, and the course of rho."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Results
from .studies import AUTO, BLS, CONVS, HIDDEN, PARTS, SHARES

_METRICS = {"auc": "test AUC", "ap": "test AP"}


def _grid(
    graphs: Sequence[str], rows: Mapping[str, str] = _METRICS
) -> tuple[Figure, list[tuple[Axes, str, str]]]:
    figure = Figure((2.2 * len(graphs) + 0.5, 4.6), layout="constrained")
    axes = figure.subplots(len(rows), len(graphs), sharex=True, squeeze=False)
    panels = []
    for row, (metric, label) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(label)
        panels += [(ax, g, metric) for ax, g in zip(row, graphs, strict=True)]
    for ax, graph in zip(axes[0], graphs, strict=True):
        ax.set_title(graph, fontsize=10)
    return figure, panels


def _save(figure: Figure, path: Path) -> None:
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def hidden_fraud(results: Results, path: Path) -> None:
    figure, panels = _grid(results.graphs)
    percent = [100 * share for share in SHARES]
    for ax, graph, metric in panels:
        for name, row in (("class-balanced loss", {}), ("BLS", BLS)):
            runs = [results.of(row | {"hidden": s}, metric)[graph] for s in SHARES]
            means, spreads = [r.mean() for r in runs], [r.std(ddof=1) for r in runs]
            ax.errorbar(percent, means, spreads, marker="o", ms=3, label=name)
    figure.supxlabel("hidden fraud, %", fontsize=10)
    _save(figure, path)


def ablation(results: Results, path: Path) -> None:
    figure, panels = _grid(results.graphs)
    for ax, graph, metric in panels:
        for number, (name, row) in enumerate(PARTS.items()):
            runs = [results.of(row | labels, metric)[graph] for labels in ({}, HIDDEN)]
            means, spreads = [r.mean() for r in runs], [r.std(ddof=1) for r in runs]
            places = [group + 0.18 * (number - 1.5) for group in (0, 1)]
            ax.errorbar(places, means, spreads, fmt="o", ms=4, label=name)
        ax.set_xticks([0, 1], ["clean", "40% hidden"])
    _save(figure, path)


def rho_over_training(results: Results, path: Path) -> None:
    layers = {"0": "rho of the first layer", "1": "rho of the second layer"}
    figure, panels = _grid(results.graphs, layers)
    for ax, graph, layer in panels:
        for conv, style in zip(CONVS, ("-", ":", "--"), strict=True):
            rhos = results.of({"model": conv} | AUTO, "rhos")[graph]
            ax.plot(rhos[:, :, int(layer)].mean(axis=0), style, label=conv)
        ax.set_ylim(0, 1.05)
    figure.supxlabel("training step", fontsize=10)
    _save(figure, path)
