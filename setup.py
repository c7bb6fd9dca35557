"""Builds the kernel libraries: one per CPU instruction set, and one for CUDA.

They use only PyTorch's stable ABI and no Python API, so this file needs torch's
headers and never imports it. A library that fails to build is left out; the
package then runs its plain-torch references and says so.
"""

import os
import platform
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

AVX2 = ["-mavx2", "-mfma", "-mpopcnt", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
COMMON = ["-O3", "-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# Machine code from Turing to Blackwell; other GPUs since Hopper compile the PTX.
ARCHITECTURES = ["7.5", "8.0", "9.0+PTX"]
IF_NVCC_KNOWS_THEM = ["10.0", "12.0"]


def find_torch() -> Path | None:
    """The user's torch, which pip's build isolation hides from ``find_spec``."""
    spec = find_spec("torch")
    if spec is not None and spec.origin is not None:
        return Path(spec.origin).parent
    root = Path(sysconfig.get_path("platlib")) / "torch"
    return root if (root / "include/torch/csrc/stable/ops.h").exists() else None


def find_nvcc() -> str | None:
    if os.environ.get("TORCH_BLS_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    return (
        (home and shutil.which("nvcc", path=f"{home}/bin"))
        or shutil.which("nvcc")
        or shutil.which("nvcc", path="/usr/local/cuda/bin")
    )


def default_architectures() -> str:
    known = subprocess.run(
        [find_nvcc(), "--list-gpu-arch"], capture_output=True, text=True, check=False
    ).stdout.split()
    newer = [a for a in IF_NVCC_KNOWS_THEM if f"compute_{a.replace('.', '')}" in known]
    return " ".join(ARCHITECTURES + newer)


def architecture_flags() -> list[str]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures()
    flags = []
    for entry in listed.replace(";", " ").split():
        number = entry.removesuffix("+PTX").replace(".", "")
        if not number[:2].isdigit():
            raise CompileError(f"TORCH_CUDA_ARCH_LIST takes numbers like 9.0: {entry}")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def library(name: str, device: str, flags: list[str]) -> Extension:
    sources = [Path("csrc/ops.cpp"), *sorted(Path("csrc", device).glob("*.c[pu]*"))]
    return Extension(
        f"torch_bls.ops._{name}",
        sources=[path.as_posix() for path in sources if path.suffix != ".cuh"],
        depends=[path.as_posix() for path in Path("csrc").rglob("*.*h")],
        extra_compile_args=[*COMMON, f"-DBLS_DEVICE={device.upper()}", *flags],
        py_limited_api=True,
        optional=True,
    )


def libraries() -> list[Extension]:
    # Separate libraries keep the linker from handing one instruction set's
    # inline functions to another.
    instruction_sets = {"portable": []}
    if platform.machine() == "x86_64":
        instruction_sets |= {"avx2": AVX2, "avx512": AVX512}
    found = [library("cuda", "cuda", ["-DUSE_CUDA"])] if find_nvcc() else []
    for name, flags in instruction_sets.items():
        quiet = ["-g0", "-fvisibility=hidden", "-fno-trapping-math", "-Wno-psabi"]
        found.append(library(name, "cpu", [*quiet, *flags]))
    return found


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # These are no Python modules.

    def build_extension(self, ext: Extension) -> None:
        torch = find_torch()
        if torch is None:
            raise CompileError("the headers of torch 2.11 or later were not found")
        target = Path(self.get_ext_fullpath(ext.name))
        objects = Path(self.build_temp, ext.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        objects.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        flags = [f"-I{torch / 'include'}", *ext.extra_compile_args]
        if ext.name.endswith("cuda"):
            self.build_cuda(ext, flags, torch, objects, target)
            return
        self.compiler.link_shared_object(
            self.compiler.compile(ext.sources, str(objects), extra_postargs=flags),
            str(target),
            libraries=["torch_cpu"],
            library_dirs=[str(torch / "lib")],
            target_lang="c++",
        )

    def build_cuda(
        self, ext: Extension, flags: list[str], torch: Path, objects: Path, target: Path
    ) -> None:
        # torch's CUDAExtension would need a CUDA build of torch to link against.
        def nvcc(*arguments: str | Path) -> None:
            command = [find_nvcc(), *architecture_flags(), *arguments]
            if subprocess.run(command, check=False).returncode:
                raise CompileError("nvcc failed")

        def compile_source(source: str) -> Path:
            result = objects / f"{Path(source).stem}.o"
            host = "-Xcompiler=-fPIC,-fvisibility=hidden"
            nvcc("-c", source, "-o", result, host, *flags)
            return result

        with ThreadPoolExecutor() as pool:
            compiled = list(pool.map(compile_source, ext.sources))
        link = [
            f"-L{torch / 'lib'}",
            "-Xlinker=--no-as-needed",
            "-ltorch",
            "-ltorch_cpu",
        ]
        nvcc("-shared", *compiled, "-o", target, *link)


setup(
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[] if find_torch() else ["torch>=2.11"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
