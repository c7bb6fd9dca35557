"""Labels for the node types of a heterogeneous graph that have none."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.aggregate import spread
from ..ops.graph import Graph, Neighbors
from .calls import Call


def borrow_labels(
    calls: list[Call], known: dict[str, tuple[Tensor, Tensor, Tensor]], num_classes: int
) -> dict[str, Tensor]:
    """Gives each reachable type the labels of its nearest labelled neighbours.

    ``result[type][i, c]`` is the weight with which node ``i`` has the label ``c``.
    """
    if all(kind in known for call in calls for kind in call.types):
        return {}
    sizes: dict[str, int] = {}
    for kind, logits in (side for call in calls for side in call.sides()):
        sizes[kind] = max(len(logits), sizes.get(kind, 0))
    mass = {}
    for kind in known.keys() & sizes.keys():
        ids, y, theta = known[kind]
        table = torch.zeros(sizes[kind] + 1, max(num_classes, 2), device=theta.device)
        rows = ids.clamp(max=sizes[kind])  # Trimmed layers may lack some nodes.
        mass[kind] = table.index_put_((rows, y), theta.float(), accumulate=True)
    links = [(*c.types, c.record.graph) for c in calls if c.record.graph is not None]
    return _spread_labels(mass, links)


def soft_cross_entropy(logits: Tensor, mass: Tensor) -> Tensor:
    mass = fit_rows(mass, len(logits))
    if logits.size(1) == 1:
        logits = F.pad(logits, (1, 0))
    if logits.size(1) == 2:
        mass = torch.stack([mass[:, 0], mass[:, 1:].sum(dim=1)], dim=1)
    return -(mass * logits.log_softmax(dim=1)[:, : mass.size(1)]).sum()


def fit_rows(values: Tensor, size: int) -> Tensor:
    """Layers trimmed to their hop see only the first nodes of a batch."""
    return F.pad(values, (0, 0, 0, size - len(values)))


def _spread_labels(
    mass: dict[str, Tensor], links: list[tuple[str, str, Graph]]
) -> dict[str, Tensor]:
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
