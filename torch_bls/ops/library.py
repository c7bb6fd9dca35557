"""Defining the operators and loading their compiled kernels.

Schemas live in Python so that they exist without a compiler. Each operator has a
plain-torch default, which a kernel library overrides for its device.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("torch_bls", "DEF")
# conda-forge's pyg-lib comes with torch 2.7, which has no such tag.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
_REINSTALL = "install {} and reinstall torch_bls (`pip install -v` shows the build)"
_REMEDIES = {
    "cpu": _REINSTALL.format("GCC or Clang"),
    "cuda": _REINSTALL.format("nvcc"),
}

#: For each device type, the kernel library in use, or else why there is none.
KERNELS: dict[str, str] = {}
_FAULTS: dict[str, str] = {}
_warned: set[str] = set()


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator that runs Python code, opaque to ``torch.compile``."""
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torch_bls::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.torch_bls, name).default


def with_warning(reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a reference say, once per device type, that it replaces a kernel."""

    def run(*args: Any) -> Tensor:
        device = args[0].device.type
        if device not in _warned:
            _warned.add(device)
            warnings.warn(f"torch_bls on '{device}': {describe(device)}", stacklevel=1)
        return reference(*args)

    return run


def kernels_check_indices(tensor: Tensor) -> bool:
    """Whether a bad index makes the kernels raise. Only the CPU's can."""
    return tensor.is_cpu and "cpu" in KERNELS


def describe(device: str) -> str:
    if device in KERNELS:
        return f"compiled ({KERNELS[device]})"
    fault = _FAULTS.get(device, "there are no kernels for this device")
    remedy = _REMEDIES.get(device, "use the CPU or CUDA")
    return f"plain torch, which is much slower, because {fault}. For speed, {remedy}."


def _load(device: str, names: list[str]) -> None:
    for name in names:
        path = Path(__file__).with_name(f"_{name}.abi3.so")
        if not path.exists():
            _FAULTS.setdefault(device, "the kernels were not built")
            continue
        try:
            torch.ops.load_library(path)
        except OSError as error:
            _FAULTS[device] = f"{path.name} did not load ({error.__cause__ or error})"
        else:
            KERNELS[device] = name
            return


# torch's own choice of instruction set, which ATEN_CPU_CAPABILITY can lower.
_CHOICES = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
_load("cpu", [*_CHOICES.get(torch.backends.cpu.get_cpu_capability(), []), "portable"])
if torch.version.cuda:
    _load("cuda", ["cuda"])
