import errno
import html
import re
import shutil
import zipfile

import polars as pl
import pytest
from helpers import run_page, run_python

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.cli import main

FILES = ["model.npz", "report.html", "scores.csv", "suspects.csv"]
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
    assert run("fit", *inputs(folder), "--link", "device", "--out", folder / "out") == 0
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
    assert scores.columns == ["id", "score", "alert", "label"]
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
        detector.predict_proba(read_tables(*paths))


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
    ids = read(folder / "out/scores.csv")["id"]
    assert set(ids.str.slice(0, 2)) == {"'=", "00", "01", "02", "03"}


def test_the_report(folder):
    page = (folder / "out/report.html").read_text()
    assert (page.count("<svg"), page.count("<details")) == (2, 20)
    [warning] = re.findall(r'<p class="warning">(.*?)</p>', page)
    assert "script" in warning
    assert "order of rows" not in warning
    assert "Trees without the graph" in page


def test_sorted_rows_by_time_with_every_label(tables, tmp_path, capsys):
    tables[0].drop_nulls("label").sort("label").write_parquet(tmp_path / "n.parquet")
    options = "--link", "device,country", "--time", "Opened", "--out", tmp_path
    assert run("fit", "--nodes", tmp_path / "n.parquet", *options) == 0
    assert "the order of rows" in capsys.readouterr().err
    page = (tmp_path / "report.html").read_text()
    assert "the latest labelled rows" in page
    assert "every row has a label" in page


@pytest.mark.parametrize(
    ("failure", "code"),
    [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "Full"), 1)],
)
def test_a_failure_leaves_the_earlier_files(
    folder, tmp_path, monkeypatch, failure, code
):
    def fail(*_):
        raise failure

    out = shutil.copytree(folder / "out", tmp_path / "out")
    monkeypatch.setattr("torch_bls.detector.report.page.render", fail)
    assert run("fit", *inputs(folder), "--out", out) == code
    expected = {name: (folder / "out" / name).read_bytes() for name in FILES}
    assert {path.name: path.read_bytes() for path in out.iterdir()} == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("fit --nodes no.csv --link a --out o", "no.csv: No such file"),
        ("fit --nodes nodes.csv --link a --out o", "has no column 'a'"),
        (
            "fit --nodes nodes.csv --link device --out edges.csv",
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
    "args", ["", "fit --out o", "fit --nodes n --out o", "fit amazon --link a --out o"]
)
def test_wrong_arguments(args):
    with pytest.raises(SystemExit, match="2"):
        run(*args.split())


def test_the_demo_and_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run("demo") == 0
    ours, plain = map(float, re.findall(r"AP (\S+),", capsys.readouterr().out))
    assert ours > plain
    assert len(run_page("detector")["score"]) == len(read("torch-bls-demo/scores.csv"))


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
