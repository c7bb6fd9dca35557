"""The CUDA source itself, executed on the CPU under AddressSanitizer."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ROOT, run_python

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"
    ),
]

TORCH = Path(torch.__file__).parent
SANITIZE = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
FLAGS = [
    "-std=c++20",
    "-O1",
    "-fPIC",
    "-fvisibility=hidden",
    "-DUSE_CUDA",
    "-DBLS_DEVICE=CPU",
]
FLAGS += ["-DTORCH_TARGET_VERSION=0x020a000000000000", *SANITIZE]
FLAGS += [
    f"-I{p}"
    for p in (Path(__file__).parent / "shim", TORCH / "include", ROOT / "csrc/cuda")
]


def gxx(*args):
    return subprocess.check_output(["g++", *map(str, args)], text=True).strip()


def compile_source(source, folder):
    target = folder / f"{source.stem}.o"
    gxx(*FLAGS, "-c", "-x", "c++", source, "-o", target)
    return target


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    sources = [ROOT / "csrc/ops.cpp", *(ROOT / "csrc/cuda").glob("*.cu")]
    with ThreadPoolExecutor() as pool:
        return {
            o.stem: o for o in pool.map(lambda s: compile_source(s, folder), sources)
        }


def run_tests(objects, folder, selection, *files):
    library = folder / "emulated.so"
    gxx(
        "-shared",
        *SANITIZE,
        *objects.values(),
        "-o",
        library,
        f"-L{TORCH / 'lib'}",
        "-ltorch_cpu",
    )
    preload = [
        gxx(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
    ]
    return run_python(
        *("-P", "-m", "pytest", "-qxs", "-p", "no:cacheprovider", "-k", selection),
        *(f"tests/ops/{name}" for name in files),
        TORCH_BLS_TEST_LIBRARY=str(library),
        LD_PRELOAD=" ".join(preload),
        ASAN_OPTIONS="detect_leaks=0",
        CUDA_VISIBLE_DEVICES="",
    )


def test_the_kernels_match_the_references(objects, tmp_path):
    selection = "tier or by_hand or exact or no_edges or broken or never_read"
    result = run_tests(
        objects, tmp_path, selection, "test_select.py", "test_kernels.py"
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("lanes_before(tied) < ties", "lanes_before(tied) <= ties", "AssertionError"),
        (
            "if (edge < span.size) job.keep",
            "if (edge <= span.size) job.keep",
            "AddressSanitizer",
        ),
        (
            "__syncthreads();  // The histogram is complete.",
            "",
            "AssertionError|out of bounds",
        ),
    ],
    ids=["off by one", "write past the end", "removed barrier"],
)
def test_a_planted_fault_is_caught(objects, tmp_path, right, wrong, symptom):
    source = (ROOT / "csrc/cuda/select.cu").read_text()
    assert source.count(right) == 1
    (tmp_path / "select.cu").write_text(source.replace(right, wrong))
    planted = objects | {"select": compile_source(tmp_path / "select.cu", tmp_path)}
    result = run_tests(planted, tmp_path, "tier", "test_select.py")
    assert result.returncode != 0
    assert re.search(symptom, result.stdout), result.stdout
