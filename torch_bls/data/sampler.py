"""Samplers for PyG's node loaders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import (
    BaseSampler,
    NeighborSampler,
    NodeSamplerInput,
    SamplerOutput,
)
from torch_geometric.sampler.neighbor_sampler import edge_sample

from ..ops.graph import graph_of
from ..ops.inputs import as_global_ids
from ..ops.sample import sample_subgraph


class CSRSampler(BaseSampler):
    """Samples neighbours as PyG's ``NeighborSampler`` does, without pyg-lib.

    It covers that sampler's defaults: a homogeneous graph, uniform draws without
    replacement, and only the edges that were drawn. The draws follow
    ``torch.manual_seed``. A seed may be repeated.

    Args:
        data: The graph, on the CPU.
        num_neighbors: How many neighbours to draw in each hop; ``-1`` takes all.
    """

    def __init__(self, data: Data, num_neighbors: Sequence[int]) -> None:
        if not isinstance(data, Data) or data.edge_index is None:
            raise TypeError(
                "CSRSampler needs a homogeneous Data with an 'edge_index'. For other "
                "graphs, use PyG's NeighborLoader, which needs pyg-lib."
            )
        if not data.edge_index.is_cpu:
            raise ValueError("Keep the graph on the CPU, and move each batch instead")
        if not (
            isinstance(num_neighbors, Sequence)
            and all(isinstance(k, int) and k >= -1 for k in num_neighbors)
        ):
            raise ValueError(
                "'num_neighbors' must list a count, or -1, for each hop "
                f"(got {num_neighbors!r})"
            )
        self.num_neighbors, size = list(num_neighbors), data.num_nodes
        self._graph = graph_of(data.edge_index, size, size, loops=False)

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> SamplerOutput:
        """The neighbourhood of a batch of seeds."""
        if index.time is not None:
            raise ValueError("CSRSampler does not sample by time; pyg-lib's does")
        seed = int(torch.randint(2**62, ()))
        part = sample_subgraph(self._graph, index.node, self.num_neighbors, seed)
        return SamplerOutput(
            node=part.node,
            row=part.source,
            col=part.target,
            edge=part.edge,
            num_sampled_nodes=part.num_nodes,
            num_sampled_edges=part.num_edges,
            metadata=(index.input_id, None),
        )

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput:
        """The neighbourhood of a batch of links, for a ``LinkLoader``."""

        def sample(seeds: Tensor, time: Tensor | None) -> SamplerOutput:
            return self.sample_from_nodes(NodeSamplerInput(None, seeds, time))

        size = self._graph.num_targets
        return edge_sample(index, sample, size, False, None, neg_sampling)


class MetaSeeds(BaseSampler):
    """Another sampler, whose seeds are followed by the meta nodes that they lack."""

    def __init__(self, sampler: BaseSampler, meta: Tensor) -> None:
        self.sampler, self.meta = sampler, as_global_ids("meta", meta).cpu().unique()

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> Any:
        # pyg-lib misnumbers a batch whose seeds repeat, unless it is disjoint.
        if isinstance(self.sampler, NeighborSampler) and not self.sampler.disjoint:
            _, first = np.unique(index.node.numpy(), return_index=True)
            index = index[torch.from_numpy(np.sort(first))]
        extra = self.meta[~torch.isin(self.meta, index.node)].to(index.node.dtype)
        time = index.time
        if time is not None:  # They must not see more than the seeds do.
            time = torch.cat([time, time.max().expand(len(extra))])
        # A loader takes `batch_size` from `input_id`, which therefore stays as it is.
        seeds = torch.cat([index.node, extra])
        index = NodeSamplerInput(index.input_id, seeds, time, index.input_type)
        return self.sampler.sample_from_nodes(index, **kwargs)

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        return self.sampler.sample_from_edges(index, neg_sampling)

    @property
    def edge_permutation(self) -> Any:
        return self.sampler.edge_permutation
