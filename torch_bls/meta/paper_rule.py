"""Eq. 1-3 as the paper gives them."""

from torch import Tensor

from .classifier import Classifier
from .nodes import Nodes
from .ranks import Ranks


def paper_weights(
    classifier: Classifier,
    train: Nodes,
    meta: Nodes,
    lr: float,
    min_weight: float,
    ranks: Ranks,
) -> Tensor:
    """The weights theta of the training nodes of all ranks, which sum to 1."""

    def gradient(weights: list[Tensor], nodes: Nodes) -> list[Tensor]:
        parts = classifier.gradient(weights, nodes)
        return [ranks.mean(part, len(nodes.ids)) for part in parts]

    # Eq. 1: look one step ahead, with uniform weights.
    weights, n = classifier.weights, ranks.rows
    ahead = [w - lr * g for w, g in zip(weights, gradient(weights, train), strict=True)]

    # Eq. 2: a node is worth the agreement of its gradient with the meta gradient.
    # The paper's minus sign would favour the nodes that raise the meta loss.
    worth = ranks.join(classifier.inner_products(gradient(ahead, meta), train)).relu()

    theta = (worth / worth.sum()).where(worth.sum() > 0, 1 / n)
    theta = theta.clamp(min=min_weight / n)
    return theta / theta.sum()
