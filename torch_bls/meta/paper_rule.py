"""Eq. 1-3 as the paper gives them."""

from torch import Tensor

from .classifier import Classifier
from .nodes import Nodes


def paper_weights(
    classifier: Classifier, train: Nodes, meta: Nodes, lr: float, min_weight: float
) -> Tensor:
    """The weights theta of the training nodes, which sum to 1."""
    weights, n = classifier.weights, len(train.ids)

    # Eq. 1: look one step ahead, with uniform weights.
    gradient = classifier.gradient(weights, train)
    ahead = [w - lr * g for w, g in zip(weights, gradient, strict=True)]

    # Eq. 2: a node is worth the agreement of its gradient with the meta gradient.
    # The paper's minus sign would favour the nodes that raise the meta loss.
    worth = classifier.inner_products(classifier.gradient(ahead, meta), train).relu()

    theta = (worth / worth.sum()).where(worth.sum() > 0, 1 / n)
    theta = theta.clamp(min=min_weight / n)
    return theta / theta.sum()
