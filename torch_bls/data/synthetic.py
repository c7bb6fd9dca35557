"""A synthetic fraud graph, for examples and tests that need no download."""

import torch
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected

from .split import hide_frauds, stratified_split


def synthetic_fraud_graph(
    num_nodes: int = 5000,
    num_features: int = 16,
    degree: int = 30,
    fraud_rate: float = 0.1,
    camouflage: float = 0.8,
    hidden: float = 0.3,
    seed: int = 0,
) -> Data:
    """A random graph in which frauds are rare, camouflaged and partly mislabelled.

    Features are Gaussian, with the frauds' mean two standard deviations from the
    others'. Benign nodes link to anyone. Frauds link to benign nodes with the
    probability ``camouflage``, and otherwise to each other. The graph is built to have
    the problems that BLS addresses, so results on it say nothing about real data.

    Args:
        num_nodes: The number of nodes, ``N``.
        num_features: The number of features, ``F``.
        degree: About the mean number of neighbours.
        fraud_rate: The share of frauds.
        camouflage: The share of a fraud's own links that go to benign nodes.
        hidden: The share of training and validation frauds that are labelled benign.
        seed: The random seed of the graph and of its 40/20/40 split.

    Returns:
        An undirected graph with ``x`` ``[N, F]`` and ``edge_index`` ``[2, E]``. ``y``
        holds the ``[N]`` labels as a fraud team would have them, and ``y_true`` the
        true ones. The split is in ``train_mask``, ``val_mask`` and ``test_mask``.

    Example:
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(1000)
        >>> data.x.shape, int(data.y_true.sum()), int(data.y.sum())
        (torch.Size([1000, 16]), 100, 82)
    """
    num_frauds = round(fraud_rate * num_nodes)
    if not 0 < num_frauds < num_nodes:
        raise ValueError(
            f"A fraud rate of {fraud_rate} leaves {num_nodes} nodes one class"
        )
    if not 0 <= camouflage <= 1:
        raise ValueError(f"'camouflage' must lie in [0, 1] (got {camouflage})")
    rng = torch.Generator().manual_seed(seed)
    order = torch.randperm(num_nodes, generator=rng)
    y = torch.zeros_like(order).index_fill_(0, order[:num_frauds], 1)
    x = torch.randn(num_nodes, num_features, generator=rng)
    x += 2 / num_features**0.5 * y[:, None]

    source = torch.arange(num_nodes).repeat(degree // 2)

    def draw(low: int, high: int) -> torch.Tensor:
        return order[torch.randint(low, high, source.shape, generator=rng)]

    disguised = torch.rand(source.shape, generator=rng) < camouflage
    by_fraud = draw(num_frauds, num_nodes).where(disguised, draw(0, num_frauds))
    target = by_fraud.where(y[source] == 1, draw(0, num_nodes))
    edge_index, _ = remove_self_loops(torch.stack([source, target]))

    train, val, test = stratified_split(y, seed=seed)
    return Data(
        x=x,
        edge_index=to_undirected(edge_index, num_nodes=num_nodes),
        y=hide_frauds(y, train | val, hidden, seed),
        y_true=y,
        train_mask=train,
        val_mask=val,
        test_mask=test,
    )
