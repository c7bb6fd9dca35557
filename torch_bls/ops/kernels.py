"""The operators that ``csrc/`` implements: schema, stand-in and result shape."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from .library import define, with_warning

_EDGES = "Tensor begin, Tensor end, Tensor col, Tensor? slot, Tensor? keep"
_CSR = "(Tensor ptr, Tensor col, Tensor id)"


def _per_row(begin: Tensor, *args: Any) -> Tensor:
    values = args[4]
    if values is None:
        return begin.new_empty(begin.size(0), 1, dtype=torch.float32)
    return values.new_empty(begin.size(0), *values.shape[1:])


def _per_edge(begin: Tensor, end: Tensor, col: Tensor, *args: Any) -> Tensor:
    values = next(arg for arg in args[2:] if arg is not None)
    return values.new_empty(col.size(0), values.size(1))


def empty_csr(like: Tensor, num_rows: int, size: int) -> tuple[Tensor, ...]:
    shapes = (3, num_rows + 1), (size,), (size,)
    return tuple(like.new_empty(shape, dtype=torch.int32) for shape in shapes)


def empty_mask(col: Tensor) -> Tensor:
    return col.new_empty(col.shape, dtype=torch.bool)


select = define(
    "select(Tensor begin, Tensor end, Tensor col, Tensor source, Tensor target,"
    " int numerator, int denominator) -> Tensor",
    with_warning(reference.select),
    lambda begin, end, col, *_: empty_mask(col),
)
aggregate = define(
    f"aggregate({_EDGES}, Tensor x, Tensor? weight, Tensor? row_scale,"
    " Tensor? col_scale, Tensor? gate, float slope) -> Tensor",
    with_warning(reference.aggregate),
    _per_row,
)
scatter = define(
    f"scatter({_EDGES}, Tensor x, Tensor? weight, Tensor? row_scale,"
    " Tensor? col_scale, Tensor? gate, float slope, SymInt num_cols) -> Tensor",
    reference.scatter,  # Only the CPU has a use for it.
    lambda *args: args[5].new_empty(args[-1], *args[5].shape[1:]),
)
score = define(
    f"score({_EDGES}, Tensor source, Tensor target, Tensor? att, float slope)"
    " -> Tensor",
    with_warning(reference.score),
    _per_edge,
)
softmax = define(
    f"softmax({_EDGES}, Tensor? source, Tensor? target, Tensor? edge, float slope,"
    " Tensor? alpha, Tensor? grad) -> Tensor",
    with_warning(reference.softmax),
    _per_edge,
)
row_sum = define(
    f"row_sum({_EDGES}, Tensor? value) -> Tensor",
    with_warning(reference.row_sum),
    _per_row,
)

# On a GPU the references of these three are what is meant to run.
compress = define(
    "compress(Tensor row, Tensor col, int num_rows, int num_cols, bool loops)"
    f" -> {_CSR}",
    reference.compress,
    lambda row, col, rows, cols, loops: empty_csr(
        row, rows, row.size(0) + (rows if loops else 0)
    ),
)
transpose = define(
    f"transpose(Tensor ptr, Tensor col, int num_cols) -> {_CSR}",
    reference.transpose,
    lambda ptr, col, num_cols: empty_csr(col, num_cols, col.size(0)),
)
fingerprint = define(
    "fingerprint(Tensor tensor) -> Tensor",
    reference.fingerprint,
    lambda tensor: tensor.new_empty(1, dtype=torch.int64),
)
