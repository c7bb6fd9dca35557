"""The real graphs on which accuracy is measured."""

import functools
import os
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from torch_bls.data import Amazon, YelpChi

# The file in TORCH_BLS_DATA, and its array of features.
FILES = {
    "YelpChi-21": ("yelpchi21", "x"),
    "YelpChi-21-aligned": ("yelpchi21", "x_aligned"),
    "Amazon-UPU": ("amazon_upu", "x"),
    "Tolokers": ("tolokers", "x"),
    "Reddit": ("reddit", "x"),
}
PUBLISHED = {"YelpChi": YelpChi, "Amazon": Amazon}


def seeds_of(graph: str) -> range:
    return range(3 if graph.startswith("YelpChi") else 5)


def data_folder() -> Path:
    if "TORCH_BLS_DATA" not in os.environ:
        raise SystemExit("Set TORCH_BLS_DATA to the folder that holds the graphs")
    return Path(os.environ["TORCH_BLS_DATA"])


@functools.cache
def load(name: str) -> Data:
    """Unscaled ``x``, ``y``, ``edge_index`` and ``edge_type``. Do not change them."""
    if name in PUBLISHED:
        data = PUBLISHED[name](data_folder() / name)[0]
        return Data(data.x, data.edge_index, y=data.y, edge_type=data.edge_type)
    file, features = FILES[name]
    with np.load(data_folder() / f"{file}.npz") as arrays:
        edges = [torch.from_numpy(arrays[k]) for k in arrays if "edge_index" in k]
        sizes = torch.tensor([part.size(1) for part in edges])
        return Data(
            x=torch.from_numpy(arrays[features]),
            y=torch.from_numpy(arrays["y"]).long(),
            edge_index=torch.cat(edges, dim=1).long(),
            edge_type=torch.repeat_interleave(sizes),
        )
