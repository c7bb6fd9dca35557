"""A sampler for PyG's node loaders and link loaders."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    HeteroSamplerOutput,
    NegativeSampling,
    NodeSamplerInput,
    NumNeighbors,
    SamplerOutput,
)
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from ..ops.checks import check_index_type, check_range
from ..ops.sample import EDGE, NODE, EdgeType, in_edges, sample_subgraph
from . import typed

Fanouts: TypeAlias = Sequence[int] | Mapping[EdgeType, Sequence[int]] | NumNeighbors
Output: TypeAlias = SamplerOutput | HeteroSamplerOutput


class CSRSampler(BaseSampler):
    """Samples neighbours as PyG's ``NeighborSampler`` does, without needing pyg-lib.

    It draws without replacement, and a batch holds only the edges that were drawn.
    The draws follow ``torch.manual_seed``. A seed may be repeated.

    Args:
        data: The graph, on the CPU.
        num_neighbors: How many neighbours to draw in each hop, where ``-1`` takes all.
            For a ``HeteroData``, it may be a dictionary of such lists by edge type.
        time_attr: The attribute that holds the times of nodes, of edges or of both,
            as integers or floats. Nothing that is later than a seed is then sampled for
            it, at any hop. A type without the attribute can be sampled at any time.
        temporal_strategy: ``"uniform"`` draws from a node's past at random, and
            ``"last"`` takes its latest edges. Among equal times, ``"last"`` takes the
            highest node ids.
        disjoint: Whether each seed gets a subgraph of its own, which ``batch.batch``
            numbers. With ``time_attr``, it always does.

    Example:
        >>> from torch_geometric.loader import NodeLoader
        >>> from torch_bls.data import CSRSampler, synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300)
        >>> loader = NodeLoader(data, CSRSampler(data, [2]), batch_size=4)
        >>> next(iter(loader)).num_sampled_edges
        [8]
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Fanouts,
        time_attr: str | None = None,
        temporal_strategy: str = "uniform",
        disjoint: bool = False,
    ) -> None:
        if temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                "'temporal_strategy' must be 'uniform' or 'last' "
                f"(got {temporal_strategy!r})"
            )
        if temporal_strategy == "last" and time_attr is None:
            raise ValueError("temporal_strategy='last' needs a 'time_attr'")
        self._sizes, edges = typed.node_counts(data), typed.edge_indices(data)
        self._is_hetero = isinstance(data, HeteroData)
        self._fanouts = _by_edge_type(num_neighbors, list(edges), self._is_hetero)
        self.num_neighbors, self.temporal_strategy = num_neighbors, temporal_strategy
        self.is_temporal = time_attr is not None
        self.disjoint = bool(disjoint) or self.is_temporal

        times = {} if time_attr is None else typed.times(data, time_attr)
        self._floating = any(time.is_floating_point() for time in times.values())
        self._node_times = {key: times[key] for key in self._sizes if key in times}
        self._relations = {
            key: in_edges(
                edge_index,
                self._sizes[key[0]],
                self._sizes[key[2]],
                *(self._ticks(times.get(owner)) for owner in (key, key[0])),
            )
            for key, edge_index in edges.items()
        }

    @property
    def node_time(self) -> Tensor | dict[str, Tensor] | None:
        """The times of the nodes, if they have any; in a ``HeteroData``, by type."""
        return self._as_given(self._node_times) if self._node_times else None

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> Output:
        """The neighbourhood of a batch of seeds, for a ``NodeLoader``."""
        return node_sample(index, self._sample)

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> Output:
        """The neighbourhood of a batch of links, for a ``LinkLoader``."""
        sizes, node_time = self._as_given(self._sizes), self.node_time
        return edge_sample(
            index, self._sample, sizes, self.disjoint, node_time, neg_sampling
        )

    def _as_given(self, by_type: Any) -> Any:
        return (
            by_type if self._is_hetero or not by_type else next(iter(by_type.values()))
        )

    def _ticks(self, time: Tensor | None) -> Tensor | None:
        return None if time is None else typed.as_ticks(time.cpu(), self._floating)

    def _seed_time(self, seeds: dict[str, Tensor], given: Any) -> Tensor | None:
        if not self.is_temporal:
            if given is not None:
                raise ValueError("The seeds have times, but there is no 'time_attr'")
            return None
        if given is not None:
            parts = [given[key] for key in seeds] if self._is_hetero else [given]
        elif seeds.keys() <= self._node_times.keys():
            parts = [self._node_times[key][nodes] for key, nodes in seeds.items()]
        else:
            raise ValueError("The seeds have no times of their own. Pass 'input_time'.")
        return self._ticks(torch.cat(parts))

    def _sample(self, seeds: Any, time: Any = None) -> Output:
        seeds = seeds if self._is_hetero else {NODE: seeds}
        for key, nodes in seeds.items():
            check_index_type("seeds", nodes)
            check_range("seeds", nodes, self._sizes[key])
        no_seeds = torch.empty(0, dtype=torch.long)
        part = sample_subgraph(
            self._relations,
            self._fanouts,
            seeds | {key: no_seeds for key in self._sizes if key not in seeds},
            self._seed_time(seeds, time),
            self.disjoint,
            self.temporal_strategy == "last",
            int(torch.randint(2**62, ())),
        )
        found = {
            "node": part.node,
            "row": {key: edges[0] for key, edges in part.edge_index.items()},
            "col": {key: edges[1] for key, edges in part.edge_index.items()},
            "edge": part.edge,
            "batch": part.tree,
            "num_sampled_nodes": part.num_nodes,
            "num_sampled_edges": part.num_edges,
        }
        output = HeteroSamplerOutput if self._is_hetero else SamplerOutput
        return output(**{name: self._as_given(value) for name, value in found.items()})


def _by_edge_type(
    given: Any, edge_types: list[EdgeType], is_hetero: bool
) -> dict[EdgeType, list[int]]:
    default: Any = None
    if isinstance(given, NumNeighbors):
        given, default = given.values, given.default
        if isinstance(given, Mapping):
            given = {key.to_tuple(): counts for key, counts in given.items()}
    if not isinstance(given, Mapping):
        given, default = {}, given
    elif not is_hetero:
        raise ValueError("'num_neighbors' can be a dictionary only for a HeteroData")
    if unknown := [key for key in given if key not in edge_types]:
        raise ValueError(f"'num_neighbors' names {unknown}, which the graph lacks")

    fanouts = {}
    for key in edge_types:
        counts = given.get(key, default)
        if not (
            isinstance(counts, Sequence)
            and all(isinstance(count, int) and count >= -1 for count in counts)
        ):
            place = "" if key == EDGE else f" for {key}"
            raise ValueError(
                "'num_neighbors' must list a count, or -1, for each hop "
                f"(got {counts!r}{place})"
            )
        fanouts[key] = list(counts)
    if len({len(counts) for counts in fanouts.values()}) > 1:
        raise ValueError("'num_neighbors' must give each edge type equally many hops")
    return fanouts
