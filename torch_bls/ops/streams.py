"""Keeping tensors that were computed on one CUDA stream for use on any other."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# A captured CUDA graph holds addresses, and may be replayed at any later time.
_captured: dict[int, Any] = {}


def is_capturing(tensor: Tensor) -> bool:
    """If so, what is computed from it holds nothing yet, and must not be kept."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _cuda_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (tuple, list)):
        for part in value:
            yield from _cuda_tensors(part)
    elif hasattr(value, "by_target"):
        yield from _cuda_tensors(value.by_target)
    elif getattr(value, "is_cuda", False):
        yield value


class Kept(Generic[T]):
    """Tensors or graphs, which ``get`` makes safe to read on the current stream."""

    def __init__(self, value: T) -> None:
        self._value, self._tensors = value, list(_cuda_tensors(value))
        if self._tensors:
            stream = torch.cuda.current_stream(self._tensors[0].device)
            self._streams, self._ready = {stream}, stream.record_event()

    def get(self) -> T:
        if not self._tensors:
            return self._value
        stream = torch.cuda.current_stream(self._tensors[0].device)
        if is_capturing(self._tensors[0]):  # A capture starts after all earlier work.
            _captured[id(self)] = self
        elif stream not in self._streams:
            stream.wait_event(self._ready)
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._streams.add(stream)
        return self._value
