"""One self-contained page on a fitted detector."""

from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ... import metrics
from ...data.observations import format_number
from ...data.statistics import observe
from ...ops.aggregate import degree, spread
from ..detector import BLSDetector
from ..features.featurizer import raw_features
from ..features.labels import known_labels, training_split, unlabelled
from ..model.calibration import Blend, f1_threshold, shortlist
from ..model.trees import boost
from . import plots
from .leaks import LEAK_AUC, single_column_aucs
from .outputs import node_ids

DETECTOR, BASELINE, ROW_ORDER = (
    "Detector",
    "Trees without the graph",
    "the order of rows",
)
_ALERTS, _NEIGHBORS, _COLUMNS = 20, 4, 6  # that are shown


def findings(
    detector: BLSDetector, fitted: Data, full: Data, score: Tensor
) -> dict[str, Any]:
    """What the page says.

    Args:
        detector: Fitted on ``fitted``.
        fitted: The graph with its ``test_mask``.
        full: The same graph without masks.
        score: The detector's scores on ``full``.
    """
    y, known = known_labels(full), known_labels(fitted)
    train, val = training_split(fitted, known, detector.seed)
    test = fitted.test_mask & (y >= 0)
    held_out = detector.predict_proba(fitted)
    plain = _trees_without_graph(detector, fitted, known, train, val)
    scores = {DETECTOR: held_out[test], BASELINE: plain[test]}
    thresholds = detector.threshold, f1_threshold(y[val], plain[val])
    parts = {
        "Training": train,
        "Validation": val,
        "Held out": test,
        "Unlabelled": y < 0,
    }
    aucs = single_column_aucs(_columns(full), y)
    has_open = bool(unlabelled(full).any())
    graph, ranking = (full, score) if has_open else (fitted, held_out)
    return {
        "by_time": detector.model.featurizer.timed,
        "threshold": detector.threshold,
        "parts": [(k, int(m.sum()), int((y[m] == 1).sum())) for k, m in parts.items()],
        "metrics": {
            name: _metrics(y[test], scores[name], threshold)
            for name, threshold in zip(scores, thresholds, strict=True)
        },
        "precision_recall": plots.precision_recall(y[test], scores),
        "calibration": plots.calibration(y[test], scores[DETECTOR]),
        "observations": observe(
            Data(edge_index=full.edge_index, y=y, num_nodes=len(y))
        ).table,
        "relations": list(_relations(detector, full, y)),
        "aucs": [a for n, a in enumerate(aucs) if n < _COLUMNS or a[0] == ROW_ORDER],
        "leak_auc": LEAK_AUC,
        "warning": _warning(aucs),
        "has_open": has_open,
        "alerts": list(_alerts(detector, graph, ranking, y)),
    }


def render(title: str, found: dict[str, Any]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"number": format_number, "count": "{:,}".format}
    pages.filters |= {"share": "{:.1%}".format, "score": "{:.3f}".format}
    return pages.from_string(source).render(title=title, **found)


def _trees_without_graph(
    detector: BLSDetector, data: Data, y: Tensor, train: Tensor, val: Tensor
) -> Tensor:
    """The detector's own trees, on each node's own features."""
    x = detector.model.featurizer.features(raw_features(data)[0])
    logits = torch.zeros(len(x), 1)
    if x.size(1):
        trees = boost((x[train], y[train]), (x[val], y[val]), detector.seed)
        logits[:, 0] = torch.as_tensor(trees.predict(x.numpy(), raw_score=True))
    return Blend.fit(logits[val], y[val])(logits)


def _metrics(y: Tensor, score: Tensor, threshold: float) -> dict[str, float]:
    alerted = score >= threshold
    caught = int(y[alerted].sum())
    return {
        "AP": metrics.average_precision(y, score),
        "AUC": metrics.auc(y, score),
        "Precision": caught / max(int(alerted.sum()), 1),
        "Recall": caught / int(y.sum()),
        "Brier score": float((score - y).square().mean()),
    }


def _columns(data: Data) -> dict[str, tuple[Tensor, bool]]:
    x, categorical = raw_features(data)
    names = data.schema.features if "schema" in data else range(x.size(1))
    columns = zip(names, x.t(), categorical.tolist(), strict=True)
    found = {f"column {name!r}": (column, kind) for name, column, kind in columns}
    return found | {ROW_ORDER: (torch.arange(len(x)), False)}


def _warning(aucs: list[tuple[str, float]]) -> str:
    found = [f"{name} (AUC {auc:.3f})" for name, auc in aucs if auc >= LEAK_AUC]
    return (
        f"Possible leak: the label follows almost from {' or from '.join(found)}. If a "
        "column is filled in after a fraud is found, or numbers the sorted rows, fit "
        "again with --ignore. The order itself is never an input."
    ) * bool(found)


def _relations(
    detector: BLSDetector, data: Data, y: Tensor
) -> Iterator[tuple[str, float, float, float]]:
    """Each channel's mean degree, and the fraud rate next to frauds and to others."""
    layout = detector.model.featurizer.layout
    votes = torch.stack([y == 1, y >= 0], dim=1).double()
    for name, channel in zip(layout.names, layout.channels(data), strict=True):
        heard = spread(channel, votes)
        rates = [heard[y == c, 0].sum() / heard[y == c, 1].sum() for c in (1, 0)]
        yield (
            name,
            float(degree(channel).double().mean()),
            float(rates[0]),
            float(rates[1]),
        )


def _alerts(
    detector: BLSDetector, data: Data, score: Tensor, y: Tensor
) -> Iterator[dict[str, Any]]:
    nodes, _ = shortlist(score, unlabelled(data), detector.threshold, _ALERTS)
    ids, table = node_ids(data), detector.explain(nodes, data)
    table = table.with_columns(id=ids[table["neighbor"]]).sort("score", descending=True)
    for node in nodes.tolist():
        own = table.filter(node=node)
        groups = own.sort("relation", ~pl.col("kept"), maintain_order=True).group_by(
            "relation", "kept", maintain_order=True
        )
        yield {
            "id": ids[node],
            "score": float(score[node]),
            "label": int(y[node]),
            "neighbors": own["neighbor"].n_unique(),
            "frauds": own.filter(label=1)["neighbor"].n_unique(),
            "groups": [
                (*key, len(rows), rows.head(_NEIGHBORS).to_dicts())
                for key, rows in groups
            ],
        }
