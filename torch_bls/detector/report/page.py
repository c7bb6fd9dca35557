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
from ..detector import BLSDetector
from ..features.encoder import Encoder
from ..features.featurizer import raw_features
from ..features.inputs import Inputs
from ..features.labels import known_labels, training_split, unlabelled
from ..features.relations import degree, neighbor_sum
from ..model.calibration import Blend, f1_threshold, shortlist
from ..model.explanation import neighbor_table
from ..model.model import MAX_TRAIN, Model, sample
from ..model.trees import boost, tree_logits
from . import plots
from .leaks import LEAK_AUC, single_column_aucs
from .outputs import node_ids

DETECTOR, BASELINE, ROW_ORDER = (
    "Detector",
    "Trees without the graph",
    "the order of rows",
)
PRESUMED = (
    "No row is labelled benign, so the unlabelled rows stand in for benign ones. Any "
    "frauds among them count as false alerts, so the true precision is higher."
)
_ALERTS, _NEIGHBORS, _COLUMNS = 20, 4, 6  # that are shown


def findings(
    detector: BLSDetector,
    fitted: Data,
    full: Data,
    inputs: Inputs,
    score: Tensor,
    row: Tensor,
) -> dict[str, Any]:
    """What the page says.

    Args:
        detector: Fitted on ``fitted``.
        fitted: The graph with its ``test_mask``.
        full: The same graph without masks.
        inputs: The inputs of ``full``.
        score: The detector's scores on ``full``.
        row: Where each node stood in the file.
    """
    model = detector.model
    y, known = model.labels(full), model.labels(fitted)
    train, val = training_split(fitted, known, detector.seed)
    test = fitted.test_mask & (y >= 0)
    labels = model.featurizer.label_features(fitted, known, inputs.relations)
    blind, held_out = inputs._replace(labels=labels), score.clone()
    held_out[test] = model.scores(blind, test.nonzero().squeeze(1))
    plain = _trees_without_graph(fitted, known, train, val, test, detector.seed)
    scores = {DETECTOR: held_out[test], BASELINE: plain[1]}
    thresholds = detector.threshold, f1_threshold(y[val], plain[0])
    parts = {
        "Training": train,
        "Validation": val,
        "Held out": test,
        "Unlabelled": y < 0,
    }
    aucs = single_column_aucs(_columns(full, row), y)
    has_open = bool(unlabelled(full).any())
    shown = (full, inputs, score) if has_open else (fitted, blind, held_out)
    return {
        "by_time": model.featurizer.timed,
        "notes": [PRESUMED] * model.presumes_benign
        + full.get("notes", "").splitlines(),
        "ratios": list(_ratios(model)),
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
        "relations": list(_relations(model, inputs, y)),
        "aucs": [a for n, a in enumerate(aucs) if n < _COLUMNS or a[0] == ROW_ORDER],
        "leak_auc": LEAK_AUC,
        "warning": _warning(aucs),
        "has_open": has_open,
        "alerts": list(_alerts(model, *shown, known_labels(full))),
    }


def render(title: str, found: dict[str, Any]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"number": format_number, "count": "{:,}".format}
    pages.filters |= {"share": "{:.1%}".format, "score": "{:.3f}".format}
    return pages.from_string(source).render(title=title, **found)


def _trees_without_graph(
    data: Data, y: Tensor, train: Tensor, val: Tensor, test: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """The validation and test scores of the detector's trees on own columns alone."""
    x, categorical = raw_features(data)
    if "schema" in data:
        is_own = [name in data.schema.nodes.parsers for name in data.schema.features]
        own = torch.tensor(is_own, dtype=torch.bool)
        x, categorical = x[:, own], categorical[own]
    nodes = sample(train, y, MAX_TRAIN, seed)
    logits = [torch.zeros(int(part.sum()), 1) for part in (val, test)]
    if x.size(1):
        encoder = Encoder.fit(x[nodes], categorical)
        first, *parts = (encoder(x[part]) for part in (nodes, val, test))
        trees = boost((first, y[nodes]), (parts[0], y[val]), seed)
        logits = [tree_logits(trees, part)[:, None] for part in parts]
    blend = Blend.fit(logits[0], y[val])
    return blend(logits[0]), blend(logits[1])


def _ratios(model: Model) -> Iterator[str]:
    for pair in model.featurizer.ratios:
        assert model.schema is not None
        yield " / ".join(repr(model.schema.features[column]) for column in pair)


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


def _columns(data: Data, row: Tensor) -> dict[str, tuple[Tensor, bool]]:
    x, categorical = raw_features(data)
    names = data.schema.features if "schema" in data else range(x.size(1))
    columns = zip(names, x.t(), categorical.tolist(), strict=True)
    found = {f"column {name!r}": (column, kind) for name, column, kind in columns}
    return found | {ROW_ORDER: (row, False)}


def _warning(aucs: list[tuple[str, float]]) -> str:
    found = [f"{name} (AUC {auc:.3f})" for name, auc in aucs if auc >= LEAK_AUC]
    return (
        f"Possible leak: the label follows almost from {' or from '.join(found)}. If a "
        "column is filled in after a fraud is found, or numbers the sorted rows, fit "
        "again with --ignore. The order itself is never an input."
    ) * bool(found)


def _relations(
    model: Model, inputs: Inputs, y: Tensor
) -> Iterator[tuple[str, float, float, float]]:
    """Each relation's mean degree, and the fraud rate next to frauds and to others."""
    votes = torch.stack([y == 1, y >= 0], dim=1).double()
    names = model.featurizer.layout.names
    for name, relation in zip(names, inputs.relations, strict=True):
        near = neighbor_sum(relation, votes)
        rates = [float(near[y == c, 0].sum() / near[y == c, 1].sum()) for c in (1, 0)]
        yield name, float(degree(relation).double().mean()), rates[0], rates[1]


def _alerts(
    model: Model, data: Data, inputs: Inputs, score: Tensor, y: Tensor
) -> Iterator[dict[str, Any]]:
    nodes, _ = shortlist(score, unlabelled(data), model.threshold, _ALERTS)
    ids, prob = node_ids(data), model.network.pseudo_labels(inputs, nodes)
    table = neighbor_table(model, inputs, nodes, prob, score, known_labels(data))
    table = table.with_columns(id=ids[table["neighbor"]])
    table = table.sort("score", descending=True, maintain_order=True)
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
