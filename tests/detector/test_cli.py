import csv
import errno
import html
import io
import os
import re
import shutil
import zipfile

import polars as pl
import pytest
from helpers import run_page, run_python

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.cli import main
from torch_bls.detector.report.outputs import write_csv
from torch_bls.detector.report.staging import replacing

FILES = ["model.npz", "report.html", "scores.csv", "suspects.csv"]
OPTIONS = "--link", "device", "--time", "none"
TAG = "<script>{{ 7 * 7 }}</script>"


def run(*args):
    return main(list(map(str, args)))


def read(path):
    return pl.read_csv(path, schema_overrides={"id": pl.String})


@pytest.fixture(scope="module")
def folder(tables, tmp_path_factory):
    """Tables with markup in their text and a leak, fitted into ``out``."""
    folder = tmp_path_factory.mktemp("fit")
    nodes, edges = tables
    spell = {n: f"={TAG}{n}" for n in nodes["id"][::5]}  # the unlabelled rows
    leak = (pl.col("label").fill_null(0) * 2 + pl.col("amount") / 6000).alias(TAG)
    nodes.with_columns(pl.col("id").replace(spell), leak).write_csv(
        folder / "nodes.csv"
    )
    edges = edges.with_columns(pl.all().replace(spell), relation=pl.lit(TAG), time=3)
    edges.write_csv(folder / "edges.csv")
    assert run("fit", *inputs(folder), *OPTIONS, "--out", folder / "out") == 0
    return folder


def inputs(folder):
    return "--nodes", folder / "nodes.csv", "--edges", folder / "edges.csv"


def test_score_repeats_what_fit_wrote(folder, tmp_path):
    assert sorted(path.name for path in (folder / "out").iterdir()) == FILES
    assert (
        run("score", folder / "out", *inputs(folder), "--out", tmp_path / "s.csv") == 0
    )
    scores = read(tmp_path / "s.csv")
    assert scores.equals(read(folder / "out/scores.csv"))
    assert scores.columns == [
        "id",
        "score",
        "alert",
        "label",
        *(f"reason_{n}" for n in "123"),
    ]
    assert scores["score"].is_sorted(descending=True)


def test_the_files_agree_with_the_library(folder):
    detector = BLSDetector.load(folder / "out")
    paths = folder / "nodes.csv", folder / "edges.csv"
    data = read_tables(*paths, schema=detector.schema)
    by_id = dict(zip(data.ids, detector.predict_proba(data).tolist(), strict=True))
    scores = read(folder / "out/scores.csv")
    expected = [by_id[name.removeprefix("'")] for name in scores["id"]]
    assert scores["score"].to_list() == pytest.approx(expected)
    suspects = data.ids[detector.suspects(data)[0].numpy()]
    assert read(folder / "out/suspects.csv")["id"].to_list() == suspects.to_list()
    with pytest.raises(ValueError, match=r"schema=detector\.schema"):
        detector.predict_proba(read_tables(*paths, time="none"))


def test_a_budget_goes_to_unlabelled_rows(folder, tmp_path):
    run(
        "score", folder / "out", *inputs(folder), "--out", tmp_path / "s", "--budget", 7
    )
    scores = read(tmp_path / "s")
    assert scores.filter(alert=1).equals(scores.filter(pl.col("label").is_null())[:7])


def test_text_stays_text(folder):
    page = (folder / "out/report.html").read_text()
    assert "<script" not in page
    for place in (
        f"<code>={TAG}",
        f"<td>{TAG}</td>",
        f"column '{TAG.replace(' ', '_')}'",
    ):
        assert place in html.unescape(page)
    assert not re.search(r"""(src|href)=["'](?!#)""", page)
    scores = read(folder / "out/scores.csv")
    assert scores["reason_1"].str.contains("<script>").any()
    ids = scores["id"]
    assert set(ids.str.slice(0, 2)) == {"'=", "00", "01", "02", "03"}


