"""The detector's network: one round of selection, then a residual MLP.

It averages encoded features, which need no gradient. So neighbours are selected
and averaged ahead of the steps, and a mini-batch is just some rows: exact, and
with no neighbour sampling.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import GELU, Dropout, LayerNorm, Linear, Module, ModuleList, Sequential

from ...ops import select_neighbors
from ...ops.dense import linear
from ..features.encoder import piecewise_linear
from ..features.inputs import CHUNK, Inputs, Rows
from ..features.relations import neighbor_mean

_BINS, _WIDTH, _BLOCKS, _DROPOUT = 24, 128, 2, 0.2
_LABEL_DROPOUT = 0.2  # the training nodes without label features, as in a new graph


class Network(Module):
    """Takes the numbers of own inputs, of relations and of label features."""

    centre: Tensor
    scale: Tensor

    def __init__(self, widths: tuple[int, int, int], rho: float) -> None:
        super().__init__()
        own, relations, labels = widths
        self.rho = rho
        # A table without links has no context, and a linear layer needs a column.
        context = max(own * relations * (2 + (rho < 1)) + labels, 1)
        self.own = Linear(own * _BINS, _WIDTH)
        self.context = Linear(context, _WIDTH, bias=False)
        self.pseudo_head = Linear(_WIDTH, 1)
        self.blocks = ModuleList(
            Sequential(
                LayerNorm(_WIDTH),
                Linear(_WIDTH, _WIDTH),
                GELU(),
                Dropout(_DROPOUT),
                Linear(_WIDTH, _WIDTH),
            )
            for _ in range(_BLOCKS)
        )
        self.norm, self.head = LayerNorm(_WIDTH), Linear(_WIDTH, 1)
        self.register_buffer("centre", torch.zeros(context))
        self.register_buffer("scale", torch.ones(context))

    @classmethod
    def for_rows(cls, rows: Rows, rho: float) -> "Network":
        """A new network that standardises the context as these rows have it."""
        _, _, relations, own = rows.context.shape
        self = cls((own, relations, rows.labels.size(1)), rho)
        # Until there is a selection, the full means stand in for the selected ones.
        context = _context(rows, rows.context[:, 0, : relations if rho < 1 else 0])
        self.centre = context.mean(dim=0)
        self.scale = (context - self.centre).square().mean(0).sqrt().clamp(min=0.01)
        return self

    def forward(self, rows: Rows, selected: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the pseudo logits, given the rows' :meth:`selected_means`."""
        if self.training:
            dropped = torch.rand(len(selected), 1) < _LABEL_DROPOUT
            rows = rows._replace(labels=rows.labels.masked_fill(dropped, 0))
        context = _context(rows, selected).to(self.centre.device)
        own, pseudo = self._embed(rows.own)
        context = context.sub_(self.centre).div_(2 * self.scale)
        h = own + linear([context], [self.context.weight], None)
        h = F.dropout(h, _DROPOUT, self.training)
        for block in self.blocks:
            h = h + block(h)
        return self.head(self.norm(h).relu()).squeeze(1), pseudo

    def _embed(self, own: Tensor) -> tuple[Tensor, Tensor]:
        bins = piecewise_linear(own.to(self.centre.device), _BINS)
        h = linear([bins], [self.own.weight], self.own.bias)
        return h, self.pseudo_head(h.relu()).squeeze(1)

    @torch.no_grad()
    def pseudo_labels(self, inputs: Inputs, nodes: Tensor) -> Tensor:
        """``[N]``, from own features alone. Only ``nodes`` and neighbours get one."""
        needed = np.zeros(len(inputs.own), bool)
        for relation in inputs.relations:
            needed[nodes.numpy()] = needed[relation[nodes.numpy()].indices] = True
        prob = torch.zeros(len(needed))
        for part in torch.from_numpy(needed.nonzero()[0]).split(CHUNK):
            prob[part] = self._embed(inputs.own[part])[1].sigmoid().cpu()
        return prob

    def select(self, neighbors: csr_array, prob: Tensor, nodes: Tensor) -> Tensor:
        """The mask of kept entries in the rows that a relation has for ``nodes``."""
        rowptr, col = map(torch.from_numpy, (neighbors.indptr, neighbors.indices))
        return select_neighbors(rowptr, col, (prob, prob[nodes]), self.rho)

    def selected_means(self, inputs: Inputs, prob: Tensor, nodes: Tensor) -> Tensor:
        """``[M, relations, D]``: the mean features of the selected neighbours."""
        relations = inputs.relations if self.rho < 1 else []  # The context has these.
        shape = len(nodes), len(relations), inputs.own.size(1)
        means = torch.empty(shape, dtype=torch.float16)
        for number, relation in enumerate(relations):
            neighbors = relation[nodes.numpy()]
            neighbors.data *= self.select(neighbors, prob, nodes).numpy()
            neighbors.eliminate_zeros()
            means[:, number] = neighbor_mean(neighbors, inputs.own)
        return means

    @torch.no_grad()
    def logits(self, rows: Rows, selected: Tensor) -> Tensor:
        parts = torch.arange(len(selected)).split(CHUNK)
        return torch.cat([self(rows.take(p), selected[p])[0].cpu() for p in parts])


def _context(rows: Rows, selected: Tensor) -> Tensor:
    parts = rows.context.flatten(1), selected.flatten(1), rows.labels
    context = torch.cat(parts, dim=1)
    return context if context.size(1) else context.new_zeros(len(context), 1)
