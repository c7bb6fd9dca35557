"""The detector's network: one round of selection, then a residual MLP.

It averages encoded features, which need no gradient. So neighbours are selected
and averaged for all nodes at once, and a mini-batch is just some rows: exact,
and with no neighbour sampling.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import GELU, Dropout, LayerNorm, Linear, Module, ModuleList, Sequential

from ...ops.graph import Neighbors
from ...ops.select import select_entries
from ..features.encoder import piecewise_linear
from ..features.featurizer import CHUNK, Inputs
from ..features.relations import neighbor_mean

_BINS, _WIDTH, _BLOCKS, _DROPOUT = 24, 128, 2, 0.2
_DEAF_SHARE = 0.2  # of training nodes that hear no label, as in a new graph


class Network(Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, num_own: int, num_heard: int, rho: float) -> None:
        super().__init__()
        self.rho = rho
        self.own = Linear(num_own * _BINS, _WIDTH)
        self.heard = Linear(num_heard, _WIDTH, bias=False)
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
        self.register_buffer("centre", torch.zeros(num_heard))
        self.register_buffer("scale", torch.ones(num_heard))

    @classmethod
    def for_inputs(cls, inputs: Inputs, nodes: Tensor, rho: float) -> "Network":
        """A new network that standardises what these nodes hear."""
        # Until there is a selection, the full means stand in for the selected ones.
        kept = inputs.context[:, 0, : len(inputs.channels) if rho < 1 else 0]
        heard = _heard(inputs, kept, nodes)
        self = cls(inputs.own.size(1), heard.size(1), rho)
        self.centre = heard.mean(dim=0)
        self.scale = (heard - self.centre).square().mean(dim=0).sqrt().clamp(min=0.01)
        return self

    def forward(
        self, inputs: Inputs, kept: Tensor, nodes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits and the pseudo logits of some nodes."""
        deaf = torch.rand(len(nodes), 1) < _DEAF_SHARE if self.training else None
        heard = _heard(inputs, kept, nodes, deaf).to(self.centre.device)
        own, pseudo = self._embed(inputs.own[nodes])
        h = own + self.heard((heard - self.centre) / (2 * self.scale))
        h = F.dropout(h, _DROPOUT, self.training)
        for block in self.blocks:
            h = h + block(h)
        return self.head(self.norm(h).relu()).squeeze(1), pseudo

    def _embed(self, own: Tensor) -> tuple[Tensor, Tensor]:
        h = self.own(piecewise_linear(own.to(self.centre.device), _BINS))
        return h, self.pseudo_head(h.relu()).squeeze(1)

    @torch.no_grad()
    def pseudo_labels(self, inputs: Inputs) -> Tensor:
        """Eq. 4, from a node's own features alone."""
        parts = [self._embed(part)[1].cpu() for part in inputs.own.split(CHUNK)]
        return torch.cat(parts).sigmoid()

    def select(self, channel: Neighbors, prob: Tensor) -> Neighbors:
        """Eq. 5: the neighbours whose pseudo labels are nearest."""
        rho, active = torch.tensor(self.rho, dtype=torch.float64), torch.tensor(True)
        keep = select_entries(channel.graph, (prob, prob), rho, active)
        return Neighbors(channel.graph, keep)

    def kept_means(self, inputs: Inputs) -> Tensor:
        """Eq. 6: ``[N, channels, D]`` means over the selected neighbours."""
        if self.rho == 1:  # They would repeat the context.
            return inputs.context[:, 0, :0]
        prob, kept = self.pseudo_labels(inputs), torch.empty_like(inputs.context[:, 0])
        for number, channel in enumerate(inputs.channels):
            kept[:, number] = neighbor_mean(self.select(channel, prob), inputs.own)
        return kept

    @torch.no_grad()
    def logits(self, inputs: Inputs, kept: Tensor, nodes: Tensor) -> Tensor:
        return torch.cat([self(inputs, kept, n)[0].cpu() for n in nodes.split(CHUNK)])


def _heard(
    inputs: Inputs, kept: Tensor, nodes: Tensor, deaf: Tensor | None = None
) -> Tensor:
    evidence = inputs.evidence[nodes]
    evidence = evidence if deaf is None else evidence.masked_fill(deaf, 0)
    means = [part[nodes].flatten(1) for part in (inputs.context, kept)]
    return torch.cat([*means, evidence], dim=1)
