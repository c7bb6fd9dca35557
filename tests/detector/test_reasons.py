import re

import numpy as np
import polars as pl
import pytest
import torch
from torch.testing import assert_close

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.model import graph_reasons
from torch_bls.detector.model.graph_trees import tree_columns
from torch_bls.detector.model.reasons import main_reasons


def test_a_topic_adds_up_and_speaks_through_its_top_feature():
    parts = np.array([[1, 2, 2.5, -1, 0.5, 0.2], [-1, 0, 0, 4, -1, -1]])
    table = main_reasons([7, 9], parts, list("aabcde"), lambda n, row: f"{n} {row}")
    assert table.rows() == [
        (7, "1 0", 3),
        (7, "2 0", 2.5),
        (7, "4 0", 0.5),
        (9, "3 1", 4),
    ]


def test_timed_reasons_name_the_cause(payments):
    data = read_tables(payments, link=["card", "terminal"], label_delay="2d")
    detector = BLSDetector().fit(data)
    nodes = (detector.predict_proba() > 0.7).nonzero().squeeze(1)
    reasons = detector.reasons(nodes)
    assert reasons["node"].unique_counts().to_list() == [3] * len(nodes)
    first = reasons.unique("node", keep="first")
    rows = payments[first["node"]].with_columns(first["reason"])
    large, hit = (
        rows.filter(pl.col("terminal") >= 12),
        rows.filter(pl.col("amount") < 60),
    )
    assert min(len(large), len(hit)) > 20
    assert large["reason"].str.contains("amount").mean() > 0.9
    pattern = pl.format(r"^terminal {}: .*(fraud|benign)", "terminal")
    assert hit.select(pl.col("reason").str.contains(pattern).mean()).item() > 0.9


def test_contributions_add_up_to_the_blended_logit(detector, graph, monkeypatch):
    monkeypatch.setattr(graph_reasons, "_STEPS", 200)
    model, nodes = detector.model, torch.arange(30)
    inputs = model.inputs(graph)
    parts = graph_reasons.contributions(model, inputs, nodes)
    total = sum(part.flatten(1).sum(1) for part in parts)
    x = tree_columns(inputs.rows(nodes[:1])).numpy()
    usual = torch.tensor(
        [
            model.network.logits(*graph_reasons.usual_rows(model)).item(),
            model.trees.booster.predict(x, pred_contrib=True)[0, -1].item(),
        ]
    )
    wanted = (model.logits(inputs, nodes) - usual) @ torch.tensor(model.blend.weights)
    assert_close(total, wanted, atol=0.05, rtol=0)


@pytest.mark.parametrize("cause", ["device", "country"])
def test_reasons_without_times(cause):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(
        {
            "device": [f"D{n}" for n in rng.integers(100, size=1200)],
            "country": rng.choice(["Peru", "Chad", "Fiji", "Laos", "Oman"], 1200),
            "amount": rng.random(1200),
        }
    )
    is_fraud = (
        pl.col("device").str.ends_with("7")
        if cause == "device"
        else pl.col("country") == "Fiji"
    )
    rows = rows.with_columns(label=pl.when(pl.int_range(1200) >= 200).then(is_fraud))
    detector = BLSDetector().fit(read_tables(rows, link=["device"], trust=["country"]))
    reasons = detector.reasons(detector.alerts(budget=10)[0]).unique(
        "node", keep="first"
    )
    assert len(reasons) == 10
    for node, reason, _ in reasons.rows():
        count = rows.filter(device=rows[node, "device"])["label"].count()
        frauds = (
            f"device {rows[node, 'device']}: {count} frauds among {count} labelled rows"
        )
        assert reason == (frauds if cause == "device" else "country Fiji")


def test_a_plain_graph_has_reasons_too(detector):
    reasons = detector.reasons(detector.alerts()[0])["reason"]
    assert all(re.match(r"feature \d|relation [01]: ", reason) for reason in reasons)
    assert reasons.str.contains(r"\d frauds among \d+ labelled").any()
    assert detector.reasons([]).is_empty()
