"""Mini-batches of nodes and of labelled edges, without pyg-lib."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from ..ops.checks import check_index_type, check_range
from ..ops.inputs import as_index
from ..ops.sample import EDGE, NODE, EdgeType
from . import typed
from .batch import CSRLinkLoader, CSRNodeLoader
from .meta_seeds import add_meta_seeds, count_seeds
from .sampler import CSRSampler, Fanouts

# Options of PyG's loaders, and the one value of each that CSRSampler has.
_FIXED = {
    "replace": False,
    "subgraph_type": "directional",
    "directed": True,
    "weight_attr": None,
    "neighbor_sampler": None,
}


def neighbor_loader(
    data: Data | HeteroData,
    num_neighbors: Fanouts,
    input_nodes: Tensor | str | tuple[str, Tensor | None] | None = None,
    batch_size: int = 1024,
    shuffle: bool = False,
    meta: Tensor | None = None,
    *,
    input_time: Tensor | None = None,
    time_attr: str | None = None,
    temporal_strategy: str = "uniform",
    disjoint: bool = False,
    meta_time: Tensor | None = None,
    **loader_options: Any,
) -> NodeLoader:
    """Makes the batches of PyG's ``NeighborLoader``, without needing pyg-lib.

    The neighbours are drawn by a :class:`CSRSampler`.

    Args:
        data: The graph, on the CPU.
        num_neighbors: How many neighbours to draw in each hop, where ``-1`` takes all.
            For a ``HeteroData``, it may be a dictionary of such lists by edge type.
        input_nodes: The seeds, as a mask or indices. The default is every node. For a
            ``HeteroData``, it is a node type, or a pair of a type and its seeds.
        batch_size: The number of seeds in a batch.
        shuffle: Whether each epoch has a new order.
        meta: A meta set, which :func:`add_meta_seeds` adds to every batch.
        input_time: One time for each seed. The default is the seed's ``time_attr``.
        time_attr: The attribute that holds the times of nodes, of edges or of both.
            Nothing that is later than a seed is then sampled for it, at any hop.
        temporal_strategy: ``"uniform"`` draws from a node's past at random, and
            ``"last"`` takes its latest edges.
        disjoint: Whether each seed gets a subgraph of its own. With ``time_attr``, it
            always does.
        meta_time: One time for each meta node, as for :func:`add_meta_seeds`.
        **loader_options: Further options of PyG's ``NodeLoader`` and torch's
            ``DataLoader``, such as ``transform`` and ``num_workers``.

    Returns:
        A ``NodeLoader``. The first ``batch_size`` nodes of each batch are its seeds,
        and ``n_id`` holds the global id of every node.

    Example:
        >>> from torch_bls.data import neighbor_loader, synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300)
        >>> batch = next(iter(neighbor_loader(data, [10, 5], batch_size=4)))
        >>> batch.n_id[: batch.batch_size]
        tensor([0, 1, 2, 3])
    """
    options = _for_the_loader(loader_options)
    sizes = typed.node_counts(data)
    key, nodes = _typed_input("input_nodes", input_nodes, data, list(sizes))
    count = sizes[key or NODE]
    if nodes is not None:
        nodes = nodes if isinstance(nodes, Tensor) else torch.as_tensor(nodes)
        count = len(as_index("input_nodes", nodes, count))
    if input_time is not None:
        if time_attr is None:
            raise ValueError("'input_time' needs a 'time_attr'")
        typed.check_times("input_time", input_time, count, "input nodes")
    elif time_attr is not None and (key or NODE) not in typed.times(data, time_attr):
        raise ValueError(f"The seeds have no {time_attr!r}. Pass their 'input_time'.")
    if meta is None and meta_time is not None:
        raise ValueError("'meta_time' needs a 'meta' set")

    loader = CSRNodeLoader(
        data,
        CSRSampler(data, num_neighbors, time_attr, temporal_strategy, disjoint),
        nodes if key is None else (key, nodes),
        input_time,
        batch_size=batch_size,
        shuffle=shuffle,
        **options,
    )
    return loader if meta is None else add_meta_seeds(loader, meta, meta_time)


def link_loader(
    data: Data | HeteroData,
    num_neighbors: Fanouts,
    edge_label_index: Tensor | EdgeType | tuple[EdgeType, Tensor | None] | None = None,
    edge_label: Tensor | None = None,
    edge_label_time: Tensor | None = None,
    *,
    batch_size: int = 1024,
    shuffle: bool = False,
    meta: Tensor | None = None,
    time_attr: str | None = None,
    temporal_strategy: str = "uniform",
    disjoint: bool = False,
    **loader_options: Any,
) -> LinkLoader:
    """Makes the batches of PyG's ``LinkNeighborLoader``, without needing pyg-lib.

    The neighbours are drawn by a :class:`CSRSampler`.

    Args:
        data: The graph, on the CPU.
        num_neighbors: How many neighbours to draw in each hop, as for
            :func:`neighbor_loader`.
        edge_label_index: The ``[2, M]`` ends of the labelled edges. The default is the
            graph's own edges. For a ``HeteroData``, it is an edge type, or a pair of a
            type and the ends.
        edge_label: The ``[M]`` labels of those edges.
        edge_label_time: The ``[M]`` times of those edges, which ``time_attr`` requires.
            Edges of exactly that time can be sampled, and so can the labelled edge.
        batch_size: The number of labelled edges in a batch.
        shuffle: Whether each epoch has a new order.
        meta: A meta set of labelled edges, which :func:`add_meta_seeds` adds to every
            batch.
        time_attr: The attribute that holds the times of nodes, of edges or of both.
            Nothing that is later than a seed is then sampled for it, at any hop.
        temporal_strategy: ``"uniform"`` draws from a node's past at random, and
            ``"last"`` takes its latest edges.
        disjoint: Whether each seed gets a subgraph of its own. With ``time_attr``, it
            always does.
        **loader_options: Further options of PyG's ``LinkLoader`` and torch's
            ``DataLoader``, such as ``input_id``, ``neg_sampling`` and ``num_workers``.

    Returns:
        A ``LinkLoader``. Each batch also has a ``batch_size``, which is the number of
        its own labelled edges. The meta edges follow those in ``edge_label_index``,
        ``edge_label``, ``edge_label_time`` and ``input_id``.

    Example:
        >>> from torch_bls.data import link_loader, synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300)
        >>> labels = data.y[data.edge_index[0]]
        >>> loader = link_loader(data, [10, 5], data.edge_index, labels, batch_size=16)
        >>> next(iter(loader)).edge_label_index.shape
        torch.Size([2, 16])
    """
    options = _for_the_loader(loader_options)
    sizes, edges = typed.node_counts(data), typed.edge_indices(data)
    key, ends = _typed_input("edge_label_index", edge_label_index, data, list(edges))
    ends = edges[key or EDGE] if ends is None else ends
    check_index_type("edge_label_index", ends)
    if ends.shape[:-1] != (2,):
        raise ValueError(f"'edge_label_index' must be [2, M] (got {list(ends.shape)})")
    for nodes, node_type in zip(ends, (key or EDGE)[::2], strict=True):
        check_range("edge_label_index", nodes, sizes[node_type])
    count = ends.size(1)
    for name, value in (
        ("edge_label", edge_label),
        ("input_id", options.get("input_id")),
    ):
        if value is not None and value.shape[:1] != (count,):
            raise ValueError(
                f"'{name}' must have a row for each of {count} labelled edges"
            )
    if (edge_label_time is None) != (time_attr is None):
        raise ValueError("Pass both 'edge_label_time' and 'time_attr', or neither")
    if edge_label_time is not None:
        typed.check_times("edge_label_time", edge_label_time, count, "labelled edges")

    loader = CSRLinkLoader(
        data,
        CSRSampler(data, num_neighbors, time_attr, temporal_strategy, disjoint),
        ends if key is None else (key, ends),
        edge_label,
        edge_label_time,
        batch_size=batch_size,
        shuffle=shuffle,
        **options,
    )
    count_seeds(loader)
    return loader if meta is None else add_meta_seeds(loader, meta)


def _for_the_loader(options: dict[str, Any]) -> dict[str, Any]:
    """Checks and removes the options of PyG's sampler."""
    for name, only in _FIXED.items():
        value = options.pop(name, only)
        if getattr(value, "value", value) != only:
            raise ValueError(
                f"{name}={value!r} is not supported. PyG's own loaders have it, and "
                "add_meta_seeds works on them."
            )
    options.pop("is_sorted", None)  # Only a hint that saves time.
    return options


def _typed_input(
    name: str, given: Any, data: Data | HeteroData, types: list[Any]
) -> tuple[Any, Any]:
    """The type of a loader's input, which is ``None`` in a ``Data``, and its tensor."""
    if isinstance(data, Data):
        return None, given
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    key, tensor = given if is_pair and not isinstance(given[1], str) else (given, None)
    if isinstance(key, tuple | list):
        key = data._to_canonical(*key)
    if isinstance(key, Tensor) or key not in types:
        raise ValueError(
            f"For a HeteroData, '{name}' must be one of the types {types}, or a pair "
            "of a type and a tensor"
        )
    return key, tensor
