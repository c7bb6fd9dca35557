"""Reading the arguments of one step, in one wait for the device.

The checks first read only a few summary numbers of the whole batch, such as its
lowest and highest logit. If those look wrong, a slower check reads the rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.checks import check_index_type
from ..ops.inputs import as_global_ids, check_set
from ..ops.rows import Readback, locate, moved
from .checks import SLICING_ADVICE, are_suspect
from .labels import Labels, NodeType, as_ends
from .nodes import Nodes, ask_bounds, ask_labelled, check_weights
from .suspicion_rule import Suspicion


class Step(NamedTuple):
    logits: Tensor
    y: Tensor
    labels: Labels
    meta: Nodes | None
    is_meta: Tensor  # for each row of `y`
    weight: Tensor | None  # the user's, for each training row
    global_ids: Tensor | None  # of each row of `y`; None: row i is node i
    batch_size: int | None
    has_n_id: bool
    has_suspect_logits: bool
    has_cleared_frauds: bool


def read_step(
    logits: Tensor,
    y: Tensor,
    index: Tensor,
    meta: Tensor | None,
    n_id: Tensor | None,
    batch_size: int | None,
    label_index: Tensor | None,
    weight: Tensor | None,
    node_type: NodeType,
    suspicion: Suspicion,
) -> Step:
    host, ids = Readback(), _global_ids(y, n_id, label_index, meta is not None)
    find_meta = _ask_meta(host, meta, y, None if n_id is None else ids, batch_size)
    find_weight = _ask_weight(host, weight, y)
    bounds, cleared = ask_bounds(host, logits), None
    if n_id is None and y.numel() == len(y):
        cleared = host.ask(suspicion.count_cleared(ids, y))
    labels = Labels.read(y, index, label_index, node_type, batch_size, ids, host)
    return Step(
        logits,
        y,
        labels,
        *find_meta(),
        find_weight(labels.train.ids),
        ids,
        batch_size,
        has_n_id=n_id is not None,
        has_suspect_logits=are_suspect(*bounds()),
        has_cleared_frauds=cleared is not None and cleared()[0] > 1,
    )


def _global_ids(
    y: Tensor, n_id: Tensor | None, label_index: Tensor | None, has_meta: bool
) -> Tensor | None:
    if n_id is None:
        ends = None if label_index is None else as_ends(label_index, y)
        return ends[0].contiguous() if ends is not None and len(ends) == 1 else None
    check_index_type("n_id", n_id)
    if n_id.shape != y.shape[:1]:
        advice = f". {SLICING_ADVICE}" if has_meta and n_id.dim() == 1 else ""
        raise ValueError(
            f"'n_id' needs one global id for each of the {len(y)} rows of 'y' "
            f"(got the shape {list(n_id.shape)}){advice}"
        )
    return moved(n_id, y.device).long().contiguous()


def _ask_meta(
    host: Readback,
    meta: Tensor | None,
    y: Tensor,
    n_id: Tensor | None,
    batch_size: int | None,
) -> Callable[[], tuple[Nodes | None, Tensor]]:
    rows, is_meta = meta, None
    if meta is not None and n_id is not None:
        if isinstance(meta, Tensor) and meta.dtype == torch.bool:
            meta = as_global_ids("meta", meta)
        check_set("meta", meta, 0)
        wanted = moved(meta, y.device).long().contiguous()
        rows, is_meta = locate(wanted, n_id, batch_size or 0)
    answer = None if rows is None else ask_labelled(host, "meta", rows, y)

    def finish() -> tuple[Nodes | None, Tensor]:
        try:
            nodes = answer() if answer else None
        except IndexError as error:
            assert rows is not None
            raise _missing(error, rows, n_id, batch_size) from None
        if is_meta is not None:
            return nodes, is_meta
        mask = torch.zeros(len(y), dtype=torch.bool, device=y.device)
        return nodes, mask if nodes is None else mask.index_fill_(0, nodes.ids, True)

    return finish


def _missing(
    error: IndexError, rows: Tensor, n_id: Tensor | None, batch_size: int | None
) -> Exception:
    if n_id is None:
        return IndexError(f"{error}. In a mini-batch, pass 'n_id'. {SLICING_ADVICE}")
    advice = SLICING_ADVICE
    if len(n_id) != batch_size:
        advice = "Give the loader this meta set, as meta= or through add_meta_seeds."
        advice += f" {SLICING_ADVICE}" if batch_size is None else ""
    return ValueError(
        f"{int((rows < 0).sum())} of the {len(rows)} meta nodes are not in this batch. "
        + advice
    )


def _ask_weight(
    host: Readback, weight: Tensor | None, y: Tensor
) -> Callable[[Tensor], Tensor | None]:
    if weight is None:
        return lambda rows: None
    if weight.shape not in ((len(y),), (len(y), 1)):
        raise ValueError(
            f"'weight' needs one value for each of the {len(y)} rows of 'y' "
            f"(got the shape {list(weight.shape)})"
        )
    values = moved(weight.detach().flatten(), y.device)
    bounds = ask_bounds(host, values)

    def finish(rows: Tensor) -> Tensor:
        low, high = bounds()
        is_fine = 0 <= low <= high < math.inf
        return values[rows] if is_fine else check_weights("'weight'", values[rows])

    return finish
