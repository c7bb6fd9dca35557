"""An order of the nodes that does not depend on how the rows were saved."""

import copy

import torch
from torch import Tensor
from torch_geometric.data import Data

from ...data import fields
from .featurizer import raw_features
from .labels import MASKS, node_key, node_mask, node_time


def sort_nodes(data: Data) -> tuple[Data, Tensor]:
    """The graph with its nodes sorted by time and ``key``, and where each node went.

    Sums, batches and ties then come out the same for any order of the rows.
    """
    key, place = node_key(data), torch.arange(data.num_nodes)
    order, time = key.argsort(stable=True), node_time(data)
    if time is not None:
        order = order[time[order].argsort(stable=True)]
    if order.equal(place):
        return data, place
    place = torch.empty_like(order).index_copy_(0, order, place)
    columns = {"x": raw_features(data)[0], "key": key, "node_time": time}
    columns |= {name: node_mask(data, name) for name in MASKS if name in data}
    columns |= {"y": fields.labels(data)} if "y" in data else {}
    if "schema" in data:
        columns |= {name: data.get(name) for name in ("row", "group")}
    out = copy.copy(data)
    out.update(
        {k: column[order] for k, column in columns.items() if column is not None}
    )
    out.edge_index = place[fields.edges(data)]
    return out, place