def test_ids_stay_text_and_distinct_under_any_separator(tmp_path):
    ids = [
        "=1",
        "'=1",
        "''=1",
        "a;=1",
        "a;'=1",
        "a,@b",
        "a\t+b",
        "a|-b",
        "a =1",
        "a\n=1",
    ]
    ids += ["-5", "'-5", "'a", 'a;"=1', " =1"]
    write_csv(
        pl.DataFrame({"id": ids, "score": 0.5, "reason_1": ids[::-1]}),
        tmp_path / "s.csv",
    )
    assert read(tmp_path / "s.csv")["id"].n_unique() == len(ids)
    assert {"-5", "'a", "a =1"} <= set(read(tmp_path / "s.csv")["id"])
    for separator in ",;\t| ":
        text = io.StringIO((tmp_path / "s.csv").read_text())
        cells = [cell for row in csv.reader(text, delimiter=separator) for cell in row]
        assert not [c for c in cells if re.match(r"\s*([=+@]|-\D)", c)]


def test_shuffled_rows_give_the_same_files(folder, tmp_path):
    for name in ("nodes.csv", "edges.csv"):
        table = pl.read_csv(folder / name, infer_schema=False)
        table.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / name)
    assert run("fit", *inputs(tmp_path), *OPTIONS, "--out", tmp_path) == 0
    for name in ("scores.csv", "suspects.csv"):
        assert (tmp_path / name).read_text() == (folder / "out" / name).read_text()


def test_joins_own_labels_and_unused_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    number = pl.int_range(400, eager=True)
    verdict = (number % 4 == 0).cast(int).replace({1: -1, 0: 1})
    memo = "a few words on order " + number.cast(str)
    pl.DataFrame(
        {"no": number, "verdict": verdict.clone().scatter(range(40), 2), "memo": memo}
    ).write_csv("o.csv")
    lines = pl.DataFrame(
        {"order": number, "price": (verdict == -1).cast(int) * 50 + number % 7}
    )
    lines.write_csv("a.csv")
    lines.with_columns(price=3).write_parquet("b.parquet")
    tables = ["--nodes", "o.csv", "--join", "a.csv", "b.parquet", "order=no"]
    labels = ["--label", "verdict", "--fraud", "-1", "--benign", "1", "--unknown", "2"]
    assert run("fit", *tables, *labels, "--out", "m") == 0
    said = capsys.readouterr().out
    assert "Detector: held-out AP 1.000" in said
    for text in (said, html.unescape((tmp_path / "m/report.html").read_text())):
        assert "o.csv, column 'memo': free text is not read" in text
    assert run("score", "m", *tables, "--out", "s.csv") == 0
    alerts = read("s.csv").filter(alert=1)["id"].cast(int)
    assert sorted(alerts) == list(range(1, 41, 4))  # Rows count from 1.
    assert run("score", "m", "--nodes", "o.csv", "--out", "s.csv") == 1
    assert "order=no" in capsys.readouterr().err


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("step", range(5))
def test_the_files_are_replaced_as_one(tmp_path, monkeypatch, step, is_killed):
    names, out, replace, calls = "abc", tmp_path / "out", os.replace, []

    def write(folder, text):
        with replacing(folder, names) as paths:
            for path in paths:
                path.write_text(text)

    def stop(*args):
        calls.append(args)
        if len(calls) == step + 1:
            shutil.copytree(out, tmp_path / "killed")  # what a kill would leave
            raise KeyboardInterrupt
        replace(*args)

    write(out, "old")
    monkeypatch.setattr(os, "replace", stop)
    with pytest.raises(KeyboardInterrupt):
        write(out, "new")
    if is_killed:
        out = tmp_path / "killed"
        assert {p.read_text() for p in out.glob("?")} == {(out / "a").read_text()}
        with pytest.raises(ZeroDivisionError), replacing(out, names):
            raise ZeroDivisionError
    expected = dict.fromkeys(names, "old" if step < 3 else "new")
    assert {path.name: path.read_text() for path in out.iterdir()} == expected


def test_two_fits_do_not_share_a_folder(folder, tmp_path, capsys):
    with replacing(tmp_path, ["a"]) as [path]:
        assert run("fit", *inputs(folder), *OPTIONS, "--out", tmp_path) == 1
        path.touch()
    assert "Another run is writing" in capsys.readouterr().err


