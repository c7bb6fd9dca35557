"""Sets of rows, given as masks or indices, with their labels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.inputs import as_index, as_labels, check_set
from ..ops.rows import Readback, labelled_rows, moved


class Nodes(NamedTuple):
    """The labelled nodes of a set."""

    ids: Tensor
    y: Tensor
    position: Tensor  # of each in the set as it was given
    global_ids: Tensor  # by which the reweighter remembers them
    size: int  # of that set
    num_rows: int  # that a per-node tensor needs to cover them
    num_classes: int
    has_benign: bool
    num_nodes: int  # that `y` covered
    num_unknown: int  # among those, in the set or not, that lie below the limit
    id_range: tuple[int, int]  # the lowest and the highest global id


def labelled(name: str, nodes: Tensor, y: Tensor, limit: int | None = None) -> Nodes:
    """The rows of a set, below ``limit``, that have a label."""
    return ask_labelled(Readback(), name, nodes, y, limit)()


def ask_labelled(
    host: Readback,
    name: str,
    nodes: Tensor,
    y: Tensor,
    limit: int | None = None,
    global_ids: Tensor | None = None,
) -> Callable[[], Nodes]:
    """As :func:`labelled`, but it waits for the device only when it is called."""
    check_set(name, nodes, len(y))
    rows = moved(nodes if nodes.dtype == torch.bool else nodes.long(), y.device)
    limit, labels = len(y) if limit is None else min(limit, len(y)), as_labels(y, False)
    table, figures = labelled_rows(
        labels.contiguous(), rows.contiguous(), limit, global_ids
    )
    answer, fractions = host.ask(figures), None
    if y.is_floating_point():
        fractions = host.ask((y.frac().abs() > 0).sum().view(1))

    def finish() -> Nodes:
        count, size, invalid, unknown, *bounds = map(int, answer())
        (_, low, _, first_id), (last, high, _, last_id) = bounds[:4], bounds[4:]
        if invalid or (fractions and any(fractions())):  # These two raise the error.
            as_labels(y.index_select(0, as_index(name, rows, len(y), limit)))
        columns = (table if table.size(1) == count else table[:, :count]).unbind()
        sizes = size, last + 1, high + 1, low == 0, len(y), unknown
        return Nodes._make((*columns, *sizes, (first_id, last_id)))

    return finish


def check_weights(name: str, weight: Tensor) -> Tensor:
    if not ((weight >= 0) & weight.isfinite()).all():
        raise ValueError(f"{name} must be finite and not negative at the training rows")
    return weight


def ask_bounds(host: Readback, values: Tensor) -> Callable[[], list[float]]:
    """The lowest and the highest value; NaN if any is, and -1 if there is none."""
    if values.numel() == 0:
        return lambda: [-1, -1]
    return host.ask(torch.stack(values.aminmax()))
