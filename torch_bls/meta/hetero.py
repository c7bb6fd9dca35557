"""Labels for the node types of a heterogeneous graph that have none."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.aggregate import spread
from ..ops.graph import Graph, Neighbors
from .calls import Call
from .paper_rule import WeightedLabels


def propagate_labels(
    calls: list[Call], known: dict[str, WeightedLabels], num_classes: int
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


def as_weighted_labels(mass: Tensor) -> WeightedLabels:
    """A node with a share of each label counts as one training node for each."""
    nodes, classes = (torch.arange(size, device=mass.device) for size in mass.shape)
    rows = nodes.repeat(len(classes))
    y = classes[:, None].expand(-1, len(nodes)).flatten()
    return WeightedLabels(rows, y, mass.t().flatten())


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
