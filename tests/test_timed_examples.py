"""The examples that score a node at its own time."""

import argparse
import runpy
import sys

import pytest
import torch
from helpers import ROOT, activate
from torch.testing import assert_close

from torch_bls.data import synthetic_dgraph


@pytest.fixture(scope="module")
def payments():
    return runpy.run_path(ROOT / "examples/payments.py")


def test_payments_learns_from_a_table(payments, tmp_path, monkeypatch, capsys):
    pl = pytest.importorskip("polars")
    names = "TX_DATETIME", "CUSTOMER_ID", "TERMINAL_ID", "TX_AMOUNT", "TX_FRAUD"
    columns = (column.numpy() for column in payments["synthetic_payments"](30_000))
    pl.DataFrame(dict(zip(names, columns, strict=True))).with_columns(
        pl.from_epoch("TX_DATETIME"), pl.format("card {}", "CUSTOMER_ID")
    ).write_csv(table := tmp_path / "payments.csv")
    flags = ["--table", str(table), "--epochs", "2", "--batch-size", "512"]
    monkeypatch.setattr(sys, "argv", ["payments.py", *flags])
    payments["main"]()
    words = capsys.readouterr().out.splitlines()[-1].replace(";", "").split()
    assert float(words[2]) > float(words[-1]) + 0.1  # the model, and the amount alone


def test_a_payments_score_follows_from_what_was_known_at_its_time(payments):
    rows, delay = payments["synthetic_payments"](4000), 7 * payments["DAY"]
    now, model = rows.time.median(), activate(payments["Net"]())

    def scores(rows):
        seeds = (now - delay < rows.time) & (rows.time <= now)
        loader = payments["make_loader"](payments["make_graph"](rows), seeds, delay)
        return payments["score"](model, loader)[rows.time[seeds].argsort()]

    order = torch.randperm(4000)
    past = type(rows)(*(column[order][rows.time[order] <= now] for column in rows))
    flipped = past._replace(is_fraud=past.is_fraud ^ (past.time >= now - delay))
    assert_close(scores(flipped), scores(rows))
    assert not torch.allclose(
        scores(past._replace(is_fraud=~past.is_fraud)), scores(rows)
    )


def test_a_part_of_the_payments_starts_once_the_earlier_labels_are_in(payments):
    time = torch.randperm(1000) + 1_700_000_000
    train, val, test = (time[mask] for mask in payments["split_by_time"](time, 50))
    assert train.max() + 50 < val.min() < val.max() + 50 < test.min()


def test_the_tgat_like_model_sees_no_later_edge():
    example = runpy.run_path(ROOT / "examples/dgraph.py")
    data = example["prepare"](synthetic_dgraph(3000), "TGAT-like", None)
    [batch] = example["timed_loader"](data, data.train_mask)
    assert batch.num_edges > batch.batch_size
    assert (batch.edge_time <= batch.seed_time[batch.batch[batch.edge_index[1]]]).all()


@pytest.mark.parametrize(("name", "epochs"), [("SAGE", 30), ("TGAT-like", 50)])
def test_the_dgraph_models_learn(name, epochs):
    example = runpy.run_path(ROOT / "examples/dgraph.py")
    data = example["prepare"](synthetic_dgraph(20_000), name, None)
    # Among so few frauds, the graph's own weak signal would be lost in the noise.
    data.x[:, 0] += 4 * (data.y == 1)
    options = argparse.Namespace(hidden=16, rho=None, epochs=epochs)
    *_, test_auc, test_ap = example["train"](data, name, True, 0, options)
    assert test_auc > 0.9
    assert test_ap > 0.15  # A random ranking has 0.013.
