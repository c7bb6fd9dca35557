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
    """Sums the losses of the pseudo classifiers in the last forward pass.

    Add it to your own loss if you use no :class:`MetaReweighter`. It trains only the
    pseudo classifiers, and it switches on the selection of their layers.

    Args:
        model: A module with :class:`BLSConv` layers.
        y: The ``[N]`` labels: 0 for benign, 1 for fraud and negative for unknown.
        index: The training rows, as a mask or indices. Unlabelled ones are skipped.
        weight: A weight for each row in ``index``, or else for each row of ``y``.
            Each classifier's loss is then the weighted mean.
        node_type: In a heterogeneous model, the node type or edge type that ``y``
            belongs to. The other types learn from their labelled neighbours.
        label_index: What the rows of ``y`` stand for, if they are not all nodes:
            ``[N]`` node ids, or the ``[2, N]`` ends of edges. Each end of an edge
            learns that edge's label.
        batch_size: The number of seeds in a mini-batch. Only they are trained on,
            and later layers may be trimmed.
        distributed: Whether the processes of ``torch.distributed``, if there are
            any, train one model. They then choose each ``"auto"`` rho together, so
            all of them must call this in every step.

    Returns:
        The second term of Eq. 7, as a scalar.

    Example:
        >>> import torch.nn.functional as F
        >>> from torch_bls import BLSNet, pseudo_loss
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300, num_features=8)
        >>> model, mask = BLSNet(8, conv="sage"), data.train_mask
        >>> logits = model(data.x, data.edge_index)
        >>> extra = pseudo_loss(model, data.y, mask)
        >>> (F.cross_entropy(logits[mask], data.y[mask]) + extra).backward()
        >>> round(extra.item(), 3)  # Each of the two layers starts at log(2).
        1.386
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
