"""Builds the kernel libraries: one per CPU instruction set, and one for CUDA.

They use only PyTorch's stable ABI and no Python API, so this file needs torch's
headers and never imports it, and has no use for the flags that Python was built with.
A library that cannot be built is left out. As pip hides this file's output, the reason
is installed in its place, and the package repeats it when it falls back to plain torch.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Separate libraries keep the linker from handing one instruction set's inline
# functions to another.
AVX2 = ["-mavx2", "-mfma", "-mpopcnt", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"portable": [], "avx2": AVX2, "avx512": AVX512}
COMMON = ["-O3", "-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
CPU = ["-DBLS_DEVICE=CPU", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fwrapv"]
CPU += ["-fno-trapping-math", "-Wno-psabi"]
CUDA = ["-DBLS_DEVICE=CUDA", "-DUSE_CUDA", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# Machine code from Turing to Blackwell; other GPUs since Hopper compile the PTX.
ARCHITECTURES = ["7.5", "8.0", "9.0+PTX"]
IF_NVCC_KNOWS_THEM = ["10.0", "12.0"]

# Parsing these again for every source would take longer than compiling the kernels.
SLOW_HEADERS = """
#include <algorithm>
#include <cmath>
#include <functional>
#include <mutex>
#include <numeric>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif
"""

GET_COMPILER = (
    "install Apple's compiler with `xcode-select --install`"
    if sys.platform == "darwin"
    else "install GCC 11 or Clang 14 or later (as with `apt install g++`), or name "
    "yours in CXX"
)
GET_NVCC = "install a CUDA toolkit and set CUDA_HOME to its folder"


class NotBuilt(Exception):
    """Its two arguments are the cause and the remedy."""


def find_torch() -> Path | None:
    """The user's torch, which pip's build isolation hides from ``find_spec``."""
    spec = find_spec("torch")
    root = Path(sysconfig.get_path("platlib")) / "torch"
    if spec is not None and spec.origin is not None:
        root = Path(spec.origin).parent
    header = root / "include/torch/headeronly/version.h"
    text = header.read_text() if header.exists() else ""
    version = re.findall(r"#define TORCH_VERSION_M(?:AJ|IN)OR (\d+)", text)
    return root if [*map(int, version)] >= [2, 11] else None


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def call(command: list[str | Path], remedy: str) -> str:
    """Returns a tool's output, or raises with its first error."""
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        cause = f"`{command[0]}` could not be run ({error.strerror})"
        raise NotBuilt(cause, remedy) from error
    sys.stderr.write(result.stderr)
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        first = next((line for line in lines if "error" in line), lines[0])
        raise NotBuilt(f"`{command[0]}` failed ({first.strip()[:300]})", remedy)
    return result.stdout


class Library:
    """The commands that make one library, in a folder of its own."""

    compiler: list[str]
    flags: list[str]
    link_flags: list[str]
    remedy: str

    def __init__(self, pattern: str, torch: Path, folder: Path) -> None:
        self.sources = [Path("csrc/ops.cpp"), *sorted(Path("csrc").glob(pattern))]
        self.torch, self.folder = torch, folder
        self.jobs: list[Future[Path]] = []
        self.fault: NotBuilt | None = None
        folder.mkdir()

    def prepare(self, pool: Executor) -> None:
        """Queues what the sources wait for."""

    def compile(self, source: Path) -> Path:
        result = self.folder / f"{source.stem}.o"
        if self.fault is None:  # One error is enough.
            try:
                self.run(*self.flags, "-c", source, "-o", result)
            except NotBuilt as fault:
                self.fault = fault
        return result

    def link(self, target: Path) -> None:
        objects = [job.result() for job in self.jobs]
        if self.fault is not None:
            raise self.fault
        result, search = self.folder / target.name, f"-L{self.torch / 'lib'}"
        self.run("-shared", *objects, "-o", result, search, *self.link_flags)
        target.unlink(missing_ok=True)  # A running program may have mapped it.
        shutil.copy(result, target)

    def run(self, *arguments: str | Path) -> str:
        return call([*self.compiler, *arguments], self.remedy)


class CpuLibrary(Library):
    remedy = GET_COMPILER

    def __init__(self, name: str, torch: Path, folder: Path) -> None:
        super().__init__("cpu/*.cpp", torch, folder)
        found = filter(shutil.which, ["c++", "g++", "clang++"])
        self.compiler = words("CXX") or [*found][:1]
        if not self.compiler:
            raise NotBuilt("no C++ compiler was found", self.remedy)
        machine = self.run("-dumpmachine").strip()
        if name != "portable" and not machine.startswith("x86_64"):
            raise NotBuilt(f"{machine} has no {name}", "use an x86-64 compiler")
        self.flags = [*words("CPPFLAGS"), *words("CXXFLAGS"), *COMMON, *CPU]
        self.flags += [f"-I{torch / 'include'}", *INSTRUCTION_SETS[name]]
        self.link_flags = [*words("LDFLAGS"), "-ltorch_cpu"]
        if "apple" in machine:  # libtorch_cpu is named there by its @rpath.
            self.link_flags.append("-Wl,-rpath,@loader_path/../../torch/lib")

    def prepare(self, pool: Executor) -> None:
        header = self.folder / "slow_headers.h"
        header.write_text(SLOW_HEADERS)
        command = [*self.flags, "-x", "c++-header", header, "-o", f"{header}.gch"]
        self.precompiled = pool.submit(self.run, *command)
        self.flags += ["-include", str(header)]

    def compile(self, source: Path) -> Path:
        self.precompiled.exception()  # If that failed, the header is read as text.
        return super().compile(source)