def test_ctrl_c_during_the_imports():
    script = """
import signal, sys, torch_bls_command
class Interrupt:
    def find_spec(self, name, *_):
        if name == "torch":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupt())
torch_bls_command.main()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (130, "torch-bls: interrupted\n")


def test_the_report(folder):
    page = (folder / "out/report.html").read_text()
    assert page.count("<svg") == 2
    assert page.count("<ol>") == read(folder / "out/scores.csv")["alert"].sum() > 0
    [warning] = re.findall(r'<p class="warning">(.*?)</p>', page)
    assert "script" in warning
    assert "order of rows" not in warning
    assert "The split is random" in page


def test_sorted_rows_by_time(tables, tmp_path, capsys):
    tables[0].drop_nulls("label").sort("label").write_parquet(tmp_path / "n.parquet")
    options = "--link", "device,country", "--time", "Opened", "--out", tmp_path
    assert run("fit", "--nodes", tmp_path / "n.parquet", *options) == 0
    assert "the order of rows" in capsys.readouterr().err
    page = (tmp_path / "report.html").read_text()
    assert "The split is by time" in page


@pytest.mark.parametrize(
    ("failure", "code"),
    [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "Full"), 1)],
)
def test_a_failure_leaves_the_earlier_files(
    folder, tmp_path, monkeypatch, capsys, failure, code
):
    def fail(*_):
        raise failure

    out = shutil.copytree(folder / "out", tmp_path / "out")
    monkeypatch.setattr("torch_bls.detector.report.page.render", fail)
    assert run("fit", *inputs(folder), *OPTIONS, "--out", out) == code
    assert code == 130 or f"{out}: Full" in capsys.readouterr().err
    expected = {name: (folder / "out" / name).read_bytes() for name in FILES}
    assert {path.name: path.read_bytes() for path in out.iterdir()} == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("fit --nodes no.csv --link a --out o", "no.csv: No such file"),
        ("fit --nodes nodes.csv --link a --out o", "has no column 'a'"),
        (
            "fit --nodes nodes.csv --time none --out edges.csv",
            "edges.csv: File exists",
        ),
        ("fit --nodes out/scores.csv --link a --out out", "is an input"),
        ("fit dgraph --root none --out o", "needs an account|without an account"),
        ("score . --nodes nodes.csv --out s", "model.npz: No such file"),
        ("score edges.csv --nodes nodes.csv --out s", "no saved detector"),
        ("score out --nodes nodes.csv --out nodes.csv", "is an input"),
        ("score out --nodes nodes.csv --out out", "no plain file"),
    ],
)
def test_a_mistake_gets_one_line(folder, monkeypatch, capsys, args, message):
    monkeypatch.chdir(folder)
    assert run(*args.split()) == 1
    assert re.fullmatch(f"torch-bls: error: .*({message}).*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    "args",
    [
        "",
        "fit --out o",
        "fit --nodes n --join a --out o",
        "score m --out o",
        "fit amazon --link a --out o",
    ],
)
def test_wrong_arguments(args):
    with pytest.raises(SystemExit, match="2"):
        run(*args.split())


def test_the_demo_and_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run("demo") == 0
    assert "The detector works" in capsys.readouterr().out
    assert len(run_page("detector")["score"]) == 3000


def test_a_data_set_by_name(real_data, tmp_path):
    [archive] = (p for p in real_data.glob("mat/*.zip") if "amazon" in p.name.lower())
    (tmp_path / "amazon/raw").mkdir(parents=True)
    with zipfile.ZipFile(archive) as files:
        [name] = (n for n in files.namelist() if re.search(r"(^|/)\w[^/]*\.mat$", n))
        (tmp_path / "amazon/raw/Amazon.mat").write_bytes(files.read(name))
    assert run("fit", "Amazon", "--root", tmp_path, "--out", tmp_path) == 0
    assert sorted(read(tmp_path / "scores.csv")["id"].cast(int)) == list(range(900))


@pytest.mark.toolchain
def test_without_the_extra():
    script = """
import sys
sys.modules["lightgbm"] = sys.modules["polars"] = None
from torch_bls import *
from torch_bls.detector.cli import main
print(main(["demo"]))
from torch_bls import BLSDetector
"""
    output = run_python("-c", script).stdout
    assert "torch-bls: error: The detector needs lightgbm, polars." in output
    assert re.search(r'ImportError: .*pip install "\.\[detector\]"', output)
