"""Computing what follows from a graph once, for as long as the graph lives."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import kernels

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


def _owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _fingerprint(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return int(kernels.fingerprint(tensor))
    if tensor.dim() != 2:
        return _fingerprint(tensor.contiguous())
    if tensor.t().is_contiguous():
        return _fingerprint(tensor.t())
    return hash(tuple(_fingerprint(row) for row in tensor))


def _state(tensor: Tensor, may_wait: bool) -> Hashable:
    """Something that changes when the tensor is edited, or ``None`` if unknown.

    Edits through NumPy leave the version counter alone, so CPU tensors are hashed
    in full. On a GPU a hash costs a synchronisation, and only inference tensors,
    which have no counter, pay it, if they ``may_wait``.
    """
    if not tensor.is_cpu and not tensor.is_inference():
        return tensor._version
    if tensor.is_cuda and (not may_wait or torch.cuda.is_current_stream_capturing()):
        return None
    return tuple(_fingerprint(part) for part in index_tensors(tensor))


def _place(tensor: Tensor) -> Hashable:
    parts = index_tensors(tensor)
    return tensor.shape, *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in parts)


def derive(
    key: Hashable,
    tensors: Sequence[Tensor],
    compute: Callable[[], T],
    may_wait: bool = True,
) -> T:
    """``compute()``, reused while the tensors are the same and unedited.

    The result is dropped with the first tensor, so it must not refer to it.
    """
    owners = [_owner(tensor) for tensor in tensors]
    key = (key, *(_place(tensor) for tensor in tensors))
    states = [_state(tensor, may_wait) for tensor in tensors]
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
            return value
    with torch.inference_mode(False), torch.no_grad():  # Training may reuse it.
        value = compute()
    with _lock:
        entries[key] = [weakref.ref(owner) for owner in owners], states, value
        if len(entries) > _ENTRIES_PER_TENSOR:
            del entries[next(iter(entries))]
    return value
