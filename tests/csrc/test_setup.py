"""What a user is told when a library cannot be built. Nothing is compiled here."""

import json
import shutil
import sys
import zipfile

import pytest
from helpers import ROOT, run_python

pytest.importorskip("setuptools", "77")
pytestmark = pytest.mark.toolchain

# Writes an empty file for each output, but fails on the arguments given.
COMPILER = """#!/bin/sh
case " $* " in
  *" -dumpmachine "*) echo {machine}; exit ;;
  *" {fails_on} "*) printf 'In a file:\\nops.cpp:1: error: too old\\n' >&2; exit 1 ;;
esac
while [ $# -gt 0 ]; do [ "$1" != -o ] || : >"$2"; shift; done
"""


@pytest.fixture
def source(tmp_path):
    ignore = shutil.ignore_patterns("*.so", "_not_built.json", "__pycache__")
    for name in ("csrc", "torch_bls"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    return tmp_path


def add_compiler(source, name="c++", machine="x86_64-linux-gnu", fails_on="nothing"):
    script = source / "bin" / name
    script.write_text(COMPILER.format(machine=machine, fails_on=fails_on))
    script.chmod(0o755)


def run_alone(source, *args, **env):
    """Runs Python with no tools but those in the source's bin."""
    alone = {"PATH": f"{source}/bin", "CUDA_HOME": str(source), "CXX": ""}
    alone |= {"TORCH_BLS_CUDA": "0", "TORCH_CUDA_ARCH_LIST": "9.0"}
    return run_python(*args, cwd=source, **alone | env)


def build(source, **env):
    """The libraries that a build in place makes, and why it leaves out the others."""
    result = run_alone(source, "setup.py", "build_ext", "--inplace", **env)
    assert result.returncode == 0, result.stdout
    ops = source / "torch_bls/ops"
    built = {path.name[1:].partition(".")[0] for path in ops.glob("*.so")}
    faults = json.loads((ops / "_not_built.json").read_text())
    return built, {name: cause for name, (cause, _) in faults.items()}


def test_a_wheel_built_without_a_compiler_says_so_when_it_is_used(source):
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    result = run_alone(source, "-c", script)
    assert result.returncode == 0, result.stdout
    [wheel] = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(source / "site")
    script = (
        "import torch, torch_bls; torch_bls.show_config(); x = torch.ones(2, 1);"
        "layer = torch_bls.BLSNet(1, rho=0.5).layers[0].convs[0]; layer.on_loss();"
        "layer(x, torch.tensor([[0, 1], [1, 0]]))"
    )
    lines = run_python("-c", script, cwd=source / "site").stdout.splitlines()
    remedy = "xcode-select" if sys.platform == "darwin" else "apt install g++"
    for place in ("CPU kernels", "UserWarning: torch_bls on 'cpu'"):
        [line] = [line for line in lines if place in line]
        assert "no C++ compiler was found" in line
        assert remedy in line


def test_a_failed_build_gives_the_first_error_and_keeps_no_older_library(source):
    add_compiler(source)
    assert build(source)[0] == {"portable", "avx2", "avx512"}
    add_compiler(source, fails_on="-mavx512f")
    built, causes = build(source)
    assert built == {"portable", "avx2"}
    assert causes["avx512"] == "`c++` failed (ops.cpp:1: error: too old)"
    built, causes = build(source, CXX="absent++")
    assert not built
    assert causes["portable"].startswith("`absent++` could not be run")


def test_another_processor_needs_neither_avx_nor_a_precompiled_header(source):
    add_compiler(source, machine="arm64-apple-darwin24", fails_on="c++-header")
    assert build(source)[0] == {"portable"}


def test_cuda_is_built_for_a_torch_that_has_it_or_on_demand(source):
    add_compiler(source, "nvcc")
    torch = source / "site/torch"
    for name in (
        "__init__.py",
        "lib/libtorch.so",
        "include/torch/headeronly/version.h",
    ):
        (torch / name).parent.mkdir(parents=True, exist_ok=True)
        (torch / name).write_text(
            "#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 11\n"
        )
    env = {"PYTHONPATH": str(torch.parent), "TORCH_BLS_CUDA": ""}
    assert "torch had no CUDA" in build(source, **env)[1]["cuda"]
    assert build(source, **env | {"TORCH_BLS_CUDA": "1"})[0] == {"cuda"}
    (torch / "lib/libtorch_cuda.so").touch()
    assert build(source, **env)[0] == {"cuda"}

    add_compiler(source, "nvcc", fails_on="-c")
    assert "too old" in build(source, **env)[1]["cuda"]
    demanded = run_alone(source, "setup.py", "build_ext", TORCH_BLS_CUDA="1")
    assert demanded.returncode != 0
    assert "TORCH_BLS_CUDA is 1, but" in demanded.stdout
