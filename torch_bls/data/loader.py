"""Mini-batches that carry the meta set."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader

from ..ops.inputs import as_index
from .sampler import CSRSampler, MetaSeeds

Loader = TypeVar("Loader", bound=NodeLoader)


def add_meta_seeds(loader: Loader, meta: Tensor) -> Loader:
    """Makes the meta nodes ride along in every batch of a PyG node loader.

    They follow the batch's own seeds and get whole neighbourhoods, but are not
    counted in ``batch.batch_size``. So a meta node is trained on only when it is
    drawn as a seed, like any other node. Under PyG's ``NeighborSampler``, which gives
    wrong edges for a batch with repeated seeds, a batch keeps the first of each.

    Args:
        loader: A ``NeighborLoader``, or any other ``NodeLoader``. It is changed in
            place; a meta set that it carried before is replaced.
        meta: The meta set, as a mask or global ids.
    """
    if not isinstance(loader, NodeLoader):
        raise TypeError(
            f"'loader' must be a NeighborLoader or another NodeLoader "
            f"(got {type(loader).__name__})"
        )
    sampler = loader.node_sampler
    if isinstance(sampler, MetaSeeds):
        sampler = sampler.sampler
    loader.node_sampler = MetaSeeds(sampler, meta)
    return loader


def neighbor_loader(
    data: Data,
    num_neighbors: Sequence[int],
    input_nodes: Tensor | None = None,
    batch_size: int = 1024,
    shuffle: bool = False,
    meta: Tensor | None = None,
    **loader_options: Any,
) -> NodeLoader:
    """The batches of PyG's ``NeighborLoader``, from a :class:`CSRSampler`.

    Args:
        data: A homogeneous graph, on the CPU.
        num_neighbors: How many neighbours to draw in each hop; ``-1`` takes all.
        input_nodes: The seeds, as a mask or indices; by default every node.
        batch_size: The number of seeds in a batch.
        shuffle: Whether each epoch has a new order.
        meta: A meta set to pass to :func:`add_meta_seeds`.
        loader_options: For ``torch.utils.data.DataLoader``, such as ``num_workers``.

    Example:
        >>> loader = neighbor_loader(data, [10, 5], data.train_mask, batch_size=16)
        >>> next(iter(loader)).batch_size
        16
    """
    sampler = CSRSampler(data, num_neighbors)
    if input_nodes is not None:
        as_index("input_nodes", input_nodes, data.num_nodes)
    if meta is not None:
        meta = as_index("meta", meta, data.num_nodes)
    loader = NodeLoader(
        data,
        sampler,
        input_nodes,
        batch_size=batch_size,
        shuffle=shuffle,
        **loader_options,
    )
    return loader if meta is None else add_meta_seeds(loader, meta)
