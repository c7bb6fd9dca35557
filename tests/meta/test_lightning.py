import csv
import runpy

import pytest
import torch
from helpers import ROOT, run_python
from torch.testing import assert_close

from torch_bls.data import synthetic_fraud_graph

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def fit(folder, epochs, resume=None):
    torch.manual_seed(0 if resume is None else 1)
    example = runpy.run_path(ROOT / "examples/lightning_training.py")
    model = example["FraudModel"](synthetic_fraud_graph(1500, degree=12))
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=L.pytorch.loggers.CSVLogger(folder, "", ""),
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    trainer.fit(model, ckpt_path=resume, weights_only=True)
    return model, trainer.checkpoint_callback.best_model_path


def test_a_resumed_run_ends_as_an_uninterrupted_one(tmp_path):
    whole, _ = fit(tmp_path / "whole", 4)
    _, checkpoint = fit(tmp_path / "first", 2)
    resumed, _ = fit(tmp_path / "second", 4, checkpoint)
    assert_close(resumed.state_dict(), whole.state_dict())
    assert_close(resumed.reweighter.suspects(), whole.reweighter.suspects())

    with open(tmp_path / "whole/metrics.csv") as log:
        rows = list(csv.DictReader(log))
    assert len(rows) == 12
    for name, value in whole.reweighter.diagnostics().items():
        assert float(rows[-1][f"bls/{name}"]) == pytest.approx(value.item())


@pytest.mark.toolchain
def test_two_processes_under_lightning(tmp_path):
    options = "--epochs", 2, "--devices", 2, "--folder", tmp_path
    result = run_python(
        "examples/lightning_training.py", *options, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stdout
    callbacks = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]
    [state] = [state for key, state in callbacks.items() if "Reweighter" in key]
    # The first rank has saved what both have seen.
    assert state["mass"].nonzero().equal(synthetic_fraud_graph().train_mask.nonzero())
