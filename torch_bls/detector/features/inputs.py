"""What the network and the trees read about each node."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from .relations import degree, neighbor_mean

CHUNK = 4096  # nodes that are scored at a time
_MAX_VALUES = 2**25  # that are averaged at a time


class Context(NamedTuple):
    """The mean features at one and two hops in a relation.

    Only the nodes with neighbours have a row of their own. In a sparse graph of
    many relations, that is a small share.
    """

    row: Tensor  # [N]; 0 for a node without neighbours
    means: Tensor  # [rows, 2, D], float16

    @classmethod
    def of(cls, relation: csr_array, own: Tensor) -> "Context":
        is_linked = degree(relation) > 0
        row = is_linked.cumsum(0, dtype=torch.int32) * is_linked
        ptr = np.r_[0, np.unique(relation.indptr)].astype(relation.indptr.dtype)
        size = len(ptr) - 1
        first = csr_array((relation.data, relation.indices, ptr), (size, len(own)))
        columns = row.numpy()[relation.indices]
        second = csr_array((relation.data, columns, ptr), (size, size))
        means = torch.empty(size, 2, own.size(1), dtype=torch.float16)
        step = max(_MAX_VALUES // len(own), 1)
        for part, out in zip(own.split(step, 1), means.split(step, 2), strict=True):
            out[:, 0] = near = neighbor_mean(first, part)
            out[:, 1] = neighbor_mean(second, near)
        return cls(row, means)


class Rows(NamedTuple):
    """The inputs of some nodes."""

    own: Tensor  # [M, D]
    context: Tensor  # [M, 2, relations, D], float16
    labels: Tensor  # [M, L]

    def take(self, index: Tensor) -> "Rows":
        return Rows(*(part.index_select(0, index) for part in self))


class Inputs(NamedTuple):
    """The inputs of all nodes."""

    own: Tensor  # [N, D]: encoded features and degrees
    relations: list[csr_array]
    contexts: list[Context]  # for each relation
    labels: Tensor  # [N, L]: the label features

    def rows(self, nodes: Tensor) -> Rows:
        shape = len(nodes), 2, len(self.contexts), self.own.size(1)
        context = torch.empty(shape, dtype=torch.float16)
        for number, (row, means) in enumerate(self.contexts):
            context[:, :, number] = means.index_select(0, row[nodes])
        return Rows(self.own[nodes], context, self.labels[nodes])
