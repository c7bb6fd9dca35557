"""A prepared graph under ``torch.compile``, which sees only a token for it.

Compiled code may overwrite what an operator returns, so the graph's own tensors
would have to be copied. Instead each operator looks the graph up by its token.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .library import define
from .prepared import Graph, Neighbors, Selection

F = TypeVar("F", bound=Callable[..., Any])
Prepare = Callable[[list[Tensor], list[int]], Graph]

_graphs: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_prepare: Prepare


def prepares_graphs(function: Prepare) -> Prepare:
    """Registers how a graph follows from the arguments of a :class:`TracedGraph`."""
    global _prepare
    _prepare = function
    return function


def _issue_token(tensors: list[Tensor], sizes: list[int]) -> Tensor:
    graph = _prepare(tensors, sizes)
    _graphs[graph.serial] = graph
    return torch.tensor(graph.serial, device="cpu")


_token = define(
    "graph_token(Tensor[] tensors, SymInt[] sizes) -> Tensor",
    _issue_token,
    lambda *_: torch.empty((), dtype=torch.long, device="cpu"),
)


class TracedGraph(Graph):
    """Holds ``edge_index`` and the layout; for a relation, also what selects it."""

    def __init__(
        self, tensors: list[Tensor], sizes: list[int], token: Tensor | None = None
    ) -> None:
        self.tensors, self.sizes = tensors, sizes
        self.token = _token(tensors, sizes) if token is None else token
        self.num_sources, self.num_targets = sizes[0], sizes[1]
        self.loops = sizes[2] == 1
        self.num_edges, self.device = tensors[0].size(1), tensors[0].device

    def split(self, edge_type: Tensor, count: int) -> list[Graph]:
        tensors = [*self.tensors, edge_type]
        return [TracedGraph(tensors, [*self.sizes, count, r]) for r in range(count)]


def _look_up(tensors: list[Tensor], sizes: list[int], token: Tensor) -> Graph:
    graph = _graphs.get(int(token))  # The cache may have dropped it meanwhile.
    return _prepare(tensors, sizes) if graph is None else graph


def graph_operator(
    schema: str, fake: Callable[..., Any], is_cached: bool = False
) -> Callable[[F], F]:
    """Makes ``function(neighbors, *args)`` one opaque operator when it is compiled.

    ``schema`` lists ``args`` alone, and ``fake`` gives empty results.
    """
    name, _, rest = schema.partition("(")
    leading = "Tensor[] tensors, SymInt[] sizes, Tensor token, Tensor[] selection"
    leading += ", bool added, bool given" + ("" if rest.startswith(")") else ", ")

    def unflattened(run: Callable[..., Any], graph_from: Any) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            selection = Selection(*args[3]) if args[3] else None
            return run(
                Neighbors(graph_from(*args[:3]), selection, *args[4:6]), *args[6:]
            )

        return call

    def decorate(function: F) -> F:
        run = (lambda *args: function(*args).clone()) if is_cached else function
        operator = define(
            f"{name}({leading}{rest}",
            unflattened(run, _look_up),
            unflattened(fake, TracedGraph),
        )

        @functools.wraps(function)
        def call(neighbors: Neighbors, *args: Any) -> Any:
            graph = neighbors.graph
            if not isinstance(graph, TracedGraph):
                return function(neighbors, *args)
            selection = [t for t in neighbors.selection or () if t is not None]
            flat = graph.tensors, graph.sizes, graph.token, selection
            return operator(*flat, neighbors.added, neighbors.given, *args)

        return cast(F, call)

    return decorate
