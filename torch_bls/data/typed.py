"""Reading a ``Data`` or a ``HeteroData`` by node type and edge type."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

from ..ops.sample import EDGE, NODE, EdgeType


def node_counts(data: Data | HeteroData) -> dict[str, int]:
    if isinstance(data, Data):
        return {NODE: data.num_nodes or 0}
    if not isinstance(data, HeteroData):
        raise TypeError(
            f"'data' must be a Data or a HeteroData (got {type(data).__name__})"
        )
    counts = {key: store.num_nodes for key, store in data.node_items()}
    for key in [*counts, *(end for edge in data.edge_types for end in edge[::2])]:
        if counts.get(key) is None:
            raise ValueError(
                f"The number of '{key}' nodes is unknown. Set data['{key}'].num_nodes."
            )
    return counts


def edge_indices(data: Data | HeteroData) -> dict[EdgeType, Tensor]:
    found = {}
    for key, store in [(EDGE, data)] if isinstance(data, Data) else data.edge_items():
        if "edge_index" not in store and ("adj_t" in store or "adj" in store):
            raise ValueError("Sampling needs an 'edge_index', not 'adj_t' or 'adj'")
        edges = (
            store["edge_index"] if "edge_index" in store else torch.ones(2, 0).long()
        )
        if isinstance(edges, Tensor) and not edges.is_cpu:
            raise ValueError("Keep the graph on the CPU, and move each batch instead")
        found[key] = edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
    return found


def times(data: Data | HeteroData, name: str) -> dict[Any, Tensor]:
    """The attribute ``name`` of each node type and edge type that has it."""
    sizes: dict[Any, int] = node_counts(data)
    sizes |= {key: edges.size(-1) for key, edges in edge_indices(data).items()}
    found: dict[Any, Tensor] = {}
    if isinstance(data, HeteroData):
        stores = data.node_items() + data.edge_items()
        found = {key: store[name] for key, store in stores if name in store}
    elif name in data:
        found = {EDGE if data.is_edge_attr(name) else NODE: data[name]}
    if not found:
        raise ValueError(f"'time_attr' is {name!r}, which no node or edge has")
    for key, time in found.items():
        check_times(
            name, time, sizes[key], "nodes" if key in node_counts(data) else "edges"
        )
    return found


def check_times(name: str, time: Tensor, size: int, owners: str) -> None:
    if not isinstance(time, Tensor) or time.dtype == torch.bool or time.is_complex():
        raise TypeError(f"'{name}' must be a tensor of integers or floats")
    if time.shape != (size,):
        raise ValueError(
            f"'{name}' must hold one time for each of the {size} {owners} "
            f"(got the shape {list(time.shape)})"
        )
    if time.is_floating_point() and time.isnan().any():
        raise ValueError(f"Some values of '{name}' are NaN")


def as_ticks(time: Tensor, floating: bool) -> Tensor:
    """int64 values in the order of the times, on a clock of floats or of integers."""
    if floating:  # The bits of a positive float ascend with it.
        bits = time.double().abs().view(torch.long)
        return bits.where(time >= 0, -bits)
    if time.is_floating_point():
        time = time.double().floor().clamp(-(2.0**63), 2.0**63 - 1024)
    return time.long().contiguous()
