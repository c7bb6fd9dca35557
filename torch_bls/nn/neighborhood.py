"""Eq. 4-6: neighbourhood-level selection, the three steps of a ``BLSConv``.

A ``ConvCall`` holds a PyG conv and its arguments, among them the representations
``h`` and the edges. An edge runs from a source ``j`` to a target ``i``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ..ops.graph import Graph, Neighbors
from ..ops.select import edge_mask, select
from .conv_call import ConvCall
from .pseudo_classifier import classify


class PseudoLabels(NamedTuple):
    """The ``[N, C]`` logits of ``p``. Without a ``source``, both sides are one."""

    target: Tensor
    source: Tensor | None = None

    def probabilities(self) -> tuple[Tensor, Tensor]:
        """``p`` of the sources and of the targets. Selection passes no gradient."""
        target = _probability(self.target)
        return target if self.source is None else _probability(self.source), target


def _probability(logits: Tensor) -> Tensor:
    logits = logits.detach()
    return logits.sigmoid() if logits.size(1) == 1 else logits.softmax(dim=1)


def pseudo_labels(classifier: Module, call: ConvCall) -> PseudoLabels:
    """Eq. 4: ``p_i = G(h_i, W_g)``, where ``G`` is the pseudo classifier."""
    target, source = classify(classifier, call.features())
    if call.is_pair_reversed and source is not None:
        target, source = source, target
    return PseudoLabels(target, source)


def affinity(p_i: Tensor, p_j: Tensor) -> Tensor:
    """Eq. 5: ``S_ij = 1 - |p_i - p_j|_1``, with one row of each for each edge."""
    return 1 - (p_i - p_j).abs().sum(dim=1)


def filtered_neighborhood(
    graph: Graph, labels: PseudoLabels, rho: Tensor, is_active: Tensor
) -> Neighbors:
    """``N'_i``: the ``ceil(rho * |N_i|)`` neighbours with the highest ``S_ij``.

    It includes those that tie with the last, and all unless ``is_active``. The kernel
    computes :func:`affinity` as it goes, and stores only each node's threshold.
    """
    source, target = labels.probabilities()
    return select(graph, (source, target[: graph.num_targets]), rho, is_active)


def aggregate(
    call: ConvCall,
    kept: Neighbors,
    fused: Callable[[Neighbors], Tensor] | None,
    edge_args: Sequence[str],
) -> Any:
    """Eq. 6: ``h'_i = conv(h_i, {h_j : j in N'_i})``. The conv has ``W`` and ``AGG``.

    ``fused`` is the same conv on our kernels, if it has such a form. Otherwise the
    conv itself runs on the kept edges, and on their rows of its ``edge_args``.
    """
    if fused is not None:
        return fused(kept)
    return call.run(None if kept.selection is None else edge_mask(kept), edge_args)
