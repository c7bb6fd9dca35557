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

_PATIENCE = 3  # steps in which a classifier stands still before the user is told

Layers = Sequence[tuple[str, BLSConv]]
Call = tuple[BLSConv, tuple[str, str] | None, PseudoLabels]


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
    calls = _take_calls(layers, node_type)
    own = None if node_type is None else as_key(node_type)
    mass = {} if own is None else _borrowed_labels(calls, nodes, weight, own)
    # A classifier that serves several relations still counts once.
    sharing = Counter(layer.classifier for layer in {call[0] for call in calls})

    losses, supervised = [], {}
    for layer, types, labels in calls:
        sides = list(
            zip((labels.source, labels.target), types or (own, own), strict=True)
        )
        if any(kind != own and kind not in mass for _, kind in sides):
            continue  # No label reaches it, so it goes on keeping every edge.
        for logits, kind in sides:
            if logits is None:
                continue
            if kind == own:
                loss = _labelled_loss(logits, nodes, weight)
            else:
                loss = _soft_loss(logits, mass[str(kind)])
            losses.append(loss / sharing[layer.classifier])
        supervised[layer] = types is not None and types[0] != types[1]
    if torch.is_grad_enabled() and len(nodes.ids):
        for layer, joins_types in supervised.items():
            _switch_on(layer, joins_types)
    return torch.stack(losses).sum() if losses else weight.new_zeros(())


def _take_calls(layers: Layers, node_type: str | None) -> list[Call]:
    again = not any(layer._supervision.is_waiting() for _, layer in layers)
    calls = []
    for path, layer in layers:
        types = node_types_of(path, layer)
        if node_type is None and types is not None and types[0] != types[1]:
            raise ValueError(
                f"'{path}' joins two node types: pass the labelled 'node_type'"
            )
        for labels in layer._supervision.take(layer.training, again):
            if node_type is not None and types is None and labels.graph is not None:
                raise ValueError(
                    f"The node types of '{path}' are unknown. Use to_hetero or "
                    "HeteroConv, or give this BLSConv its `node_types`."
                )
            calls.append((layer, None if node_type is None else types, labels))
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
    known = {kind for _, types, _ in calls for kind in types or (own,)}
    if calls and own not in known:
        raise ValueError(f"No BLSConv touches '{own}' nodes, only {sorted(known)}")
    mass = torch.zeros(nodes.num_rows, max(nodes.num_classes, 2), device=weight.device)
    mass.index_put_((nodes.ids, nodes.y), weight.float(), accumulate=True)
    links = [
        (*types, p.graph) for _, types, p in calls if types and p.graph is not None
    ]
    return spread_labels({own: mass}, links)


def _soft_loss(logits: Tensor, mass: Tensor) -> Tensor:
    mass = fit_rows(mass, len(logits))
    if logits.size(1) == 1:
        logits = F.pad(logits, (1, 0))
    if logits.size(1) == 2:
        mass = torch.stack([mass[:, 0], mass[:, 1:].sum(dim=1)], dim=1)
    return -(mass * logits.log_softmax(dim=1)[:, : mass.size(1)]).sum()


def _switch_on(layer: BLSConv, joins_types: bool) -> None:
    state = layer._supervision
    state.was_active = layer.supervised.clone()
    layer.supervised.fill_(True)
    if joins_types:
        layer.joins_types.fill_(True)

    # An optimizer moves the version counters of the parameters that it holds.
    trained = [p for p in layer.classifier.parameters() if p.requires_grad]
    conv, classifier = (
        sum(p._version for p in parameters if not torch.nn.parameter.is_lazy(p))
        for parameters in (layer.conv.parameters(), trained)
    )
    if trained and state.versions is not None and conv != state.versions[0]:
        state.missed_steps = (
            state.missed_steps + 1 if classifier == state.versions[1] else 0
        )
    state.versions = conv, classifier
    if state.missed_steps == _PATIENCE:
        state.warn(
            f"The optimizer does not update the pseudo classifier of {layer}, so its "
            "selection is arbitrary. Build the optimizer after wrapping the convs."
        )