class CudaLibrary(Library):
    """torch's CUDAExtension would need a CUDA build of torch to link against."""

    remedy = GET_NVCC

    def __init__(self, name: str, torch: Path, folder: Path) -> None:
        super().__init__("cuda/*.cu", torch, folder)
        switch = os.environ.get("TORCH_BLS_CUDA")
        if switch == "0":
            raise NotBuilt("TORCH_BLS_CUDA was 0", "unset it")
        if switch != "1" and not (torch / "lib/libtorch_cuda.so").exists():
            raise NotBuilt("torch had no CUDA at the time", "install one with CUDA")
        home = os.environ.get("CUDA_HOME")
        nvcc = (
            (home and shutil.which("nvcc", path=f"{home}/bin"))
            or shutil.which("nvcc")
            or shutil.which("nvcc", path="/usr/local/cuda/bin")
        )
        if not nvcc:
            raise NotBuilt("nvcc was not found", self.remedy)
        self.compiler = [nvcc]
        self.compiler += self.architecture_flags()
        self.flags = [f"-I{torch / 'include'}", *COMMON, *CUDA]
        self.link_flags = ["-Xlinker=--no-as-needed", "-ltorch", "-ltorch_cpu"]

    def architecture_flags(self) -> list[str]:
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
        flags = []
        for entry in listed or self.default_architectures():
            number = entry.removesuffix("+PTX").replace(".", "")
            if not number[:2].isdigit():
                raise NotBuilt(
                    f"TORCH_CUDA_ARCH_LIST held '{entry}'", "give it numbers like 9.0"
                )
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if entry.endswith("+PTX"):
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
        return flags

    def default_architectures(self) -> list[str]:
        known = self.run("--list-gpu-arch").split()
        return ARCHITECTURES + [
            a for a in IF_NVCC_KNOWS_THEM if f"compute_{a.replace('.', '')}" in known
        ]


# CUDA's sources take longest, so they start first.
LIBRARIES = {"cuda": CudaLibrary} | dict.fromkeys(INSTRUCTION_SETS, CpuLibrary)


def count_jobs() -> int:
    if jobs := os.environ.get("MAX_JOBS"):
        return int(jobs)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def build(targets: dict[str, Path], folder: Path) -> dict[str, NotBuilt]:
    """Builds all libraries in one pool of compilers. Returns those that failed."""
    if (torch := find_torch()) is None:
        fault = NotBuilt("torch 2.11 or later was not found", "install it")
        return dict.fromkeys(targets, fault)
    libraries, faults = {}, {}
    with ThreadPoolExecutor(count_jobs()) as pool:
        for name in targets:
            try:
                libraries[name] = LIBRARIES[name](name, torch, folder / name)
                libraries[name].prepare(pool)
            except NotBuilt as fault:
                faults[name] = fault
        for library in libraries.values():
            library.jobs = [pool.submit(library.compile, s) for s in library.sources]
        for name, library in libraries.items():
            try:
                library.link(targets[name])
            except NotBuilt as fault:
                faults[name] = fault
    return faults


class BuildKernels(build_ext):
    def run(self) -> None:
        targets = {
            name: Path(self.get_ext_fullpath(extension.name))
            for name, extension in zip(LIBRARIES, self.extensions, strict=True)
        }
        note = targets["portable"].with_name("_not_built.json")
        note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            faults = build(targets, Path(folder))
        note.write_text(json.dumps({name: f.args for name, f in faults.items()}))
        for name, fault in faults.items():
            targets[name].unlink(missing_ok=True)  # It would be of older sources.
            print(f"The {name} library is left out: {fault.args[0]}", file=sys.stderr)
        if "cuda" in faults and os.environ.get("TORCH_BLS_CUDA") == "1":
            raise CompileError(f"TORCH_BLS_CUDA is 1, but {faults['cuda'].args[0]}")
        self.extensions = [
            extension
            for name, extension in zip(LIBRARIES, self.extensions, strict=True)
            if name not in faults
        ]


setup(
    ext_modules=[
        Extension(f"torch_bls.ops._{name}", [], py_limited_api=True)
        for name in LIBRARIES
    ],
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[] if find_torch() else ["torch>=2.11"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
