"""What one call of a layer leaves for the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.graph import Graph
from .conv_call import ConvCall
from .neighborhood import PseudoLabels
from .probe import Probe


class LayerCall(NamedTuple):
    labels: PseudoLabels
    probe: Probe | None
    num_targets: int | None
    graph: Graph | None  # These two only where the layer was given a pair.
    pair: tuple[Tensor, Tensor] | None

    @staticmethod
    def of(
        call: ConvCall, labels: PseudoLabels, probe: Probe | None, graph: Graph | None
    ) -> "LayerCall":
        if not call.is_bipartite:
            return LayerCall(labels, probe, call.num_targets, None, None)
        # Scoring must not keep the features alive.
        pair = call.source.detach(), call.target.detach()
        kept = pair if torch.is_grad_enabled() else None
        return LayerCall(labels, probe, labels.target.size(0), graph, kept)
