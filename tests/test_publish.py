"""Putting the benchmarks' tables into the docs. Nothing here is timed."""

import importlib
import shutil
import sys

import pytest
from helpers import ROOT


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """The command's module, at work on a copy of the docs."""
    monkeypatch.syspath_prepend(ROOT)
    module = importlib.import_module("benchmarks.publish.__main__")
    built = shutil.ignore_patterns("_build")
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=built)
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(module.pages, "DOCS", tmp_path / "docs")
    return module


def test_the_short_tables_follow_from_the_full_ones(publish):
    assert all(publish.pages.read(name) for name in publish.COMMANDS)
    for name, summary in publish.summaries.SUMMARIES.items():
        assert publish.pages.read(name) == summary(), "Run python -m benchmarks.publish"


def test_a_new_timing_reaches_the_readme_and_a_failed_one_does_not(
    publish, monkeypatch, tmp_path
):
    new = "| model | seconds | BLS is faster by |\n|-|-|-|\n| PyG, CSR | 7 | 28x |\n"
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/good.py").write_text(f"print({new!r} '| BLS | 0.25 | |')")
    (tmp_path / "benchmarks/bad.py").write_text(
        "print('| half a'); raise SystemExit(1)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(publish, "COMMANDS", {"step": "bad", "scoring": "good"})
    monkeypatch.setattr(sys, "argv", ["publish", "all"])
    before = publish.pages.read("step")
    (plot := tmp_path / "docs/images/layers.svg").unlink()

    with pytest.raises(SystemExit, match="step"):
        publish.main()
    assert publish.pages.read("step") == before
    assert "| 28x, in 0.25 s |" in (tmp_path / "README.md").read_text()
    assert "YelpChi-21" in plot.read_text()
