"""Scoring a whole graph one layer at a time, in bounded memory."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module

from ..ops.cache import derive
from ..ops.sample import EDGE, NODE, Subgraph, in_edges, sample_subgraph
from .bls_conv import BLSConv

# By exact type: the convs whose output at a node follows from the edges into it.
ONE_HOP = (
    *(pyg.SAGEConv, pyg.GraphConv, pyg.GINConv, pyg.GINEConv, pyg.RGCNConv),
    *(pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, pyg.AGNNConv, pyg.GCNConv),
    *(pyg.ResGatedGraphConv, pyg.EdgeConv, pyg.NNConv, pyg.GENConv, pyg.PNAConv),
)
_MAX_WIDE_CHUNKS = 32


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
    chunk_size: int = 2**17,
) -> Tensor:
    """What the steps give on the whole graph, computed a chunk of nodes at a time.

    Each conv sees every neighbour, so the result is that of a full batch. Beside
    the graph, memory holds one layer's input and output, and one chunk. Steps
    that are modules run in ``eval()`` mode.

    A layer that reaches two hops, as ``GCNConv`` does through its degrees, gets no
    more than about 32 chunks, or the whole graph if one would need a quarter of it.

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
    for name, value in per_edge.items():
        if not any(name in layer.edge_args for layer, _ in stages):
            raise ValueError(f"None of the steps takes '{name}'")
        if value.shape[:1] != edge_index.shape[1:]:
            raise ValueError(f"'{name}' must have one row for each edge")

    with evaluating(steps):
        for layer, nodewise in stages:
            taken = {n: per_edge[n] for n in layer.edge_args if n in per_edge}
            out = None
            for nodes, part in _chunks(len(x), edge_index, layer.hops, chunk_size):
                rows = _run(layer, x, edge_index, taken, part, device)
                rows = rows[: nodes.stop - nodes.start]
                for step in nodewise:
                    rows = step(rows)
                if out is None:
                    out = rows.new_empty(len(x), *rows.shape[1:], device=x.device)
                out[nodes] = rows
            assert out is not None
            x = out
    return x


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
        x, edge_index = x.index_select(0, nodes), part.edge_index[EDGE]
        num_targets = sum(part.num_nodes[NODE][: layer.hops])
        per_edge = {name: t.index_select(0, edges) for name, t in per_edge.items()}
    return layer.forward(
        x.to(device),
        edge_index.to(device),
        num_targets=num_targets,
        **{name: value.to(device) for name, value in per_edge.items()},
    )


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
def evaluating(steps: Sequence[Step]) -> Iterator[None]:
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
    ptr = rows.ptr
    work = ptr[:-1] + torch.arange(num_nodes, dtype=ptr.dtype)
    starts = torch.searchsorted(work, torch.arange(0, total, size, dtype=ptr.dtype))
    for begin, end in itertools.pairwise(sorted({*starts.tolist(), num_nodes})):
        seeds = {NODE: torch.arange(begin, end)}
        part = sample_subgraph({EDGE: rows}, {EDGE: [-1] * hops}, seeds)
        if hops > 1 and 4 * len(part.edge[EDGE]) > total:  # Chunks would save little.
            yield slice(0, num_nodes), None
            return
        yield slice(begin, end), part
