"""The experiments' code, on a small synthetic graph. Nothing here is timed."""

import dataclasses
import importlib
import random

import pytest
import torch
from helpers import ROOT

from torch_bls.data import synthetic_fraud_graph


@pytest.fixture
def experiments(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.experiments.{name}")


@pytest.mark.parametrize("options", [{"verified": True}, {"batches": True}])
def test_no_test_label_reaches_a_trial(experiments, monkeypatch, options):
    module, graph = experiments("trial"), synthetic_fraud_graph(600)
    graph.edge_type = torch.zeros(graph.num_edges, dtype=torch.long)
    monkeypatch.setattr(module, "load", lambda _: graph)
    monkeypatch.setattr(module, "BATCH_EPOCHS", 2)
    trial = module.Trial("synthetic", 0, "SAGE_M1", "default", 0.5, hidden=0.4)
    trial, scores = dataclasses.replace(trial, **options), []
    for flip in (False, True):
        data = module.prepare(trial)
        data.y = torch.where(data.test_mask & flip, 1 - data.y, data.y)
        scores.append(module.fit(trial, data)[0])
    assert scores[0].equal(scores[1])


def test_the_report_needs_only_the_trials_that_are_run(experiments, tmp_path):
    graphs, noise = ["YelpChi-21", "Reddit"], random.Random(0)
    metrics = "val_ap", "auc", "ap", "g_mean", "last_ap", "suspects"
    gain = {"default": 3, "oracle": 4}
    level = {seed: noise.uniform(20, 80) for seed in range(5)}
    results = {
        trial: dict.fromkeys(metrics, level[trial.seed] + gain.get(trial.loss, 0))
        for trial in experiments("studies").all_trials(graphs)
    }
    experiments("report").write_report(results, graphs, tmp_path)
    page = (tmp_path / "experiments.md").read_text().replace("\N{NO-BREAK SPACE}", " ")
    assert "recovers 75%" in page
    assert "| default rule | +3.0 ± 0.0 | +3.0 ± 0.0 | +3.0 |" in page  # paired
