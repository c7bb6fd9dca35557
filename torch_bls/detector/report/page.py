"""One self-contained page on a fitted detector."""

from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ...data.observations import format_number
from ...data.statistics import observe
from ..detector import Scores
from ..features.delay import has_dates
from ..features.featurizer import raw_features
from ..features.labels import known_labels, node_time, training_labels, usable_labels
from ..features.relations import degree, neighbor_sum
from ..model.graph_scores import GraphScores
from ..tables.read import every_column
from ..tables.spans import spell_span, spell_time
from ..tables.summaries import Feature
from . import plots
from .alerts import MAX_ALERTS, group_alerts
from .backtest import DETECTOR, Backtest
from .leaks import LEAK_AUC, single_column_aucs
from .outputs import REASON_COLUMNS, with_reasons
from .verdict import Verdict

ROW_ORDER = "the order of rows"
PRESUMED = (
    "No row is labelled benign, so the unlabelled rows stand in for benign ones. Any "
    "frauds among them count as false alerts, so the true precision is higher."
)
_COLUMNS = 6  # that are shown


def findings(
    scores: Scores, table: pl.DataFrame, test: Backtest, verdict: Verdict, row: Tensor
) -> dict[str, Any]:
    """What the page says.

    Args:
        scores: Those of the saved model.
        table: Its table of scores.
        test: The backtest.
        verdict: What that showed.
        row: Where each node stood in the file.
    """
    data, model = scores.data, scores.model
    y, dates = training_labels(data, model.label_delay or 0)[0], has_dates(data)
    aucs = single_column_aucs(_columns(data, row), y)
    alerts = table.filter(alert=1)
    if not scores.is_open.any():
        top = table.head(MAX_ALERTS).drop(REASON_COLUMNS)
        alerts = with_reasons(top, scores, top["node"].to_torch())
    notes = [PRESUMED] * model.presumes_benign + data.get("notes", "").splitlines()
    return {
        "verdict": verdict,
        "kind": test.kind,
        "delay": spell_span(model.label_delay or 0, dates),
        "parts": list(_parts(data, test, y)),
        "figures": list(_figures(data, test, verdict, model.presumes_benign)),
        "threshold": model.threshold,
        "has_open": bool(scores.is_open.any()),
        "num_alerts": int(table["alert"].sum()),
        "groups": group_alerts(data, alerts),
        "reason_columns": REASON_COLUMNS,
        "notes": notes,
        "aucs": [a for n, a in enumerate(aucs) if n < _COLUMNS or a[0] == ROW_ORDER],
        "leak_auc": LEAK_AUC,
        "leak": _leak(aucs),
    } | _graph(scores, y)


def render(title: str, found: dict[str, Any]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"number": format_number, "count": "{:,}".format}
    pages.filters |= {"share": "{:.1%}".format, "score": "{:.3f}".format}
    return pages.from_string(source).render(title=title, **found)


def _parts(data: Data, test: Backtest, y: Tensor) -> Iterator[list[Any]]:
    """The name, rows, fraud labels and period of each part of the rows."""
    time, is_labelled = node_time(data), (y >= 0) | (known_labels(data) >= 0)
    parts = {
        "Fitted for the test": test.fitted,
        "Gap of the label delay" if time is not None else "Unused": (y >= 0)
        & ~test.fitted
        & ~test.test,
        "Tested": test.test,
        "Labels too young to use": is_labelled & (y < 0),
        "Unlabelled": ~is_labelled,
    }
    for name, rows in parts.items():
        if rows.any():
            ends = [] if time is None else time[rows].aminmax()
            period = " to ".join(spell_time(float(t), has_dates(data)) for t in ends)
            yield [
                name,
                int(rows.sum()),
                int((known_labels(data)[rows] == 1).sum()),
                period,
            ]


def _figures(
    data: Data, test: Backtest, verdict: Verdict, presumes_benign: bool
) -> Iterator[tuple[str, str]]:
    dates, time = has_dates(data), node_time(data)
    if time is not None and test.time is not None:
        y = usable_labels(data, presumes_benign)
        yield "Fraud labels over time", plots.frauds_in_time(test, time, y, dates)
        if verdict.results:
            yield "Average precision over time", plots.accuracy_in_time(test, dates)
    if verdict.results:
        scores = {name: scored.score for name, scored in test.scored.items()}
        yield "Precision against recall", plots.precision_recall(test.y, scores)
        yield (
            "Share of frauds against score",
            plots.calibration(test.y, scores[DETECTOR]),
        )


def _columns(data: Data, row: Tensor) -> Iterator[Feature]:
    if "schema" in data:
        # Frauds do gather at some cards or terminals, which is no leak.
        columns = (f for f in every_column(data) if f.name not in data.schema.entities)
        yield from (each._replace(name=f"column {each.name!r}") for each in columns)
    else:
        x, categorical = raw_features(data)
        for number, column in enumerate(x.t()):
            yield Feature(f"column {number}", column.numpy(), bool(categorical[number]))
    yield Feature(ROW_ORDER, row.numpy())


def _leak(aucs: list[tuple[str, str, float]]) -> str:
    strong = [each for each in aucs if each[2] >= LEAK_AUC]
    found = " or from ".join(f"{name} (AUC {auc:.3f})" for name, _, auc in strong)
    sources = ",".join(dict.fromkeys(source for _, source, _ in strong if source))
    remedy = (
        "If that is filled in after a fraud is found, or numbers the sorted rows, fit "
        f"again with --ignore {sources}."
        if sources
        else "The order itself is never an input."
    )
    return f"Possible leak: the label follows almost from {found}. {remedy}" * bool(
        found
    )


def _graph(scores: Scores, y: Tensor) -> dict[str, Any]:
    """Each relation's mean degree, and the fraud rate next to frauds and to others."""
    if not isinstance(scores, GraphScores):
        return {"relations": [], "ratios": []}
    data, featurizer = scores.data, scores.model.featurizer
    votes, relations = torch.stack([y == 1, y >= 0], dim=1).double(), []
    for name, relation in zip(
        featurizer.layout.names, scores.inputs.relations, strict=True
    ):
        near = neighbor_sum(relation, votes)
        rates = [float(near[y == c, 0].sum() / near[y == c, 1].sum()) for c in (1, 0)]
        relations.append((name, float(degree(relation).double().mean()), *rates))
    ratios = [
        " / ".join(repr(data.schema.features[column]) for column in pair)
        for pair in featurizer.ratios
    ]
    graph = Data(edge_index=data.edge_index, y=y, num_nodes=len(y))
    return {
        "relations": relations,
        "ratios": ratios,
        "observations": observe(graph).table,
    }
