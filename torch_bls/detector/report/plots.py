"""The report's figures, as inline SVG."""

import io
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve
from torch import Tensor

_COLOURS = ("#1f5fa8", "#c8681a")
_GUIDE = {"color": "#888888", "linewidth": 1.0, "linestyle": ":"}
_MAX_POINTS = 500


def precision_recall(y: Tensor, scores: Mapping[str, Tensor]) -> str:
    axes = _axes("Recall: share of the frauds found", "Precision")
    for (name, score), colour in zip(scores.items(), _COLOURS, strict=False):
        precision, recall, _ = precision_recall_curve(y.numpy(), score.numpy())
        shown = np.unique(np.linspace(0, len(recall) - 1, _MAX_POINTS).astype(int))
        axes.step(recall[shown], precision[shown], where="post", c=colour, label=name)
    axes.plot([0, 1], [float(y.float().mean())] * 2, label="Chance", **_GUIDE)  # type: ignore[arg-type]
    return _svg(axes)


def calibration(y: Tensor, score: Tensor) -> str:
    axes = _axes("Mean score", "Share of frauds, with 95% interval")
    bins = (10 * score).long().clamp(max=9)
    count = bins.bincount()
    mean, rate = (
        (bins.bincount(values.double()) / count)[count > 0].numpy()
        for values in (score, y)
    )
    # Wilson's interval, which stays honest in a bin of three rows.
    pad = 1.96**2 / count[count > 0].numpy()
    centre = (rate + pad / 2) / (1 + pad)
    reach = np.sqrt(pad * rate * (1 - rate) + pad**2 / 4) / (1 + pad)
    axes.vlines(mean, centre - reach, centre + reach, color=_COLOURS[0], alpha=0.4)
    axes.plot(mean, rate, "o", color=_COLOURS[0], label="Detector")
    axes.plot([0, 1], [0, 1], label="Perfect", **_GUIDE)  # type: ignore[arg-type]
    return _svg(axes)


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}):
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=unsigned)
    return text.getvalue()[text.getvalue().index("<svg") :]
