"""The tutorials and the docstrings' examples run as printed.

The code of the other pages is in test_examples.py.
"""

import doctest
import importlib
import re
import shlex
import subprocess

import pytest
from helpers import ROOT

from torch_bls.detector import cli

TUTORIALS = sorted(path.stem for path in ROOT.glob("docs/tutorial_*.md"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_commands(block):
    """``torch-bls`` runs in this process, which saves importing torch each time."""
    for line in block.replace("\\\n", "").splitlines():
        program, *args = shlex.split(line, comments=True) or [None]
        if program == "torch-bls":
            assert cli.main(args) == 0, line
        elif program not in (None, "pip"):
            subprocess.run(line, shell=True, check=True)


def run_tutorial(text):
    names = {"__name__": "__main__"}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            exec(block, names)
        elif language in ("sh", "bash") and re.search("^torch-bls", block, re.M):
            run_commands(block)
    return names


@pytest.mark.parametrize("page", TUTORIALS)
def test_tutorial(page):
    """A tutorial ends in checks of its own. What its prose claims is checked here."""
    names = run_tutorial((ROOT / f"docs/{page}.md").read_text())
    if page == "tutorial_model":
        assert names["served"].conv1.rho == 0.5
        assert names["ap_on_test"](names["score"]) > names["plain_ap"] + 0.04
        kept = names["report"][0].kept_by_class
        assert kept[1, 1] > 0.7 > 0.5 > max(kept[0, 1], kept[1, 0])
        assert names["found"] >= 5  # One would be expected by chance.
    if page == "tutorial_alerts":
        assert names["alerts"]["reason_1"].str.contains("^(card|terminal) ").all()
        assert len(names["alerts"]) == 10


def test_a_command_that_fails_in_a_tutorial_fails_its_test():
    block = "```sh\n# a comment\ntorch-bls fit \\\n  --nodes absent.csv --out m\n```"
    with pytest.raises(AssertionError, match=r"absent\.csv"):
        run_tutorial(block)


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(ROOT.glob("torch_bls/**/*.py"))
        if ">>> " in path.read_text()
    ],
)
def test_docstrings(module):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(importlib.import_module(module), globs={}):
        runner.run(test)
    assert runner.failures == 0 < runner.tries
