"""Kernel source for hardware that may be absent, run under ASan and UBSan."""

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

HERE, TORCH = Path(__file__).parent, Path(torch.__file__).parent
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COMMON = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DBLS_DEVICE=CPU", *SANITIZE]
COMMON += ["-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{TORCH / 'include'}"]
CUDA = ["-O1", "-DUSE_CUDA", f"-I{HERE / 'cuda_shim'}", f"-I{ROOT / 'csrc/cuda'}"]
AVX512 = ["-O0", "-D__AVX512F__", "-D__AVX2__", f"-I{HERE / 'avx512_shim'}", "-w"]


def gxx(*args):
    return subprocess.check_output(["g++", *map(str, args)], text=True).strip()


def compile_all(sources, flags, folder):
    def compile_one(source):
        target = folder / f"{source.stem}.o"
        gxx(*COMMON, *flags, "-c", "-x", "c++", source, "-o", target)
        return source.stem, target

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(compile_one, sources))


def run_tests(objects, library, selection, *more):
    """Runs the operators' own tests, with these kernels in place of the CPU's."""
    link = f"-L{TORCH / 'lib'}", "-ltorch_cpu"
    gxx("-shared", *SANITIZE, *objects.values(), "-o", library, *link)
    preload = [gxx(f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so")]
    return run_python(
        *("-P", "-m", "pytest", "-qxs", "-p", "no:cacheprovider", "-k", selection),
        *(f"tests/ops/test_{name}.py" for name in ("select", "kernels", *more)),
        TORCH_BLS_TEST_LIBRARY=str(library),
        LD_PRELOAD=" ".join(preload),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
        CUDA_VISIBLE_DEVICES="",
    )


def test_the_avx512_kernels_with_the_fuzzer(tmp_path):
    sources = [ROOT / "csrc/ops.cpp", *(ROOT / "csrc/cpu").glob("*.cpp")]
    objects = compile_all(sources, AVX512, tmp_path)
    selection = "not opcheck and not compile and not hub"
    result = run_tests(
        objects, tmp_path / "cpu.so", selection, "fuzz", "sample", "rows", "products"
    )
    assert result.returncode == 0, result.stdout


@pytest.fixture(scope="module")
def cuda_objects(tmp_path_factory):
    sources = [ROOT / "csrc/ops.cpp", *(ROOT / "csrc/cuda").glob("*.cu")]
    return compile_all(sources, CUDA, tmp_path_factory.mktemp("cuda"))


def test_the_cuda_kernels(cuda_objects, tmp_path):
    selection = "tier or by_hand or exact or no_edges or broken or never_read or stored"
    widths = " or ".join(f"any_width[cpu-{w}]" for w in ("5-3", "1-140", "2-1"))
    result = run_tests(cuda_objects, tmp_path / "cuda.so", f"{selection} or {widths}")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("bit) < wanted)", "bit) <= wanted)", "AssertionError"),
        ("&& edge < span.size)", "&& edge <= span.size)", "AddressSanitizer"),
        ("__syncthreads();  // The histogram is complete", "//", "AssertionError"),
    ],
    ids=["off by one", "write past the end", "removed barrier"],
)
def test_a_planted_fault_is_caught(cuda_objects, tmp_path, right, wrong, symptom):
    source = (ROOT / "csrc/cuda/select.cu").read_text()
    assert source.count(right) == 1
    (tmp_path / "select.cu").write_text(source.replace(right, wrong))
    planted = cuda_objects | compile_all([tmp_path / "select.cu"], CUDA, tmp_path)
    result = run_tests(planted, tmp_path / "cuda.so", "tier and test_select")
    assert result.returncode != 0
    assert symptom in result.stdout, result.stdout
