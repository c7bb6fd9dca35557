"""Layer-wise scoring of a heterogeneous graph."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module, ModuleDict

from ..ops.sample import EdgeType, even_runs, in_edges, sample_subgraph
from .conv_call import argument_names, takes
from .graph_layer import GraphLayer, as_layer

Features = Mapping[str, Tensor]
Edges = Mapping[EdgeType, Tensor]
_PAIR = "source", "to", "target"


class TypedScoring(NamedTuple):
    homogeneous: Callable[..., Tensor]  # layerwise, for the edges within one type
    device: torch.device | str | None
    chunk_size: int

    def run(
        self,
        steps: Sequence[Any],
        x: Features,
        edges: Edges,
        per_edge: Mapping[str, Edges],
    ) -> Features:
        if not all(isinstance(part, Mapping) for part in (edges, *per_edge.values())):
            raise TypeError(
                "With 'x' by node type, 'edge_index' and the values of 'per_edge' must "
                "be dictionaries by edge type"
            )
        for name in per_edge:
            if not any(_arguments(step, {name: per_edge[name]}) for step in steps):
                raise ValueError(f"None of the steps takes '{name}'")
        for step in steps:
            arguments = _arguments(step, per_edge)
            if isinstance(step, GraphLayer):
                x = self._in_chunks(step, x, edges, arguments, list(x))
            elif _has_convs(step):
                home = next(iter(x.values())).device
                x = self._chunking(step, home)(dict(x), dict(edges), **arguments)
            else:
                x = {key: self._nodewise(step, key, rows) for key, rows in x.items()}
        return x

    def _nodewise(self, step: Any, key: str, x: Tensor) -> Tensor:
        if isinstance(step, pyg.HeteroDictLinear):
            step = step.lins
        if isinstance(step, Mapping | ModuleDict):
            if key not in step:
                return x
            step = step[key]
        return self._on_one_type(step, x, x.new_empty(2, 0, dtype=torch.long), {})

    def _on_one_type(self, step: Any, *graph: Any) -> Tensor:
        return self.homogeneous([step], *graph, self.device, self.chunk_size)

    def _chunking(self, module: Module, home: torch.device) -> Module:
        """A stand-in for the module, in which each conv runs a chunk at a time.

        The module stays as it is, so other threads may use it meanwhile.
        """
        clone = object.__new__(type(module))
        state = vars(clone)
        state.update(vars(module))
        if isinstance(module, pyg.MessagePassing):
            layer = as_layer(module)
            state.update(_forward_hooks={}, _forward_pre_hooks={})  # Chunks call them.
            state["forward"] = functools.partial(self._conv, module, layer)
            return clone
        state["_modules"] = {
            name: None if child is None else self._chunking(child, home)
            for name, child in module._modules.items()
        }
        for kind in ("_parameters", "_buffers"):
            state[kind] = {
                n: t if t is None else t.to(home) for n, t in state[kind].items()
            }
        return clone

    def _conv(self, conv: Any, layer: GraphLayer, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(layer.forward, "conv", conv)
        names = argument_names(inner)
        given = dict(zip(names, args, strict=False)) | kwargs
        x, edge_index = given.pop(names[0]), given.pop("edge_index")
        per_edge = {name: value for name, value in given.items() if value is not None}
        if others := sorted(per_edge.keys() - set(layer.edge_args)):
            raise ValueError(
                f"{inner} cannot run in chunks with {others}. If that has a row for "
                "each edge, name it in the 'edge_args' of a BLSConv."
            )
        if not isinstance(x, Tensor) and x[0] is x[1]:
            x = x[0]
        if isinstance(x, Tensor):
            return self._on_one_type(conv, x, edge_index, per_edge)
        if getattr(inner, "add_self_loops", False):
            raise ValueError(
                f"{inner} joins unrelated nodes of two types by self loops. Give it "
                "add_self_loops=False."
            )

        def forward(x: Features, edges: Edges, **per_edge: Edges) -> Features:
            values = {name: by_type[_PAIR] for name, by_type in per_edge.items()}
            pair = x["source"], x["target"]
            return {"target": layer.forward(pair, edges[_PAIR], **values)}

        return self._in_chunks(
            GraphLayer(forward),
            dict(zip(_PAIR[::2], x, strict=True)),
            {_PAIR: edge_index},
            {name: {_PAIR: value} for name, value in per_edge.items()},
            ["target"],
        )["target"]

    def _in_chunks(
        self,
        layer: GraphLayer,
        x: Features,
        edges: Edges,
        per_edge: Mapping[str, Edges],
        types: list[str],
    ) -> Features:
        """The layer's output for these types, from the subgraphs of runs of nodes."""
        relations = {
            key: in_edges(edge_index, len(x[key[0]]), len(x[key[2]]))
            for key, edge_index in edges.items()
            if key[0] in x and key[2] in x
        }
        for name, by_type in per_edge.items():
            if any(len(t) != edges[key].size(1) for key, t in by_type.items()):
                raise ValueError(f"'{name}' must have one row for each edge")
        fanouts, out = dict.fromkeys(relations, (-1,) * layer.hops), {}
        no_seeds = dict.fromkeys(x, torch.arange(0))
        for kind in types:
            home, size = x[kind].device, len(x[kind])
            device = self.device or home
            into = [rows for key, rows in relations.items() if key[2] == kind]
            for begin, end in even_runs(into, size, self.chunk_size):
                seeds = no_seeds | {kind: torch.arange(begin, end)}
                part = sample_subgraph(relations, fanouts, seeds)
                rows = layer.forward(
                    _gather(x, part.node, device),
                    {key: ends.to(device) for key, ends in part.edge_index.items()},
                    **{n: _gather(t, part.edge, device) for n, t in per_edge.items()},
                ).get(kind)
                if rows is None:  # The layer has no output for this type.
                    break
                if kind not in out:
                    out[kind] = rows.new_empty(size, *rows.shape[1:], device=home)
                out[kind][begin:end] = rows[: end - begin]
        return out


def _gather(values: Mapping, rows: Mapping, device: torch.device | str) -> dict:
    return {
        key: value.index_select(0, rows[key].to(value.device)).to(device)
        for key, value in values.items()
        if key in rows
    }


def _has_convs(step: Any) -> bool:
    modules = step.modules() if isinstance(step, Module) else ()
    return any(isinstance(module, pyg.MessagePassing) for module in modules)


def _arguments(step: Any, per_edge: Mapping[str, Edges]) -> dict[str, Edges]:
    """The per-edge values that a step takes, under its own names for them."""
    if isinstance(step, GraphLayer):
        return {name: per_edge[name] for name in step.edge_args if name in per_edge}
    if not _has_convs(step):
        return {}
    if isinstance(step, pyg.HeteroConv):
        convs = {key: getattr(conv, "conv", conv) for key, conv in step.convs.items()}
        taken = {
            f"{name}_dict": {
                key: value
                for key, value in by_type.items()
                if key in convs and takes(convs[key], name)
            }
            for name, by_type in per_edge.items()
        }
        return {name: by_type for name, by_type in taken.items() if by_type}
    names = inspect.signature(step.forward).parameters
    return {
        own: by_type
        for name, by_type in per_edge.items()
        for own in (name, f"{name}_dict")
        if own in names
    }
