"""A device that is not the CPU but computes on it, and notes each wait for it.

Its tensors call themselves "meta", so the package takes the paths that it takes on a
GPU. An operator without a CUDA kernel runs its plain-torch twin, as it does there.
"""

import contextlib
import re
import traceback
from unittest import mock

import torch
from helpers import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_bls.ops.library import KERNELS

DEVICE = torch.device("meta")
_SOURCES = [ROOT / "csrc/ops.cpp", *(ROOT / "csrc/cuda").glob("*.cu")]
_CUDA_KERNELS = re.findall(r'impl\("(\w+)"', "".join(p.read_text() for p in _SOURCES))
# Their results, or the sizes of them, must be known to the host.
_WAITS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "isin"}
_WAITS |= {"masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        with torch._C._DisableTorchDispatch():
            self = torch.Tensor._make_wrapper_subclass(
                *(cls, values.shape, values.stride(), values.storage_offset()),
                dtype=values.dtype,
                device=DEVICE,
            )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, *args):
        raise RuntimeError("Use this tensor within pretend_gpu()")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.held})"


class _Dispatch(TorchDispatchMode):
    """``waits`` lists the operator and the place of each wait."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Remote)]
        device = kwargs.get("device") or (DEVICE if given else None)
        if not given and device != DEVICE:
            return op(*args, **kwargs)
        if op.namespace == "torch_bls" and name not in _CUDA_KERNELS:
            with self:
                twin = torch._C.DispatchKey.CompositeExplicitAutograd
                return op._op_dk(twin, *args, **kwargs)
        if _waits(name, args, kwargs, device):
            own = [f for f in traceback.extract_stack() if "torch_bls" in f.filename]
            self.waits.append(f"{name} in {own[-1].name if own else 'the caller'}")

        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        out, same = op(*args, **kwargs), {id(t.held): t for t in given}
        if device != DEVICE:
            return out
        return tree_map_only(
            torch.Tensor, lambda t: same[id(t)] if id(t) in same else Remote(t), out
        )


@contextlib.contextmanager
def pretend_gpu():
    """Yields the list of waits. torch has no autocast for this device."""
    with (
        mock.patch("torch.autocast", return_value=contextlib.nullcontext()),
        mock.patch("torch.is_autocast_enabled", return_value=False),
        mock.patch.dict(KERNELS, {DEVICE.type: "pretended"}),
        _Dispatch() as mode,
    ):
        yield mode.waits


def _waits(name, args, kwargs, device):
    if name == "_to_copy":  # Only a copy from the host can be told not to wait.
        is_upload = device == DEVICE and not isinstance(args[0], Remote)
        return device != DEVICE or (is_upload and not kwargs.get("non_blocking"))
    if name in ("index", "index_put", "index_put_"):
        return any(i is not None and i.dtype == torch.bool for i in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITS
