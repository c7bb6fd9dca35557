"""The second term of Eq. 7: the losses of the pseudo classifiers."""

from collections import Counter

import torch
from torch import Tensor
from torch.nn import Module

from ..nn.wrap import find_layers
from .calls import ModelPass, take_pass
from .hetero import borrow_labels, fit_rows, soft_cross_entropy
from .labels import Labels, NodeType
from .losses import cross_entropy, normalised
from .nodes import check_weights
from .readout import search_rho


def pseudo_loss(
    model: Module,
    y: Tensor,
    index: Tensor,
    weight: Tensor | None = None,
    node_type: NodeType = None,
    label_index: Tensor | None = None,
    batch_size: int | None = None,
    distributed: bool = True,
) -> Tensor:
    """The summed losses of the pseudo classifiers in the last forward pass.

    Add it to your own loss where you use no :class:`MetaReweighter`. It trains
    the pseudo classifiers alone, and switches their layers' selection on.

    Args:
        model: A module with :class:`BLSConv` layers.
        y: ``[N]`` labels: 0 benign, 1 fraud, negative for unknown.
        index: The training rows, as a mask or indices. Unlabelled ones are skipped.
        weight: A weight for each row in ``index``, or else for each row of ``y``.
            Each classifier's loss is the weighted mean.
        node_type: In a heterogeneous model, the node or edge type that ``y``
            belongs to. The other types learn from their labelled neighbours.
        label_index: What the rows of ``y`` stand for, if not for all nodes: ``[M]``
            node ids, or the ``[2, M]`` ends of edges. Each end learns its edge's label.
        batch_size: In a mini-batch, the number of seeds. Only they are trained on,
            and later layers may be trimmed.
        distributed: Whether the processes of ``torch.distributed``, if there are
            any, train one model. They then choose each ``"auto"`` rho together, so
            all must call this in every step.

    Example:
        >>> model = BLSNet(8, conv="sage")
        >>> logits = model(data.x, data.edge_index)
        >>> loss = F.cross_entropy(logits[data.train_mask], data.y[data.train_mask])
        >>> (loss + pseudo_loss(model, data.y, data.train_mask)).backward()
    """
    if not (layers := find_layers(model)):
        raise ValueError("The model has no BLSConv, and so no pseudo classifier")
    labels = Labels.read(y, index, label_index, node_type, batch_size)
    train = labels.train
    if weight is None:
        weight = torch.ones_like(train.y)
    elif weight.shape in ((train.size,), (len(y),)):
        rows = train.position if len(weight) == train.size else train.ids
        weight = check_weights("'weight'", weight.to(y.device)[rows])
    else:
        raise ValueError(
            f"'weight' needs one value for each of the {train.size} training rows, or "
            f"of the {len(y)} rows of 'y' (got the shape {list(weight.shape)})"
        )
    return supervise(
        take_pass(layers, labels), labels, normalised(weight.double()), distributed
    )


def supervise(
    last: ModelPass, labels: Labels, theta: Tensor, distributed: bool
) -> Tensor:
    """The sum over the layers, with the weight ``theta`` for each training row."""
    known = labels.at_nodes(theta)
    borrowed = borrow_labels(last.calls, known, labels.train.num_classes)
    # A layer that no label reaches goes on keeping every edge.
    calls = [call for call in last.calls if set(call.types) <= {*known, *borrowed}]
    layers = dict.fromkeys(call.layer for call in calls)
    # A classifier that serves several relations still counts once.
    sharing = Counter(layer.classifier for layer in layers)

    losses = []
    for call in calls:
        for kind, logits in call.sides():
            if kind in known:
                loss = _node_loss(logits, *known[kind], labels)
            else:
                loss = soft_cross_entropy(logits, borrowed[kind])
            losses.append(loss / sharing[call.layer.classifier])
    if torch.is_grad_enabled() and len(theta):
        for layer in layers:
            layer.on_loss()
    if last.searching:
        search_rho(last._replace(calls=calls), labels, known, borrowed, distributed)
    return torch.stack(losses).sum() if losses else theta.new_zeros(())


def _node_loss(
    logits: Tensor, ids: Tensor, y: Tensor, theta: Tensor, labels: Labels
) -> Tensor:
    if 2 < logits.size(1) < labels.train.num_classes:
        raise ValueError(
            f"'y' has {labels.train.num_classes} classes, but a pseudo classifier has "
            f"{logits.size(1)}"
        )
    theta = theta.to(logits.dtype)
    if labels.ends is not None or len(logits) < labels.train.num_rows:
        # A trimmed layer sees only the first nodes.
        theta, ids = theta * (ids < len(logits)), ids.clamp(max=len(logits))
        logits = fit_rows(logits, len(logits) + 1)
    return (theta * cross_entropy(logits.index_select(0, ids), y)).sum()
