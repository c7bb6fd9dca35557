"""Defining the operators and loading their compiled kernels.

Schemas live in Python so that they exist without a compiler. Each operator has a
plain-torch default, which a kernel library overrides for its device.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("torch_bls", "DEF")
# conda-forge's pyg-lib comes with torch 2.7, which has no such tag.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
_NO_KERNELS = "there are no kernels for this device", "use the CPU or CUDA"
_REINSTALL = "reinstall torch_bls (`pip install -v --no-cache-dir` shows the build)"

#: For each device type, the kernel library in use.
KERNELS: dict[str, str] = {}
_FAULTS: dict[str, tuple[str, str]] = {}  # why there is none, and the remedy
_warned: set[torch.device] = set()
_launch_faults: dict[int, str | None] = {}  # for each GPU that was tried


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator that runs Python code, opaque to ``torch.compile``."""
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torch_bls::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.torch_bls, name).default


def declare(schema: str) -> Any:
    """Registers a kernel that is called only eagerly, and where ``has_kernels``."""
    return getattr(torch.ops.torch_bls, _LIBRARY.define(schema)).default


_probe = declare("probe(Tensor like) -> Tensor")


def _try_launch(index: int) -> None:
    _probe(torch.empty(0, device=torch.device("cuda", index)))


def _fault(device: torch.device) -> str | None:
    """Why the device has no kernels. A library that loads may still not launch."""
    if device.type not in KERNELS:
        return _FAULTS.get(device.type, _NO_KERNELS)[0]
    if device.type != "cuda":
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    if index not in _launch_faults:
        try:
            _try_launch(index)
            _launch_faults[index] = None
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            _launch_faults[index] = f"a trial launch failed on cuda:{index} ({reason})"
    return _launch_faults[index]


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    return _fault(device) is None


def uses_kernels(device: torch.device) -> bool:
    """As :func:`has_kernels`, but says once for each device if plain torch runs."""
    if _fault(device) is None:
        return True
    if device not in _warned:
        _warned.add(device)
        warnings.warn(f"torch_bls on '{device.type}': {describe(device)}", stacklevel=1)
    return False


def kernels_check_indices(tensor: Tensor) -> bool:
    """Whether a bad index makes the kernels raise. Only the CPU's can."""
    return tensor.is_cpu and "cpu" in KERNELS


def is_eager() -> bool:
    """Whether nothing traces the code, and plain reverse mode differentiates it."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def describe(device: torch.device) -> str:
    fault = _fault(device)
    if fault is None:
        return f"compiled ({KERNELS[device.type]})"
    remedy = _FAULTS.get(device.type, _NO_KERNELS)[1]
    if device.type in KERNELS:
        remedy = (
            "reinstall torch_bls with an nvcc that your driver supports, and with this "
            "GPU in TORCH_CUDA_ARCH_LIST (7.5 or later)"
        )
    return f"plain torch, which is much slower, because {fault}. For speed, {remedy}."


def _why_not_built(name: str) -> tuple[str, str]:
    """The cause and the remedy that setup.py left in the library's place."""
    note = Path(__file__).with_name("_not_built.json")
    faults = json.loads(note.read_text()) if note.exists() else {}
    if name not in faults:
        return "the kernels were not built", _REINSTALL
    cause, remedy = faults[name]
    return f"the kernels were not built: {cause}", f"{remedy}, and then {_REINSTALL}"


def _load(device: str, names: list[str]) -> None:
    for name in names:
        path = Path(__file__).with_name(f"_{name}.abi3.so")
        if not path.exists():
            _FAULTS[device] = _why_not_built(name)
            continue
        try:
            torch.ops.load_library(path)
        except OSError as error:
            cause = f"{path.name} did not load ({error.__cause__ or error})"
            _FAULTS[device] = cause, _REINSTALL
        else:
            KERNELS[device] = name
            return


# torch's own choice of instruction set, which ATEN_CPU_CAPABILITY can lower.
_CHOICES = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
_load("cpu", [*_CHOICES.get(torch.backends.cpu.get_cpu_capability(), []), "portable"])
if torch.version.cuda:
    _load("cuda", ["cuda"])
