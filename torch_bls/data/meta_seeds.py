"""Adding the meta set to the seeds of every mini-batch."""

import functools
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    NeighborSampler,
    NodeSamplerInput,
)

from ..ops.inputs import as_global_ids, as_index
from ..ops.rows import locate
from .typed import check_times

Loader = TypeVar("Loader", NodeLoader, LinkLoader)


def add_meta_seeds(
    loader: Loader, meta: Tensor, meta_time: Tensor | None = None
) -> Loader:
    """Adds the meta set to the seeds of every batch of a PyG node or link loader.

    The members of the meta set follow the batch's own seeds and get neighbourhoods as
    they do, but ``batch.batch_size`` does not count them. So a member is trained on
    only when it is drawn as a seed, like any other node.

    PyG's ``NeighborSampler`` gives wrong edges for a batch with repeated seeds, unless
    it is disjoint. With that sampler, a batch therefore keeps only the first of each.

    Args:
        loader: A ``NodeLoader`` or a ``LinkLoader``, which is changed in place. Any
            earlier meta set is replaced, and its workers see that in the next epoch.
        meta: The meta set, as a mask or ``[M]`` ids. These are nodes of the seeds'
            type, or labelled edges as ``batch.input_id`` numbers them.
        meta_time: The ``[M]`` times at which to sample the meta nodes, in a loader with
            ``input_time``. The default is a node's earliest ``input_time``, or its own
            time if it is not a seed. A labelled edge has its ``edge_label_time``.

    Returns:
        The same loader.

    Example:
        >>> import torch
        >>> from torch_bls.data import add_meta_seeds, neighbor_loader
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> loader = neighbor_loader(synthetic_fraud_graph(300), [5], batch_size=3)
        >>> batch = next(iter(add_meta_seeds(loader, torch.tensor([70, 80]))))
        >>> batch.batch_size, batch.n_id[:5].tolist()
        (3, [0, 1, 2, 70, 80])
    """
    if isinstance(loader, NodeLoader):
        seeds = _meta_nodes(loader, meta, meta_time)
        loader.node_sampler = MetaSeeds(loader.node_sampler, seeds)
    elif isinstance(loader, LinkLoader):
        if meta_time is not None:
            raise ValueError("Labelled edges have their own times; drop 'meta_time'")
        loader.link_sampler = MetaSeeds(loader.link_sampler, _meta_edges(loader, meta))
        count_seeds(loader)
    else:
        raise TypeError(
            "'loader' must be a NeighborLoader, or another NodeLoader or LinkLoader "
            f"(got {type(loader).__name__})"
        )
    loader._iterator = None  # Persistent workers hold copies of the old sampler.
    return loader


def count_seeds(loader: LinkLoader) -> None:
    """Gives a link loader's batches the ``batch_size`` that node batches have."""
    loader.filter_fn = functools.partial(_filter_and_count, loader)


def _filter_and_count(loader: LinkLoader, out: Any) -> Data | HeteroData:
    batch, key = type(loader).filter_fn(loader, out), loader.input_data.input_type
    count = getattr(out, "batch_size", len(out.metadata[0]))
    (batch if key is None else batch[key]).batch_size = count
    return batch


def _meta_nodes(
    loader: NodeLoader, meta: Tensor, time: Tensor | None
) -> NodeSamplerInput:
    inputs, data = loader.input_data, loader.data
    if isinstance(data, Data | HeteroData):
        store = data if inputs.input_type is None else data[inputs.input_type]
        meta = as_index("meta", meta, store.num_nodes).cpu()
    else:
        meta = as_global_ids("meta", meta).cpu()
    if time is not None:
        if inputs.time is None:
            raise ValueError("'meta_time' needs a loader with an 'input_time'")
        check_times("meta_time", time, len(meta), "meta nodes")
    first = _first_of_each(meta)
    meta = meta[first]
    if inputs.time is not None:
        time = _own_times(loader, meta) if time is None else time.cpu()[first]
    return NodeSamplerInput(None, meta, time, inputs.input_type)


def _own_times(loader: NodeLoader, meta: Tensor) -> Tensor:
    inputs = loader.input_data
    rows = torch.isin(inputs.node, meta).nonzero().squeeze(1)
    rows = rows[inputs.time[rows].argsort()]
    nodes, time = inputs.node[rows], inputs.time[rows]
    if len(others := meta[~torch.isin(meta, nodes)]):
        node_time = getattr(_bare(loader.node_sampler), "node_time", None)
        if isinstance(node_time, dict):
            node_time = node_time.get(inputs.input_type)
        if node_time is None:
            raise ValueError(
                f"{len(others)} of the meta nodes are not among 'input_nodes' and have "
                "no times of their own. Pass 'meta_time'."
            )
        nodes, time = torch.cat([nodes, others]), _join(time, node_time[others])
    return time[_first_of_each(nodes)]


def _meta_edges(loader: LinkLoader, meta: Tensor) -> EdgeSamplerInput:
    if loader.neg_sampling is not None:
        raise ValueError("'neg_sampling' makes up labels, so it cannot go with 'meta'")
    inputs = loader.input_data
    if inputs.input_id is None:
        return inputs[as_index("meta", meta, len(inputs.row)).cpu().unique()]
    meta = as_global_ids("meta", meta).cpu().unique()
    rows = torch.isin(inputs.input_id, meta).nonzero().squeeze(1)
    rows = rows[_first_of_each(inputs.input_id[rows])]
    if missing := len(meta) - len(rows):
        raise ValueError(f"{missing} of the meta edges are not in 'input_id'")
    return inputs[rows]


def _first_of_each(ids: Tensor) -> Tensor:
    """Where each distinct id first stands, in the order of the ids."""
    return torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1])


def _join(own: Any, added: Any) -> Any:
    if own is None:
        return None
    if own.is_floating_point() != added.is_floating_point():
        own = own.double()  # torch would choose float32, which rounds Unix time.
    return torch.cat([own, added])


def _bare(sampler: BaseSampler) -> BaseSampler:
    return sampler.sampler if isinstance(sampler, MetaSeeds) else sampler


class MetaSeeds(BaseSampler):
    """Another sampler, whose seeds are followed by the meta set."""

    def __init__(self, sampler: BaseSampler, meta: Any) -> None:
        self.sampler, self.meta = _bare(sampler), meta

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> Any:
        extra, time = self.meta.node, self.meta.time
        # A disjoint batch takes them all, since a seed may have another time.
        if not getattr(self.sampler, "disjoint", False) and time is None:
            if isinstance(self.sampler, NeighborSampler):
                index = index[_first_of_each(index.node).sort().values]
            rows, _ = locate(extra, index.node.long(), 0)
            extra = extra.masked_select(rows < 0)
        # A loader takes `batch_size` from `input_id`, which therefore stays as it is.
        seeds = torch.cat([index.node, extra.to(index.node.dtype)])
        time = _join(index.time, time)
        index = NodeSamplerInput(index.input_id, seeds, time, index.input_type)
        return self.sampler.sample_from_nodes(index, **kwargs)

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: Any = None
    ) -> Any:
        parts = [
            _join(getattr(index, name), getattr(self.meta, name))
            for name in ("input_id", "row", "col", "label", "time")
        ]
        joined = EdgeSamplerInput(*parts, index.input_type)
        out = self.sampler.sample_from_edges(joined, neg_sampling)
        out.batch_size = len(index.row)
        return out

    @property
    def edge_permutation(self) -> Any:
        return self.sampler.edge_permutation
