"""Drawing observations. Only this file needs matplotlib."""

import math
import os
from functools import partial
from pathlib import Path

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError(
        'Figures need matplotlib: in a clone of torch_bls, run pip install ".[plot]"'
    ) from error

from .files import atomic
from .observations import Observations, format_number

_COLORS = {"benign": "#0072b2", "fraud": "#d55e00", "all": "#777777"}
_CLASSES = ("benign", "fraud")
# For each panel of bars, the rows of the table that it shows, and their labels.
_BARS = {
    "Mean degree": {"in-degree": "in", "out-degree": "out"},
    "Cosine similarity to neighbours": {
        "similarity to in-neighbours": "in",
        "similarity to out-neighbours": "out",
    },
    "Background share of neighbours": {
        "background among in-neighbours": "in",
        "background among out-neighbours": "out",
    },
    "Weakly connected components": {
        "components": "whole\ngraph",
        "components without background": "without\nbackground",
        "single nodes without background": "of these,\nsingle nodes",
    },
    "Class-insensitive homophily": {
        "homophily, direct": "direct",
        "homophily through targets": "through a\ntarget",
        "homophily through background": "through\nbackground",
    },
}


def draw(found: Observations, path: str | os.PathLike[str], title: str | None) -> None:
    panels = {}
    for name, labels in _BARS.items():
        rows = {text: found.table[m] for m, text in labels.items() if m in found.table}
        if rows:
            panels[name] = partial(_bars, rows=rows)
    for name, xlabel, curves in [
        ("Share of nodes", "missing values", found.missing),
        ("Mean interval between out-edges", "out-degree", found.intervals),
    ]:
        if curves:
            panels[name] = partial(_curves, curves=curves, xlabel=xlabel)

    # Not through pyplot, which would pick a backend and keep the figure alive.
    num_rows = math.ceil(len(panels) / 4)
    num_columns = math.ceil(len(panels) / num_rows)
    figure = Figure((3.6 * num_columns, 3.2 * num_rows), layout="constrained")
    for number, (name, panel) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(num_rows, num_columns, number)
        panel(axes)
        axes.set_title(name, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    if title:
        figure.suptitle(title)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as part:
        figure.savefig(part, format=path.suffix[1:] or "png", dpi=120)


def _bars(axes: Axes, rows: dict[str, dict[str, float]]) -> None:
    groups = _CLASSES if "fraud" in next(iter(rows.values())) else ("all",)
    width = 0.7 / len(groups)
    for number, group in enumerate(groups):
        shift = (number - (len(groups) - 1) / 2) * width
        values = [row[group] for row in rows.values()]
        places = [place + shift for place in range(len(rows))]
        bars = axes.bar(places, values, width, color=_COLORS[group], label=group)
        axes.bar_label(bars, list(map(format_number, values)), fontsize="small")
    axes.set_xticks(range(len(rows)), list(rows))
    axes.margins(y=0.1)


def _curves(axes: Axes, curves: dict[str, dict[int, float]], xlabel: str) -> None:
    for group in _CLASSES:
        curve = curves[group]
        axes.plot(list(curve), list(curve.values()), ".-", color=_COLORS[group])
    axes.set_xlabel(xlabel)
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
