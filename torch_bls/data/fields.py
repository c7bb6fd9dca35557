"""Reading the attributes of a graph, with errors that name what is wrong."""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from ..ops.checks import check_index_type, check_range
from ..ops.inputs import as_labels


def check_graph(data: object) -> None:
    if not isinstance(data, Data):
        raise TypeError(
            f"Expected a Data object (got {type(data).__name__}). A HeteroData "
            "becomes one through its to_homogeneous()."
        )


def field(data: Data, key: str, size: int | None = None) -> Tensor:
    """A dense tensor; given a ``size``, one of the shape ``[size]``."""
    check_graph(data)
    if key not in data:
        raise ValueError(f"The graph has no '{key}' (it has {sorted(data.keys())})")
    value = data[key]
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise TypeError(f"'{key}' must be a dense tensor")
    if size is not None and value.shape != (size,):
        raise ValueError(
            f"'{key}' must have the shape [{size}] (got {list(value.shape)})"
        )
    return value


def matrix(data: Data, key: str = "x") -> Tensor:
    """``x`` or ``edge_attr`` as a floating-point matrix."""
    value = field(data, key)
    if value.dim() not in (1, 2):
        raise ValueError(f"'{key}' must be a matrix (got {list(value.shape)})")
    value = value if value.is_floating_point() else value.float()
    return value if value.dim() == 2 else value[:, None]


def append_columns(data: Data, columns: Tensor, key: str = "x") -> Data:
    if key in data:
        old = matrix(data, key)
        data[key] = torch.cat([old, columns.to(old.dtype)], dim=1)
    else:
        data[key] = columns.float()
    return data


def is_missing(x: Tensor, marker: float | None) -> Tensor:
    return x.isnan() if marker is None else x.isnan() | (x == marker)


def labels(data: Data) -> Tensor:
    y = as_labels(field(data, "y"))
    if len(y) != data.num_nodes:
        raise ValueError(f"'y' has {len(y)} labels for {data.num_nodes} nodes")
    return y


def edges(data: Data) -> Tensor:
    """``edge_index`` as a plain int64 tensor."""
    edge_index = field(data, "edge_index")
    check_index_type("edge_index", edge_index)
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(
            f"'edge_index' must have the shape [2, E] (got {list(edge_index.shape)})"
        )
    if isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()
    edge_index = edge_index.long()
    check_range("edge_index", edge_index, data.num_nodes)
    return edge_index


def original_edges(data: Data) -> Data:
    """The graph without the edges that ``AddReverseEdges`` has added."""
    check_graph(data)
    if "edge_reversed" not in data:
        return data
    return data.edge_subgraph(~field(data, "edge_reversed", data.num_edges))


def edge_types(data: Data, num_types: int) -> Tensor:
    types = field(data, "edge_type", data.num_edges)
    check_index_type("edge_type", types)
    if ((types < 0) | (types >= num_types)).any():
        raise ValueError(
            f"'edge_type' must lie between 0 and {num_types - 1} "
            f"(got {int(types.min())} to {int(types.max())})"
        )
    return types.long()


def times(data: Data, key: str, size: int) -> Tensor:
    """Times as int64 or float64, since float32 rounds Unix time to two minutes."""
    time = field(data, key, size)
    if not time.isfinite().all():
        raise ValueError(f"Some values of '{key}' are not finite")
    return time.double() if time.is_floating_point() else time.long()


def background(data: Data) -> Tensor:
    check_graph(data)
    if "background_mask" not in data:
        raise ValueError(
            "The graph has no 'background_mask'. Set it to the nodes that are never "
            "classified. It is not derived from missing labels, because that would "
            "reveal which nodes are held out."
        )
    mask = field(data, "background_mask", data.num_nodes)
    if mask.dtype != torch.bool:
        raise TypeError(f"'background_mask' must be bool (got {mask.dtype})")
    return mask
