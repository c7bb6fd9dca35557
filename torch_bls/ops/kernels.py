"""The operators that ``csrc/`` implements. ``csrc/kernels.h`` gives their formulas."""

import torch
from torch import Tensor

from . import reference
from .library import declare, define

LOOPS, ADDED, GIVEN, TRANSPOSED = 1, 2, 4, 8  # the bits of `flags`
SCALAR, ADDITIVE, DOT = range(3)  # the kinds of attention score

_ROWS = "Tensor ptr, Tensor col, Tensor? slot, int num_cols, int flags"
_EDGES = f"{_ROWS}, Tensor[] selection, Tensor[] blocks"
ATTENTION = (
    "int score, int heads, Tensor key, Tensor query, Tensor value, Tensor? att,"
    " Tensor? edge, float slope, float dropout, Tensor? seed"
)
_CSR = "(Tensor ptr, Tensor col, Tensor id)"

select = declare(
    "select(Tensor ptr, Tensor col, bool loops, Tensor source, Tensor target,"
    " int numerator, int denominator, Tensor? active, bool with_mask)"
    " -> (Tensor threshold, Tensor degree, Tensor? mask)"
)
degree = declare(f"degree({_EDGES}) -> Tensor")
mask = declare(f"mask({_EDGES}) -> Tensor")
aggregate = declare(
    f"aggregate({_EDGES}, Tensor x, Tensor? weight, Tensor? row_scale,"
    " Tensor? col_scale, Tensor? base, Tensor? base_scale, ScalarType dtype,"
    " int first, int last) -> Tensor"
)
edge_dots = declare(f"edge_dots({_EDGES}, Tensor source, Tensor target) -> Tensor")
attend = declare(
    f"attend({_EDGES}, {ATTENTION}, Tensor? bias, bool with_plain)"
    " -> (Tensor out, Tensor? plain, Tensor softmax)"
)
attention_terms = declare(
    "attention_terms(Tensor softmax, Tensor plain, Tensor grad, Tensor? query)"
    " -> Tensor"
)
attend_backward = declare(
    f"attend_backward({_EDGES}, {ATTENTION}, Tensor grad, Tensor terms)"
    " -> (Tensor own, Tensor? value, Tensor? edge, Tensor? query)"
)
# Only the CPU has these.
plan_blocks = declare(f"plan_blocks({_ROWS}, int row_bytes, bool slots) -> Tensor[]")
empty = declare("empty(Tensor like, int rows, int width) -> Tensor")
product = declare(
    "product(Tensor[] xs, Tensor[] weights, Tensor? bias, bool transposed, int rows)"
    " -> Tensor"
)
weight_gradients = declare(
    "weight_gradients(Tensor grad, Tensor[] xs, bool with_bias) -> Tensor[]"
)
used_rows = declare("used_rows(Tensor grad) -> int")
binary_cross_entropy = declare(
    "binary_cross_entropy(Tensor logits, Tensor rows, Tensor y, Tensor weight)"
    " -> (Tensor loss, Tensor gradient)"
)


def _empty_csr(like: Tensor, num_rows: int) -> tuple[Tensor, ...]:
    sizes = num_rows + 1, like.size(0), like.size(0)
    return tuple(like.new_empty(size, dtype=torch.int32) for size in sizes)


# On a GPU the references of these three are what is meant to run.
compress = define(
    f"compress(Tensor row, Tensor col, int num_rows, int num_cols) -> {_CSR}",
    reference.compress,
    lambda row, col, num_rows, num_cols: _empty_csr(col, num_rows),
)
transpose = define(
    f"transpose(Tensor ptr, Tensor col, Tensor? id, int num_cols) -> {_CSR}",
    reference.transpose,
    lambda ptr, col, id, num_cols: _empty_csr(col, num_cols),
)
fingerprint = define(
    "fingerprint(Tensor tensor) -> Tensor",
    reference.fingerprint,
    lambda tensor: tensor.new_empty(1, dtype=torch.int64),
)
