"""Finding a batch's labelled rows and its meta rows, without waiting for a GPU.

The Python functions run on a GPU, and wherever the CPU's kernels were not built.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .library import define

_HIGHEST = torch.iinfo(torch.long).max


class Readback:
    """Numbers that the host needs from a device, all fetched in one wait."""

    def __init__(self) -> None:
        self._asked: list[tuple[Tensor, list[float]]] = []

    def ask(self, figures: Tensor) -> Callable[[], list[float]]:
        """The first call of any result fetches all that has been asked for."""
        if figures.is_cpu:
            return figures.tolist
        answer: list[float] = []
        self._asked.append((figures, answer))
        return lambda: answer or self._fetch(answer)

    def _fetch(self, wanted: list[float]) -> list[float]:
        asked, self._asked = self._asked, []
        values = iter(torch.cat([figures.double() for figures, _ in asked]).tolist())
        for figures, answer in asked:
            answer.extend(next(values) for _ in range(len(figures)))
        return wanted


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host need not wait for the device."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _labelled_rows(
    y: Tensor, rows: Tensor, limit: int, ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The members of a set that lie below ``limit`` and have a label.

    Returns:
        A table whose first columns hold, for each of those, its row, its label, its
        position in the set and its global id. And twelve figures: the number of those,
        of all members below ``limit``, of indices out of range, and of rows below
        ``limit`` without a label; then the table's four minima and its four maxima.
    """
    if rows.dtype == torch.bool:
        is_member = F.pad(rows[:limit], (0, 1))
        rows = torch.arange(len(is_member), device=y.device)
        is_invalid = torch.zeros_like(is_member)
    else:
        is_invalid = (rows < 0) | (rows >= len(y))
        is_member = F.pad((rows < limit) & ~is_invalid, (0, 1))
        rows = F.pad(rows.clamp(0, len(y)), (0, 1))
    labels = F.pad(y, (0, 1))[rows]
    ids = rows if ids is None else F.pad(ids, (0, 1))[rows]
    table = torch.stack([rows, labels, is_member.cumsum(0) - 1, ids])
    is_known = is_member & (labels >= 0)
    counts = [mask.sum() for mask in (is_known, is_member, is_invalid, y[:limit] < 0)]
    low, high = table.where(is_known, _HIGHEST), table.where(is_known, -1)
    figures = torch.cat([torch.stack(counts), low.amin(dim=1), high.amax(dim=1)])
    return table[:, (~is_known).byte().argsort(stable=True)], figures


def _locate(wanted: Tensor, ids: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """The row of each wanted id or -1, and for each row whether its id is wanted.

    Of equal ids, the first is taken, unless one stands where a loader puts the meta
    set: in the ``len(wanted)`` rows from ``start``.
    """
    size, rows = len(ids), torch.arange(len(ids), device=ids.device)
    known = torch.cat([wanted.sort().values, wanted.new_full((1,), _HIGHEST)])
    slot = torch.searchsorted(known, ids)
    is_wanted = known[slot] == ids
    is_in_place = (start <= rows) & (rows < start + len(wanted))
    rank = (rows + size * ~is_in_place).where(is_wanted, 2 * size)
    best = torch.full_like(known, 2 * size).scatter_reduce_(0, slot, rank, "amin")
    best = best[torch.searchsorted(known, wanted)]
    return (best % max(size, 1)).where(best < 2 * size, -1), is_wanted


labelled_rows = define(
    "labelled_rows(Tensor y, Tensor rows, int limit, Tensor? ids) -> (Tensor, Tensor)",
    _labelled_rows,
    lambda y, *_: (
        y.new_empty(4, torch.library.get_ctx().new_dynamic_size()),
        y.new_empty(12),
    ),
)
locate = define(
    "locate(Tensor wanted, Tensor ids, int start) -> (Tensor, Tensor)",
    _locate,
    lambda wanted, ids, start: (
        torch.empty_like(wanted),
        torch.empty_like(ids, dtype=torch.bool),
    ),
)
