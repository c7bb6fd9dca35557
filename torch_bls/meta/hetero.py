"""Labels for the node types of a heterogeneous graph that have none."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn import BLSConv
from ..nn.pseudo_labels import PseudoLabels
from ..ops.aggregate import spread
from ..ops.graph import Graph, Neighbors


def as_key(node_type: str) -> str:
    """A node type as ``to_hetero`` and ``HeteroConv`` spell it in module names."""
    return re.sub(r"[ \-:.#]", "_", node_type)


def edge_type_of(key: str) -> list[str] | None:
    """The edge type in a module name that ``to_hetero`` or ``HeteroConv`` chose."""
    parts = key[1:-1].split("___") if key.startswith("<") else key.split("__")
    return [as_key(part) for part in parts] if len(parts) >= 3 else None


def node_types_of(
    path: str, layer: BLSConv, labels: PseudoLabels, own: str, num_labelled: int
) -> tuple[str, str]:
    """The types of the nodes that send and that receive a layer's messages.

    ``own`` is the labelled type, or empty if the user has named none.
    """
    names = (edge_type_of(key) for key in reversed(path.split(".")))
    ends = layer.node_types or next((name for name in names if name), None)
    if ends is not None:
        pair = as_key(ends[0]), as_key(ends[-1])
        if not own and pair[0] != pair[1]:
            raise ValueError(
                f"'{path}' joins two node types: pass the labelled 'node_type'"
            )
        if own:
            return (pair[1], pair[0]) if layer.flow == "target_to_source" else pair
    if labels.graph is None or labels.nested:
        return own, own
    sources, targets = labels.graph.num_sources, labels.graph.num_targets
    if (sources == num_labelled) == (targets == num_labelled):
        raise ValueError(
            f"Cannot tell which side of '{path or layer}' the {num_labelled} labels "
            "belong to. Give this BLSConv its `node_types`, and pass `node_type`."
        )
    return (own, f"#{targets}") if sources == num_labelled else (f"#{sources}", own)


def fit_rows(values: Tensor, size: int) -> Tensor:
    """Layers trimmed to their hop see only the first nodes of a batch."""
    return F.pad(values, (0, 0, 0, size - len(values)))


def spread_labels(
    mass: dict[str, Tensor], links: Sequence[tuple[str, str, Graph]]
) -> dict[str, Tensor]:
    """Gives each reachable type the labels of its nearest labelled neighbours.

    ``mass[type][i, c]`` is the weight with which node ``i`` has the label ``c``.
    """
    while True:
        reached: dict[str, Tensor] = {}
        for source, target, graph in links:
            for old, new, size, backwards in (
                (source, target, graph.num_sources, False),
                (target, source, graph.num_targets, True),
            ):
                if old in mass and new not in mass:
                    more = spread(
                        Neighbors(graph), fit_rows(mass[old], size), backwards
                    )
                    rows = max(len(more), len(reached.get(new, more)))
                    so_far = fit_rows(reached[new], rows) if new in reached else 0
                    reached[new] = fit_rows(more, rows) + so_far
        if not reached:
            return mass
        tiny = torch.finfo(torch.float32).tiny
        mass = mass | {name: m / m.sum().clamp(min=tiny) for name, m in reached.items()}
