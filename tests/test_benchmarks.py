"""The experiments' code, on a small synthetic graph. Nothing here is timed."""

import dataclasses
import importlib
import json
import random

import numpy as np
import pytest
import torch
from helpers import ROOT, run_python

from torch_bls.data import synthetic_fraud_graph

METRICS = "val_ap", "auc", "ap", "g_mean", "last_ap", "suspects"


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
    gain = {"default": 3, "oracle": 4}
    level = {seed: noise.uniform(20, 80) for seed in range(5)}
    pages = list(experiments("studies").STUDIES)
    results = {
        trial: dict.fromkeys(
            METRICS,
            level[trial.seed] + gain.get(trial.loss, 0) + 2 * (trial.rho == "auto"),
        )
        | {"rhos": [[1, 1]]}
        for trial in experiments("studies").all_trials(graphs, pages)
    }
    experiments("report").write_report(results, graphs, pages, tmp_path)
    page = (tmp_path / "selection.md").read_text().replace("\N{NO-BREAK SPACE}", " ")
    assert "| GAT_M, auto | +2.0 ± 0.0 | +2.0 ± 0.0 | +2.0 |" in page
    page = (tmp_path / "experiments.md").read_text().replace("\N{NO-BREAK SPACE}", " ")
    assert "recovers 75%" in page
    assert "| default rule | +3.0 ± 0.0 | +3.0 ± 0.0 | +3.0 |" in page  # paired


@pytest.mark.toolchain
def test_the_command_runs_the_trials_that_are_missing(experiments, tmp_path):
    graph = synthetic_fraud_graph(600)
    arrays = {"x": graph.x, "y": graph.y, "edge_index_all": graph.edge_index}
    np.savez(tmp_path / "reddit.npz", **{k: v.numpy() for k, v in arrays.items()})
    trials = experiments("studies").all_trials(["Reddit"], ["experiments"])
    missing, *done = (experiments("store").path_of(tmp_path, t) for t in trials)
    stored = json.dumps(dict.fromkeys([*METRICS, "seconds"], 1.0))
    for path in done:
        path.write_text(stored)
    result = run_python(
        *("-m", "benchmarks.experiments", "--graphs", "Reddit"),
        *("--pages", "experiments"),
        *("--results", tmp_path, "--out", tmp_path),
        TORCH_BLS_DATA=str(tmp_path),
    )
    assert result.returncode == 0, result.stdout
    assert json.loads(missing.read_text())["auc"] > 60
    assert all(path.read_text() == stored for path in done)
