"""The processes that share a batch under DistributedDataParallel."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Ranks:
    """One step's view of the joined batch. A single process is its own."""

    def __init__(self, rows: int, device: torch.device, distributed: bool) -> None:
        shared = distributed and dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if shared else 1
        self._rank, self._rows = dist.get_rank() if shared else 0, [rows]
        if self.count > 1:
            own = torch.zeros(self.count, dtype=torch.long, device=device)
            own[self._rank] = rows
            self._rows = self.sum(own).tolist()
        self.rows = sum(self._rows)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        dtype = torch.int32 if tensor.dtype == torch.bool else tensor.dtype
        total = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(tensor.dtype)

    def mean(self, tensor: Tensor, size: int) -> Tensor:
        """The mean of all, from each rank's mean over its ``size`` nodes."""
        if self.count == 1:
            return tensor
        total = self.sum(F.pad(tensor.flatten() * size, (0, 1), value=size))
        return (total[:-1] / total[-1]).view_as(tensor)

    def join(self, values: Tensor) -> Tensor:
        """A value for each training node of every rank, in the order of the ranks."""
        if self.count == 1:
            return values
        joined = values.new_zeros(self.rows, *values.shape[1:])
        self.own(joined).copy_(values)
        return self.sum(joined)

    def gather(self, values: Tensor) -> Tensor:
        """As ``join``, for any number of values from each rank."""
        return Ranks(len(values), values.device, self.count > 1).join(values)

    def own(self, joined: Tensor) -> Tensor:
        return joined if self.count == 1 else joined.split(self._rows)[self._rank]
