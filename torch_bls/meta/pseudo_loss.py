"""The pseudo classifiers' part of the loss, for use beside a loss of one's own."""

import torch
from torch import Tensor
from torch.nn import Module

from ..nn.wrap import find_layers
from .calls import take_pass
from .labels import Labels, NodeType
from .losses import normalised
from .nodes import check_weights
from .supervision import supervise
from .total_loss import add_pseudo_losses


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
    theta = normalised(weight.double())
    predictions = supervise(take_pass(layers, labels), labels, theta, distributed)
    return add_pseudo_losses(theta.new_zeros((), dtype=torch.float32), predictions)
