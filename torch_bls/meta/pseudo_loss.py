"""The second term of Eq. 7: the losses of the pseudo classifiers."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..nn import BLSConv
from ..nn.pseudo_labels import PseudoLabels
from .hetero import as_key, fit_rows, node_types_of, spread_labels
from .losses import cross_entropy
from .nodes import Nodes, labelled

Layers = Sequence[tuple[str, BLSConv]]
Call = tuple[BLSConv, tuple[str, str], PseudoLabels]


def pseudo_loss(
    model: Module,
    y: Tensor,
    index: Tensor,
    weight: Tensor | None = None,
    node_type: str | None = None,
) -> Tensor:
    """The summed losses of the pseudo classifiers in the last forward pass.

    Add it to your own loss where you use no :class:`MetaReweighter`. It trains
    the pseudo classifiers alone, and switches their layers' selection on.

    Args:
        model: A module with :class:`BLSConv` layers.
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        index: The training nodes, as a mask or indices. Unlabelled ones are skipped.
        weight: The weight of each training node's cross entropy; by default the
            mean is taken.
        node_type: In a heterogeneous model, the type that ``y`` belongs to. The
            other types learn from their labelled neighbours.

    Example:
        >>> model = BLSNet(8, conv="sage")
        >>> logits = model(data.x, data.edge_index)
        >>> loss = F.cross_entropy(logits[data.train_mask], data.y[data.train_mask])
        >>> (loss + pseudo_loss(model, data.y, data.train_mask)).backward()
    """
    layers = find_layers(model)
    if not layers:
        raise ValueError("The model has no BLSConv, and so no pseudo classifier")
    nodes = labelled("index", index, y)
    if weight is None:
        weight = torch.ones_like(nodes.y, dtype=torch.float64) / len(nodes.y)
    elif weight.shape == (nodes.size,):
        weight = weight[nodes.position]
    else:
        raise ValueError(
            f"'weight' needs one value for each of the {nodes.size} training nodes "
            f"(got the shape {list(weight.shape)})"
        )
    return supervise(layers, nodes, weight, node_type)


def find_layers(model: Module) -> Layers:
    return [(path, m) for path, m in model.named_modules() if isinstance(m, BLSConv)]


def supervise(
    layers: Layers, nodes: Nodes, weight: Tensor, node_type: str | None
) -> Tensor:
    own = as_key(node_type or "")
    calls = _take_calls(layers, own, nodes.num_nodes)
    mass = _borrowed_labels(calls, nodes, weight, own)
    # A layer that no label reaches goes on keeping every edge.
    calls = [call for call in calls if set(call[1]) <= {own, *mass}]
    types_of = {layer: types for layer, types, _ in calls}
    # A classifier that serves several relations still counts once.
    sharing = Counter(layer.classifier for layer in types_of)

    losses = []
    for layer, types, labels in calls:
        for logits, kind in zip((labels.source, labels.target), types, strict=True):
            if logits is None:
                continue
            if kind == own:
                loss = _labelled_loss(logits, nodes, weight)
            else:
                loss = _soft_loss(logits, mass[kind])
            losses.append(loss / sharing[layer.classifier])
    if torch.is_grad_enabled() and len(nodes.ids):
        for layer, (source, target) in types_of.items():
            layer._supervision.switch_on(layer, joins_types=source != target)
    return torch.stack(losses).sum() if losses else weight.new_zeros(())


def _take_calls(layers: Layers, own: str, num_labelled: int) -> list[Call]:
    again = not any(layer._supervision.is_waiting() for _, layer in layers)
    calls = [
        (layer, node_types_of(path, layer, labels, own, num_labelled), labels)
        for path, layer in layers
        for labels in layer._supervision.take(layer.training, again)
    ]
    if not calls and not any(layer._supervision.featureless for _, layer in layers):
        raise RuntimeError("No BLSConv has run with gradients. Call the model first.")
    return calls


def _labelled_loss(logits: Tensor, nodes: Nodes, weight: Tensor) -> Tensor:
    if 2 < logits.size(1) < nodes.num_classes:
        raise ValueError(
            f"'y' has {nodes.num_classes} classes, but a pseudo classifier has "
            f"{logits.size(1)}"
        )
    ids, weight = nodes.ids, weight.to(logits.dtype)
    if len(logits) < nodes.num_rows:  # A trimmed layer sees only the first nodes.
        logits, weight = fit_rows(logits, nodes.num_rows), weight * (ids < len(logits))
    return (weight * cross_entropy(logits.index_select(0, ids), nodes.y)).sum()


def _borrowed_labels(
    calls: list[Call], nodes: Nodes, weight: Tensor, own: str
) -> dict[str, Tensor]:
    known = {kind for _, types, _ in calls for kind in types}
    if known <= {own}:
        return {}
    if own not in known:
        raise ValueError(f"No BLSConv touches '{own}' nodes, only {sorted(known)}")
    mass = torch.zeros(nodes.num_rows, max(nodes.num_classes, 2), device=weight.device)
    mass.index_put_((nodes.ids, nodes.y), weight.float(), accumulate=True)
    links = [(*types, p.graph) for _, types, p in calls if p.graph is not None]
    return spread_labels({own: mass}, links)


def _soft_loss(logits: Tensor, mass: Tensor) -> Tensor:
    mass = fit_rows(mass, len(logits))
    if logits.size(1) == 1:
        logits = F.pad(logits, (1, 0))
    if logits.size(1) == 2:
        mass = torch.stack([mass[:, 0], mass[:, 1:].sum(dim=1)], dim=1)
    return -(mass * logits.log_softmax(dim=1)[:, : mass.size(1)]).sum()
