"""Scoring a whole graph one layer at a time, in bounded memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from ..ops.cache import derive
from ..ops.dense import empty_rows
from ..ops.graph import declare_sorted
from ..ops.sample import EDGE, NODE, Subgraph, even_runs, in_edges, sample_subgraph
from .bls_conv import BLSConv
from .conv_call import ConvCall
from .fused import Blocks, fused_blocks
from .fused.linear import is_hooked
from .graph_layer import GraphLayer, Step, as_layer
from .modes import evaluating
from .typed_inference import TypedScoring

_MAX_WIDE_CHUNKS = 32


@torch.no_grad()
def layerwise(
    steps: Sequence[Step],
    x: Tensor | Mapping[str, Tensor],
    edge_index: Any,
    per_edge: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    chunk_size: int = 2**17,
) -> Any:
    """Scores a whole graph one layer at a time, in chunks of nodes.

    Each conv sees every neighbour, so the result equals that of a full batch. Beside
    the graph, only one layer's input and output and one chunk are in memory. Steps
    that are modules run in ``eval()`` mode.

    On the CPU, a wrapped or bare ``SAGEConv``, ``GraphConv`` or ``GCNConv`` reads the
    whole graph without copying it, a few thousand rows at a time. Any other layer gets
    a subgraph for each chunk.

    Some layers depend on two hops, as ``GCNConv`` does through its neighbours' degrees.
    Such a layer gets at most about 32 subgraphs. If one of them would hold a quarter of
    the graph, the layer runs on the whole graph instead.

    For a heterogeneous graph, ``x``, ``edge_index``, each value of ``per_edge`` and
    the result are dictionaries by type. A step may then be any module with convs that
    takes ``x`` and ``edge_index``, such as a ``HeteroConv`` or a whole ``to_hetero``
    model. Each of its convs runs in chunks. A step may also be a dictionary with a
    function for each node type. Any other function is applied to every type.

    Args:
        steps: The parts of the model, in order. Each is a conv, wrapped or not, a
            :class:`GraphLayer`, or a function that treats each node on its own, such as
            an activation or the head.
        x: The ``[N, F]`` node features.
        edge_index: The ``[2, E]`` edges.
        per_edge: Tensors with a row for each edge, such as ``edge_attr``, by name. Each
            goes to the convs that take it.
        device: The model's device, if the graph is on another one.
        chunk_size: About how many nodes and edges a chunk has together.

    Returns:
        The last step's output for all ``N`` nodes, on the device of ``x`` and without
        a gradient.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import GCNConv
        >>> from torch_bls import BLSConv
        >>> from torch_bls.nn import layerwise
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(300, num_features=8)
        >>> steps = [BLSConv(GCNConv(8, 16)), torch.relu, torch.nn.Linear(16, 2)]
        >>> layerwise(steps, data.x, data.edge_index).shape
        torch.Size([300, 2])
    """
    if chunk_size < 1:
        raise ValueError(f"'chunk_size' must be at least 1 (got {chunk_size})")
    per_edge = per_edge or {}
    if isinstance(x, Mapping):
        with evaluating(_owners(steps)):
            scoring = TypedScoring(layerwise, device, chunk_size)
            return scoring.run(steps, x, edge_index, per_edge)
    stages, device = _stages(steps), device or x.device
    for name, value in per_edge.items():
        if not any(name in layer.edge_args for layer, _ in stages):
            raise ValueError(f"None of the steps takes '{name}'")
        if value.shape[:1] != edge_index.shape[1:]:
            raise ValueError(f"'{name}' must have one row for each edge")

    with evaluating(_owners(steps)):
        for layer, nodewise in stages:
            taken = {n: per_edge[n] for n in layer.edge_args if n in per_edge}
            out = None
            blocks = _in_place(layer, x, edge_index, taken, device) or (
                (nodes, _run(layer, x, edge_index, taken, part, device))
                for nodes, part in _chunks(len(x), edge_index, layer.hops, chunk_size)
            )
            for nodes, rows in blocks:
                rows = rows[: nodes.stop - nodes.start]
                for step in nodewise:
                    rows = step(rows)
                if out is None:
                    out = empty_rows(rows[:0].to(x.device), len(x))
                out[nodes] = rows
            assert out is not None
            x = out
    return x


def _in_place(
    layer: GraphLayer,
    x: Tensor,
    edge_index: Tensor,
    per_edge: Mapping[str, Tensor],
    device: torch.device | str,
) -> Blocks | None:
    """The layer's rows straight from the whole graph, if it needs no subgraphs."""
    wrapper = layer.forward
    if (
        type(wrapper) is not BLSConv
        or is_hooked(wrapper)
        or torch.device(device) != x.device
    ):
        return None
    call = ConvCall(wrapper.conv, wrapper._names, (x, edge_index), dict(per_edge))
    run = fused_blocks(call)
    return None if run is None else run(wrapper._neighbors(call))


def _run(
    layer: GraphLayer,
    x: Tensor,
    edge_index: Tensor,
    per_edge: Mapping[str, Tensor],
    part: Subgraph | None,
    device: torch.device | str,
) -> Tensor:
    num_targets = len(x)
    if part is not None:
        nodes, edges = part.node[NODE].to(x.device), part.edge[EDGE].to(x.device)
        x = x.index_select(0, nodes)
        edge_index = declare_sorted(part.edge_index[EDGE].to(device))
        num_targets = sum(part.num_nodes[NODE][: layer.hops])
        per_edge = {name: t.index_select(0, edges) for name, t in per_edge.items()}
    return layer.forward(
        x.to(device),
        edge_index.to(device),
        num_targets=num_targets,
        **{name: value.to(device) for name, value in per_edge.items()},
    )


def _owners(steps: Sequence[Step]) -> list[Any]:
    """What the steps call, of which some are modules."""
    owners: list[Any] = [s.forward if isinstance(s, GraphLayer) else s for s in steps]
    return owners + [f for s in steps if isinstance(s, Mapping) for f in s.values()]


def _stages(steps: Sequence[Any]) -> list[tuple[GraphLayer, list[Callable]]]:
    """Each graph layer, with the steps that can follow it within a chunk."""
    stages: list[tuple[GraphLayer, list[Callable]]] = []
    for step in steps:
        if isinstance(step, pyg.MessagePassing):
            step = as_layer(step)
        if isinstance(step, GraphLayer):
            stages.append((step, []))
        elif stages:
            stages[-1][1].append(step)
        else:
            stages.append((GraphLayer(lambda x, *_, **__: x, hops=0), [step]))
    return stages


def _chunks(
    num_nodes: int, edge_index: Tensor, hops: int, size: int
) -> Iterator[tuple[slice, Subgraph | None]]:
    """Runs of nodes with the subgraphs that they need; ``None`` is the whole graph."""
    total = num_nodes + edge_index.size(1)
    if total <= size:
        yield slice(0, num_nodes), None
        return
    if hops > 1:  # Every chunk may reach the same hubs, so there must be few.
        size = max(size, total // _MAX_WIDE_CHUNKS)
    rows = derive(
        ("in_edges", num_nodes),
        (edge_index,),
        lambda: in_edges(edge_index, num_nodes, num_nodes),
    )
    for begin, end in even_runs([rows], num_nodes, size):
        seeds = {NODE: torch.arange(begin, end)}
        part = sample_subgraph({EDGE: rows}, {EDGE: [-1] * hops}, seeds)
        if hops > 1 and 4 * len(part.edge[EDGE]) > total:  # Chunks would save little.
            yield slice(0, num_nodes), None
            return
        yield slice(begin, end), part
