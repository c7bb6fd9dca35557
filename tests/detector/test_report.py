"""The backtest, the verdict and the page."""

import html
import re

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import average_precision_score

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.cli import main
from torch_bls.detector.features.delay import immaturity
from torch_bls.detector.features.order import sort_nodes
from torch_bls.detector.report.backtest import (
    BASELINE,
    DETECTOR,
    Backtest,
    Scored,
    backtest,
)
from torch_bls.detector.report.verdict import judge

DAY = 86400
AGE = (pl.col("time").max() - pl.col("time")).dt.total_days()


@pytest.fixture
def fit(tmp_path, capsys):
    def run(rows, *options):
        rows.write_csv(tmp_path / "rows.csv")
        paths = ["--nodes", f"{tmp_path}/rows.csv", "--out", str(tmp_path)]
        assert main(["fit", *paths, "--link", "card,terminal", *options]) == 0
        page = html.unescape((tmp_path / "report.html").read_text())
        return capsys.readouterr(), page, pl.read_csv(tmp_path / "suspects.csv")

    return run


def first_sentence(page):
    return re.search(r"<p class=\"verdict.*?>(.*?)</p>", page, re.S)[1]


def test_the_page_of_a_good_model(payments, fit, tmp_path):
    rows = payments.with_columns(pl.when(AGE >= 4).then("label"))
    said, page, _ = fit(rows, "--label-delay", "2d", "--budget", "30")
    assert re.match(
        r"The detector works: \d+% of the top 30 a day", first_sentence(page)
    )
    assert first_sentence(page) in said.out
    assert not said.err
    assert page.count("<svg") == 4
    for text in (
        "The split is by time",
        "after 2 days",
        "95% interval",
        "2024-01-01 to",
    ):
        assert text in page
    alerts = pl.read_csv(tmp_path / "scores.csv").filter(alert=1).join(payments, "id")
    assert len(alerts) == 30
    assert all(f"<li>{reason}</li>" in page for reason in alerts["reason_1"])
    terminal, count = (
        alerts["terminal"].value_counts().sort("count", "terminal").row(-1)
    )
    assert f"<h3>terminal {terminal}: {count} alerts</h3>" in page
    # The saved model is the one that all matured labels give.
    data = read_tables(rows, link=["card", "terminal"], label_delay="2d")
    saved = BLSDetector.load(tmp_path).predict_proba(data)
    assert torch.equal(saved, BLSDetector().fit(data).predict_proba())


def test_the_backtest_is_what_a_team_would_have_seen(payments):
    options = {"link": ["terminal"], "label_delay": "2d"}
    data, _ = sort_nodes(read_tables(payments, **options))
    test = backtest(data, 2 * DAY, seed=0)
    start, time = test.time.min(), data.node_time
    assert time[test.fitted].max() + 2 * DAY < start
    assert test.time.max() + 2 * DAY < time.max()
    assert len(test.y) / (time + 2 * DAY < time.max()).sum() == pytest.approx(
        0.2, abs=0.01
    )
    earlier = payments.filter(pl.col("time").dt.epoch("s") < start.item())
    then = BLSDetector().fit(read_tables(earlier, **options))
    assert torch.equal(test.scored[DETECTOR].score, then.predict_proba(data)[test.test])
    assert (
        average_precision_score(test.y, test.scored[BASELINE].score)
        > 3 * test.y.float().mean()
    )


@pytest.mark.parametrize("times", ["times", "copies"])
def test_chance_is_said_first_and_lists_no_suspects(
    payments, fit, tmp_path, capsys, times
):
    rows = payments.with_columns(pl.col("label").shuffle(0))
    if times == "copies":
        rows = pl.concat([rows[:700].drop("id", "time")] * 4)
    _, page, suspects = fit(rows)
    assert first_sentence(page).startswith("The detector is no better than chance")
    assert suspects.is_empty()
    assert pl.read_csv(tmp_path / "scores.csv")["alert"].sum() < 5
    main(f"score {tmp_path} --nodes {tmp_path}/rows.csv --out {tmp_path}/s.csv".split())
    assert capsys.readouterr().err.startswith("The detector is no better than chance")


@pytest.mark.parametrize("delay", ["1d", "20d"])
def test_too_few_frauds_to_tell(payments, fit, delay):
    rows = payments.with_columns(
        pl.when(pl.int_range(pl.len()) % 11 == 0).then("label")
    )
    said, page, suspects = fit(rows, "--label-delay", delay)
    assert first_sentence(page).startswith("It cannot be told")
    assert "held-out AP" not in said.out
    assert suspects.is_empty()


def test_immature_labels_are_named(payments, fit):
    rows = payments.with_columns(pl.col("label") * (AGE >= 15))
    said, page, _ = fit(rows)
    for text in (said.err, page):
        assert re.search(r"look immature: the last 1[45] days .* --label-delay", text)
        assert "assumed to take 10 days" in text
    assert not immaturity(read_tables(rows), 15 * DAY, is_assumed=False)
    assert not immaturity(read_tables(payments), 0, is_assumed=True)


def scored(seed, signal, size=2000):
    rng = np.random.default_rng(seed)
    y = torch.from_numpy(rng.random(size) < 0.04).long()
    scores = {
        name: Scored(
            (strength * y + torch.from_numpy(rng.normal(size=size))).sigmoid(), 0.5
        )
        for name, strength in ((DETECTOR, signal), (BASELINE, 1))
    }
    return Backtest("time", y < 0, y >= 0, y, torch.arange(size) * DAY / 100, scores)


def test_the_interval_covers_and_chance_does_not_pass():
    many = scored(99, 2, 400_000)
    truth = average_precision_score(many.y, many.scored[DETECTOR].score)
    found = [judge(scored(seed, 2), True, None).results[DETECTOR] for seed in range(20)]
    assert sum(low < truth < high for _, (low, high) in found) >= 18
    assert max(high - low for _, (low, high) in found) < 0.4
    assert sum(judge(scored(n, 0), True, None).is_useful for n in range(40)) <= 1


def test_the_budget_counts_each_day():
    test = scored(0, 3)
    top = test.scored[DETECTOR].score.view(20, 100).topk(3).indices
    wanted = test.y.view(20, 100).gather(1, top).double().mean()
    verdict = judge(test, True, 3)
    assert verdict.results[DETECTOR].measures["Precision of the top 3 a day"] == wanted
    assert "better than trees" in verdict.sentence
