"""A day's work with the command: new rows, reviews, drift, and the history file."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.cli import main
from torch_bls.detector.report.staging import locked

OLD = 2400


@pytest.fixture(scope="module")
def fitted(payments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("daily")
    payments[:OLD].write_csv(folder / "old.csv")
    options = f"--link card,terminal --label-delay 2d --out {folder}/model"
    assert main(f"fit --nodes {folder}/old.csv {options}".split()) == 0
    return folder / "model"


@pytest.fixture
def model(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "model")


@pytest.fixture
def score(model, tmp_path):
    def run(rows, *options):
        rows.write_csv(tmp_path / "new.csv")
        paths = ["--nodes", f"{tmp_path}/new.csv", "--out", f"{tmp_path}/out.csv"]
        assert main(["score", str(model), *paths, *map(str, options)]) == 0
        return pl.read_csv(tmp_path / "out.csv")

    return run


def test_new_rows_score_as_they_do_beside_the_old(payments, model, score, capsys):
    detector = BLSDetector.load(model)
    data = read_tables(payments, schema=detector.schema)
    wanted = dict(zip(data.ids, detector.predict_proba(data).tolist(), strict=True))
    for day in (payments[OLD:2700], payments[2700:]):
        found = score(day).sort("id")
        assert found["id"].to_list() == sorted(day["id"])
        assert found["score"].to_list() == pytest.approx(
            [wanted[i] for i in found["id"]]
        )
    assert not capsys.readouterr().err


@pytest.mark.parametrize("label", ["absent", None, 0])
def test_alerts_go_to_the_new_rows(payments, score, label):
    new = payments[OLD:2550].with_columns(label=pl.lit(label))
    new = new.drop("label") if label == "absent" else new
    found = score(new)
    alerts = payments.filter(pl.col("id").is_in(found.filter(alert=1)["id"].implode()))
    assert len(alerts) >= 8
    assert alerts["label"].mean() > 0.6
    assert score(new).equals(found)  # Running a day again changes nothing.


def test_the_budget_passes_over_reviewed_rows(payments, score):
    score(payments[OLD:2700].drop("label"))
    both = pl.concat(
        [payments[OLD:2700], payments[2700:].with_columns(label=0)],
        how="vertical_relaxed",
    )
    found = score(both, "--budget", 25)
    new = found.filter(pl.col("id").is_in(payments[2700:]["id"].implode()))
    assert found.filter(alert=1).equals(new[:25])
    assert score(payments[OLD:2700], "--budget", 25)["alert"].sum() == 0


def test_a_review_replaces_the_stored_row(payments, score, capsys):
    def later_scores():
        rows = payments[OLD:].filter(terminal=30).drop("label")
        return score(rows, "--read-only")["score"].mean()

    before = later_scores()
    reviewed = payments[1900:OLD].filter(terminal=30)
    score(reviewed.with_columns(label=1))
    assert f"0 rows added, {len(reviewed)} replaced" in capsys.readouterr().out
    score(reviewed.drop("label"))  # Without the column, the labels stay.
    assert later_scores() > before + 0.3
    score(reviewed)
    assert later_scores() == before


def test_a_stored_id_at_another_time_is_a_new_row(payments, score, capsys):
    again = payments[OLD:2700].drop("label").with_columns(payments["id"][:300])
    assert score(again, "--budget", 5)["alert"].sum() == 5
    assert (
        "300 rows replace stored rows that had other times" in capsys.readouterr().err
    )


def test_read_only_leaves_the_history(payments, model, score):
    before = (model / "model.history.npz").read_bytes()
    score(payments[OLD:], "--read-only")
    assert (model / "model.history.npz").read_bytes() == before


def test_two_runs_do_not_write_one_history(model, capsys):
    with locked(model, ["model.npz"]):
        assert main(f"score {model} --nodes new.csv --out {model}/s.csv".split()) == 1
    assert "Another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "messages"),
    [
        (pl.col("amount") * 100, ["'amount' has drifted far", "alert rate is far"]),
        (pl.lit(None, float).alias("amount"), ["'amount' is missing in 100%"]),
        (pl.col("terminal") + 500, ["Most values of 'terminal' are unseen"]),
    ],
)
def test_drift_is_said(payments, score, capsys, change, messages):
    score(payments[OLD:].drop("label").with_columns(change))
    said = capsys.readouterr().err
    assert [message for message in messages if message in said] == messages


def test_without_its_history_a_model_says_so(payments, model, score, capsys):
    (model / "model.history.npz").unlink()
    found = score(payments[:OLD])
    assert "No history is stored" in capsys.readouterr().err
    assert found.equals(pl.read_csv(model / "scores.csv"))


def test_a_fit_without_times_removes_the_history(payments, model, tmp_path):
    payments[:600].drop("time").write_csv(tmp_path / "plain.csv")
    assert main(f"fit --nodes {tmp_path}/plain.csv --out {model}".split()) == 0
    assert not (model / "model.history.npz").exists()
    detector = BLSDetector.load(model)
    with pytest.raises(ValueError, match=r"Only a detector .* with times"):
        detector.update(read_tables(tmp_path / "plain.csv", schema=detector.schema))


def edit_header(change):
    def edit(stored):
        header = json.loads(stored.tobytes())
        change(header)
        return np.frombuffer(json.dumps(header).encode(), np.uint8)

    return "header", edit


@pytest.mark.parametrize(
    ("name", "entry", "change"),
    [
        ("model.history", "rows/1", lambda a: a * np.nan),
        ("model.history", "rows/2", lambda a: a + 5),
        ("model.history", "rows/4", lambda a: a[1:]),
        ("model.history", "rows/0", lambda a: a.astype(float)),
        ("model.history", *edit_header(lambda h: h["columns"]["rows"].pop())),
        ("model", "pseudo/0", lambda a: a[:500]),
        ("model", *edit_header(lambda h: h["pseudo_ends"].reverse())),
        ("model", *edit_header(lambda h: h["past"]["relations"].pop())),
        ("model", *edit_header(lambda h: h["past"]["relations"][0].update(ours="a"))),
        ("model", *edit_header(lambda h: h["past"].update(delay=-1))),
        ("model", *edit_header(lambda h: h.update(schema=None))),
    ],
)
def test_a_damaged_file(model, name, entry, change):
    arrays = dict(np.load(path := model / f"{name}.npz"))
    np.savez(path, **arrays | {entry: change(arrays[entry])})
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        BLSDetector.load(model)


def test_explain_lists_the_latest_linked_rows(payments, fitted):
    detector = BLSDetector.load(fitted)
    data = read_tables(payments, schema=detector.schema)
    table, row = detector.explain(2001, data), payments.row(2001, named=True)
    same = payments.with_row_index().filter(
        pl.col("time") <= row["time"], pl.col("index") != 2001, card=row["card"]
    )
    assert sorted(table.filter(relation="same card")["neighbor"]) == list(same["index"])
    scores = detector.predict_proba(data)[table["neighbor"].to_torch()]
    assert torch.equal(table["score"].to_torch(), scores)
