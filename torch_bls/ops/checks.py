"""Checks of index tensors, with messages that name the fault."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def diagnosed_by(check: Callable[[], None]) -> Iterator[None]:
    """Runs the slow check that names a fault only once a kernel has hit one."""
    try:
        yield
    except RuntimeError:
        check()
        raise


def check_index_type(name: str, index: object) -> None:
    if not isinstance(index, Tensor):
        raise TypeError(f"'{name}' must be a tensor (got {type(index).__name__})")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"'{name}' must be int32 or int64 (got {index.dtype})")


def check_range(name: str, index: Tensor, size: int) -> None:
    if index.numel() == 0:
        return
    low, high = torch.stack(index.aminmax()).tolist()
    if low < 0 or high >= size:
        raise IndexError(
            f"'{name}' holds the index {low if low < 0 else high}, "
            f"which is out of range for {size} nodes"
        )


def check_same_device(**tensors: Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"'{name}' on {t.device}" for name, t in tensors.items())
        raise ValueError(f"Expected one device, but found {places}")


def check_csr(rowptr: Tensor, col: Tensor, num_cols: int) -> None:
    first, last = int(rowptr[0]), int(rowptr[-1])
    if first != 0 or last != len(col):
        raise ValueError(
            f"'rowptr' must run from 0 to the number of edges, {len(col)} "
            f"(got {first} to {last})"
        )
    falls = (rowptr[1:] < rowptr[:-1]).nonzero()
    if len(falls):
        raise ValueError(
            f"'rowptr' must not decrease, as it does at row {int(falls[0])}"
        )
    check_range("col", col, num_cols)
