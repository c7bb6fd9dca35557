"""The report's figures, as inline SVG."""

import io
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve
from torch import Tensor

from ...metrics import average_precision
from .backtest import Backtest

_COLOURS = ("#1f5fa8", "#c8681a")
_GUIDE = {"color": "#888888", "linewidth": 1.0, "linestyle": ":"}
_MAX_POINTS = 500
_PERIODS, _FRAUDS_EACH = 12, 10  # at most so many, with about so many frauds at least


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


def accuracy_in_time(test: Backtest, dates: bool) -> str:
    """The AP in each stretch of the test period."""
    assert test.time is not None
    axes = _time_axes("Average precision", dates)
    periods = _periods(test.time, min(_PERIODS, int(test.y.sum()) // _FRAUDS_EACH + 1))
    periods = [rows for rows in periods if 0 < test.y[rows].sum() < rows.sum()]
    middles = _times([float(test.time[rows].mean()) for rows in periods], dates)
    for (name, (score, _)), colour in zip(test.scored.items(), _COLOURS, strict=True):
        found = [average_precision(test.y[rows], score[rows]) for rows in periods]
        axes.plot(middles, found, "o-", c=colour, markersize=4, label=name)
    rates = [float(test.y[rows].float().mean()) for rows in periods]
    axes.plot(middles, rates, label="Chance", **_GUIDE)  # type: ignore[arg-type]
    axes.set(ylim=(0, 1.02))
    return _svg(axes)


def frauds_in_time(test: Backtest, time: Tensor, y: Tensor, dates: bool) -> str:
    """The share of fraud labels over all rows, and the parts of the backtest."""
    axes = _time_axes("Fraud labels, % of the labelled rows", dates)
    periods = [rows & (y >= 0) for rows in _periods(time, 3 * _PERIODS)]
    middles = _times([float(time[r].mean()) for r in periods if r.any()], dates)
    rates = [100 * float(y[r].float().mean()) for r in periods if r.any()]
    axes.plot(middles, rates, color="#1c2430", linewidth=1.2)
    parts = {"Fitted": test.fitted, "Tested": test.test}
    for (name, rows), colour in zip(
        parts.items(), ("#9aa5b1", _COLOURS[0]), strict=True
    ):
        if rows.any():
            ends = _times([float(time[rows].min()), float(time[rows].max())], dates)
            axes.axvspan(*ends, color=colour, alpha=0.22, linewidth=0, label=name)
    axes.set_xlim(*_times([float(time.min()), float(time.max())], dates))
    axes.set_ylim(bottom=0)
    return _svg(axes)


def _periods(time: Tensor, count: int) -> list[Tensor]:
    share = (time - time.min()) / (time.max() - time.min()).clamp(min=1e-9)
    period = (share * count).long().clamp(max=count - 1)
    return [period == number for number in period.unique()]


def _times(times: list[float], dates: bool) -> np.ndarray:
    return np.array(times).astype("datetime64[s]" if dates else float)


def _time_axes(y: str, dates: bool) -> Axes:
    axes = Figure(figsize=(4.6, 3.2), layout="constrained").subplots()
    if dates:
        locator = AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.set(ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}):
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=unsigned)
    return text.getvalue()[text.getvalue().index("<svg") :]
