"""The samplers alone, in each of their modes."""

import statistics
import time
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from torch_bls.data import link_loader, neighbor_loader

from ..timing import time_once

NUM_SEEDS = 2**17
_NODES, _EDGES = {"time_attr": "time"}, {"time_attr": "edge_time"}
_LAST = {"temporal_strategy": "last"}
# For each graph and mode, the options of its loader.
MODES: dict[str, dict[str, dict[str, Any]]] = {
    "DGraph": {
        "plain": {},
        "8,192 seeds, [25, 10, 5]": {"batch_size": 8192, "num_neighbors": [25, 10, 5]},
        "disjoint": {"disjoint": True},
        "node times, uniform": _NODES,
        "node times, last": _NODES | _LAST,
        "edge times, uniform": _EDGES,
        "edge times, last": _EDGES | _LAST,
        "links": {"links": None},
        "links, edge times": _EDGES | {"links": None},
    },
    "payments": {
        "plain": {},
        "disjoint": {"disjoint": True},
        "node times, uniform": _NODES,
        "node times, last": _NODES | _LAST,
        "links, edge times": _EDGES | {"links": ("card", "of", "transaction")},
    },
}


def measure(
    data: Data | HeteroData, mode: dict[str, Any], is_ours: bool
) -> dict[str, float]:
    """The draws for a batch, without gathering features; the median of three runs."""
    is_typed = isinstance(data, HeteroData)
    options = {"batch_size": 1024, "num_neighbors": [10, 10]} | mode
    torch.manual_seed(0)
    if is_links := "links" in options:
        make, key = link_loader if is_ours else LinkNeighborLoader, options.pop("links")
        options["edge_label_index"] = key
        if "time_attr" in options:
            options["edge_label_time"] = (data[key] if key else data).edge_time
    else:
        make = neighbor_loader if is_ours else NeighborLoader
        mask = (data["transaction"] if is_typed else data).train_mask
        options["input_nodes"] = ("transaction", mask) if is_typed else mask
        if "time_attr" in options:
            options["input_time"] = (data["transaction"] if is_typed else data).time[
                mask
            ]

    start = time.perf_counter()
    loader = make(data, **options)
    setup = time.perf_counter() - start
    rows = torch.randperm(len(loader.dataset))[:NUM_SEEDS].split(options["batch_size"])
    batches = [loader.input_data[part] for part in rows]
    if is_links:
        sample = loader.link_sampler.sample_from_edges
    else:
        sample = loader.node_sampler.sample_from_nodes

    def draw() -> None:
        for batch in batches:
            sample(batch)

    ms = statistics.median(time_once(draw) for _ in range(3))
    return {"setup": setup, "ms": ms / len(batches)}
