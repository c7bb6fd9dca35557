"""Selection in plain torch, for ``torch.export`` and ONNX."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATConv

from ..ops import reference
from ..ops.select import as_fraction
from .conv_call import ConvCall
from .neighborhood import pseudo_labels


def select(layer: Any, call: ConvCall) -> Tensor | None:
    """The mask of the kept edges, from the kernel's plain-torch twin."""
    if not call.has_features:
        return None
    if isinstance(call.conv, GATConv) and torch.onnx.is_in_onnx_export():
        # GATConv asks whether it has any edge. This lets its added loops answer, and
        # leaves no limit in the ONNX graph.
        torch._check(call.target.size(0) >= 2)
    if layer.rho == 1:
        return None
    prob_source, prob_target = pseudo_labels(layer.classifier, call).probabilities()
    source, target = call.ends()
    keep = ~layer.supervised
    if not call.is_bipartite:
        # Self loops are kept and do not count, so they go to a spare row.
        is_loop = source == target
        keep = keep | is_loop
        target = torch.where(is_loop, 0, target + 1)
        prob_target = torch.cat([prob_target[:1], prob_target])
    rho = as_fraction(layer.rho)
    return keep | reference.kept_edges(source, target, prob_source, prob_target, *rho)
