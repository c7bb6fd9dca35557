"""Scoring a whole graph one layer at a time, in bounded memory."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module

from ..ops.graph import Graph, graph_of
from ..ops.sample import sample_subgraph
from .bls_conv import BLSConv

# By exact type: the convs whose output at a node follows from the edges into it.
ONE_HOP = (
    *(pyg.SAGEConv, pyg.GraphConv, pyg.GINConv, pyg.GINEConv, pyg.RGCNConv),
    *(pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, pyg.AGNNConv, pyg.GCNConv),
    *(pyg.ResGatedGraphConv, pyg.EdgeConv, pyg.NNConv, pyg.GENConv, pyg.PNAConv),
)


class GraphLayer(NamedTuple):
    """A step of :func:`layerwise` that is more than one conv.

    Attributes:
        forward: Called as ``forward(x, edge_index, num_targets=n, **per_edge)`` on a
            subgraph whose edges all end in its first ``n`` nodes. It returns at
            least their rows.
        hops: From how many hops away an edge can change a node's output.
        edge_args: The names of the per-edge tensors that it takes.
    """

    forward: Callable[..., Tensor]
    hops: int = 1
    edge_args: Sequence[str] = ()


Step = Module | GraphLayer | Callable[[Tensor], Tensor]


@torch.no_grad()
def layerwise(
    steps: Sequence[Step],
    x: Tensor,
    edge_index: Tensor,
    per_edge: Mapping[str, Tensor] | None = None,
    device: torch.device | str | None = None,
    chunk_size: int = 2**15,
) -> Tensor:
    """What the steps give on the whole graph, computed a chunk of nodes at a time.

    Each conv sees every neighbour, so the result is that of a full batch. Beside
    the graph, memory holds one layer's input and output, and one chunk. Steps
    that are modules run in ``eval()`` mode.

    Args:
        steps: The model in order: convs, wrapped or not, and functions of each
            node alone, such as activations and the head.
        x: ``[N, F]`` node features.
        edge_index: ``[2, E]`` edges.
        per_edge: Tensors such as ``edge_attr``, by name, for the convs that take them.
        device: Where the model is, if the graph is elsewhere. The result is
            on the device of ``x``.
        chunk_size: About how many nodes and edges together a chunk has.

    Example:
        >>> conv, head = BLSConv(GCNConv(8, 16)), torch.nn.Linear(16, 2)
        >>> layerwise([conv, torch.relu, head], data.x, data.edge_index).size(1)
        2
    """
    per_edge, device = per_edge or {}, device or x.device
    if chunk_size < 1:
        raise ValueError(f"'chunk_size' must be at least 1 (got {chunk_size})")
    stages = _stages(steps)
    taken = {name for layer, _ in stages for name in layer.edge_args}
    for name, value in per_edge.items():
        if name not in taken:
            raise ValueError(f"None of the steps takes '{name}'")
        if value.shape[:1] != edge_index.shape[1:]:
            raise ValueError(f"'{name}' must have one row for each edge")

    graph = graph_of(edge_index, len(x), len(x), loops=False)
    with _evaluating(steps):
        for layer, nodewise in stages:
            out = None
            for begin, end in _chunks(graph, chunk_size):
                rows = _run(layer, x, graph, torch.arange(begin, end), per_edge, device)
                for step in nodewise:
                    rows = step(rows)
                if out is None:
                    out = rows.new_empty(len(x), *rows.shape[1:], device=x.device)
                out[begin:end] = rows
            assert out is not None
            x = out
    return x


def _run(
    layer: GraphLayer,
    x: Tensor,
    graph: Graph,
    nodes: Tensor,
    per_edge: Mapping[str, Tensor],
    device: torch.device | str,
) -> Tensor:
    part = sample_subgraph(graph, nodes, [-1] * layer.hops)
    names = per_edge.keys() & layer.edge_args
    return layer.forward(
        x.index_select(0, part.node).to(device),
        torch.stack([part.source, part.target]).to(device),
        num_targets=sum(part.num_nodes[: layer.hops]),
        **{
            name: per_edge[name].index_select(0, part.edge).to(device) for name in names
        },
    )[: len(nodes)]


def hops_of(conv: Module) -> int:
    inner = conv.conv if isinstance(conv, BLSConv) else conv
    if type(inner) not in ONE_HOP or inner.flow != "source_to_target":
        raise TypeError(
            f"It is not known how far {inner} reaches. Pass it as "
            "GraphLayer(forward, hops), from torch_bls.nn."
        )
    # GCN divides by each neighbour's degree, which depends on that one's selection.
    return 2 if isinstance(inner, pyg.GCNConv) and inner.normalize else 1


@contextlib.contextmanager
def _evaluating(steps: Sequence[Step]) -> Iterator[None]:
    owners = [s.forward if isinstance(s, GraphLayer) else s for s in steps]
    modules = [m for s in owners if isinstance(s, Module) for m in s.modules()]
    modes = [(module, module.training) for module in modules]
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def _as_layer(conv: pyg.MessagePassing) -> GraphLayer:
    hops = hops_of(conv)
    if not isinstance(conv, BLSConv):  # Wrapped, it is the same but fused.
        conv = BLSConv(conv, rho=1)
    return GraphLayer(conv, hops, [n for n in conv._edge_args if n in conv._names])


def _stages(steps: Sequence[Step]) -> list[tuple[GraphLayer, list[Callable]]]:
    """Each graph layer, with the steps that can follow it within a chunk."""
    stages: list[tuple[GraphLayer, list[Callable]]] = []
    for step in steps:
        if isinstance(step, pyg.MessagePassing):
            step = _as_layer(step)
        if isinstance(step, GraphLayer):
            stages.append((step, []))
        elif stages:
            stages[-1][1].append(step)
        else:
            stages.append((GraphLayer(lambda x, *_, **__: x, hops=0), [step]))
    return stages


def _chunks(graph: Graph, size: int) -> Iterator[tuple[int, int]]:
    ptr = graph.by_target.ptr[0]
    work = ptr + torch.arange(len(ptr), dtype=ptr.dtype, device=ptr.device)
    marks = torch.arange(0, int(work[-1]), size, dtype=ptr.dtype, device=ptr.device)
    starts = torch.searchsorted(work[:-1], marks).tolist()
    cuts = sorted({0, *starts, graph.num_targets})
    return itertools.pairwise(cuts if len(cuts) > 1 else [0, 0])
