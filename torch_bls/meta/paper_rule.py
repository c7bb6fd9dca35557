"""Eq. 1-3: instance-level selection, as the paper gives it.

``F`` is the model's classifier, ``W_f`` its weights, and ``l_i(W_f)`` the cross entropy
of node ``i``. Under DistributedDataParallel, ``ranks`` joins the processes' batches.
In a single process its methods return their input.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..ops.cross_entropy import weighted_cross_entropy
from .nodes import Nodes
from .ranks import Ranks


class Classifier(Protocol):
    """``F``, on the fixed representations ``h`` of the last forward pass."""

    weights: list[Tensor]  # W_f

    def gradient(self, weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        """The gradient of the nodes' mean loss at these weights."""

    def inner_products(self, direction: list[Tensor], nodes: Nodes) -> Tensor:
        """For each node, the gradient of ``l_i`` at ``W_f`` times ``direction``."""


def paper_weights(
    classifier: Classifier,
    train: Nodes,
    meta: Nodes,
    alpha: float,
    theta_th: float,
    ranks: Ranks,
) -> Tensor:
    """The weights ``theta`` of the training nodes, which sum to 1."""

    def gradient(weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        parts = classifier.gradient(weights, nodes)
        return [ranks.mean(part, len(nodes.ids)) for part in parts]

    # Eq. 1: look one step ahead on the training nodes, with theta_i = 1 / n.
    w_f, n = classifier.weights, ranks.rows
    w_hat = [w - alpha * g for w, g in zip(w_f, gradient(w_f, train), strict=True)]

    # Eq. 2: theta_i is the agreement of a node's gradient with the meta gradient.
    # The paper's minus sign would favour the nodes that raise the meta loss.
    meta_gradient = gradient(w_hat, meta)
    theta = ranks.join(classifier.inner_products(meta_gradient, train)).relu()

    # Normalising cancels the paper's beta. No node falls below theta_th / n.
    theta = (theta / theta.sum()).where(theta.sum() > 0, 1 / n)
    theta = theta.clamp(min=theta_th / n)
    return theta / theta.sum()


class WeightedLabels(NamedTuple):
    """The training nodes: row ``rows[i]`` of the logits has the label ``y[i]``."""

    rows: Tensor
    y: Tensor
    theta: Tensor


def weighted_loss(logits: Tensor, labels: WeightedLabels) -> Tensor:
    """Eq. 3: ``-sum_i theta_i * (y_i * log(p_i) + (1 - y_i) * log(1 - p_i))``."""
    return weighted_cross_entropy(logits, labels.rows, labels.y, labels.theta)
