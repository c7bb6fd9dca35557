"""Computing what follows from a graph once, for as long as the graph lives."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import kernels
from .streams import Kept, is_capturing

T = TypeVar("T")

_ENTRIES_PER_TENSOR = 16  # bounds the memory behind many views of one tensor
_entries = WeakIdKeyDictionary()
_lock = threading.Lock()


def index_tensors(adjacency: Tensor) -> tuple[Tensor, ...]:
    """The dense tensors that hold the structure of a tensor of any layout."""
    if adjacency.layout == torch.sparse_coo:
        return (adjacency._indices(),)
    if adjacency.layout == torch.sparse_csr:
        return adjacency.crow_indices(), adjacency.col_indices()
    if adjacency.layout == torch.sparse_csc:
        return adjacency.ccol_indices(), adjacency.row_indices()
    return (adjacency,)


def owner_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _fingerprint(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return int(kernels.fingerprint(tensor))
    if tensor.dim() != 2:
        return _fingerprint(tensor.contiguous())
    if tensor.t().is_contiguous():
        return _fingerprint(tensor.t())
    return hash(tuple(_fingerprint(row) for row in tensor))


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _state(tensor: Tensor, may_hash: bool) -> Hashable:
    """Something that changes when the tensor is edited, or ``None`` if unknown.

    Edits through NumPy leave the version counter alone, so CPU tensors are hashed
    in full. On a GPU a hash costs a synchronisation, and only inference tensors,
    which have no counter, pay it.
    """
    if (
        may_hash
        and (tensor.is_cpu or tensor.is_inference())
        and not is_capturing(tensor)
    ):
        return tuple(_fingerprint(part) for part in index_tensors(tensor))
    return version_of(tensor)


def _place(tensor: Tensor) -> Hashable:
    parts = index_tensors(tensor)
    return tensor.shape, *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in parts)


def outside_inference_mode(compute: Callable[[], T]) -> T:
    """``compute()``, in tensors that training may reuse."""
    if not torch.is_inference_mode_enabled():
        return compute()
    with torch.inference_mode(False):
        return compute()


def derive(
    key: Hashable,
    tensors: Sequence[Tensor],
    compute: Callable[[], T],
    may_hash: bool = True,
) -> T:
    """``compute()``, reused while the tensors are the same and unedited.

    The result is dropped with the first tensor, so it must not refer to it.
    """
    owners = [owner_of(tensor) for tensor in tensors]
    key = (key, *(_place(tensor) for tensor in tensors))
    states = [_state(tensor, may_hash) for tensor in tensors]
    with _lock:
        entries: dict[Hashable, Any] = _entries.setdefault(owners[0], {})
        entry = entries.get(key)
    if entry is not None:
        references, old_states, value = entry
        same = all(r() is o for r, o in zip(references, owners, strict=True))
        if same and all(
            new is None or new == old
            for new, old in zip(states, old_states, strict=True)
        ):
            return value.get()
    value = outside_inference_mode(compute)
    if is_capturing(tensors[0]):
        return value
    with _lock:
        entries[key] = [weakref.ref(owner) for owner in owners], states, Kept(value)
        if len(entries) > _ENTRIES_PER_TENSOR:
            del entries[next(iter(entries))]
    return value
