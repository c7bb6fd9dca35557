"""One call of a PyG conv: its arguments by name, and the same call on fewer edges."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, MeshCNNConv, MessagePassing

from ..ops.cache import index_tensors
from ..ops.checks import check_same_device
from ..ops.graph import Graph, endpoints, graph_of

EDGE_ARGS = ("edge_weight", "edge_attr", "edge_type")
_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def argument_names(conv: torch.nn.Module, edge_args: Sequence[str] = ()) -> list[str]:
    """The positional arguments of a conv. Raises if it cannot be wrapped."""
    refusal = f"BLSConv cannot wrap {type(conv).__name__}"
    if not isinstance(conv, MessagePassing):
        raise TypeError(
            f"{refusal}, which is not a MessagePassing layer. If it holds convs, wrap "
            "those instead, as torch_bls.wrap_convs does; otherwise use it unwrapped."
        )
    if isinstance(conv, MeshCNNConv):
        raise TypeError(
            f"{refusal}, which needs exactly four neighbours for each node. "
            "Use it unwrapped."
        )
    parameters = inspect.signature(conv.forward).parameters
    names = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if "edge_index" not in names[1:]:
        raise TypeError(
            f"{refusal}, whose forward({', '.join(parameters)}) has no single "
            "'edge_index' after the node features to select from. Use it unwrapped, "
            "with edges that torch_bls.ops.select_neighbors has chosen, or, on a "
            "heterogeneous graph, wrap the convs of a HeteroConv."
        )
    for name in edge_args:
        if not takes(conv, name):
            raise ValueError(f"{type(conv).__name__}.forward has no argument '{name}'")
    return names


def takes(conv: MessagePassing, name: str) -> bool:
    parameters = inspect.signature(conv.forward).parameters.values()
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in parameters)


def as_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class ConvCall:
    def __init__(
        self,
        conv: MessagePassing,
        names: list[str],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        num_targets: int | None = None,
    ) -> None:
        self.conv, self.names, self.args, self.kwargs = conv, names, args, kwargs
        self.named = {**dict(zip(names, args, strict=False)), **kwargs}
        for name in (names[0], "edge_index"):
            if name not in self.named:
                raise TypeError(f"{type(conv).__name__} needs the argument '{name}'")
        self.x = self.named[names[0]]
        self.adjacency = adjacency = self.named["edge_index"]
        if not isinstance(adjacency, Tensor) or adjacency.layout not in _LAYOUTS:
            raise TypeError(
                "'edge_index' must be a [2, E] tensor or a torch sparse tensor (got "
                f"{type(adjacency).__name__}). Convert a torch_sparse.SparseTensor "
                "with its to_torch_sparse_csr_tensor()."
            )
        self.is_sparse = adjacency.layout != torch.strided
        if not self.is_sparse and (adjacency.dim() != 2 or adjacency.size(0) != 2):
            raise ValueError(
                f"'edge_index' must be [2, E] (got {list(adjacency.shape)})"
            )
        pair = self.x if isinstance(self.x, (tuple, list)) else (self.x, self.x)
        self.source, self.target = pair
        self.is_bipartite = self.source is not self.target
        self.num_targets = num_targets
        if num_targets is not None:
            self.target = self._first_nodes(num_targets)

    def _first_nodes(self, count: int) -> Tensor:
        if self.is_sparse or not isinstance(self.x, Tensor) or self.x.dim() != 2:
            raise ValueError(
                "'num_targets' needs one [N, F] feature matrix and a [2, E] edge_index"
            )
        if not 0 <= count <= self.x.size(0):
            raise ValueError(
                f"'num_targets' must lie between 0 and the number of nodes, "
                f"{self.x.size(0)} (got {count})"
            )
        return self.x[:count]

    @property
    def num_edges(self) -> int:
        return index_tensors(self.adjacency)[-1].size(-1)

    @property
    def is_pair_reversed(self) -> bool:
        """With ``flow="target_to_source"``, PyG reads a pair as (target, source)."""
        return self.is_bipartite and self.conv.flow == "target_to_source"

    @property
    def has_features(self) -> bool:
        sides = self.source, self.target
        return all(isinstance(x, Tensor) and x.is_floating_point() for x in sides)

    def features(self) -> Tensor | tuple[Tensor, Tensor]:
        """One detached row for each node; a pair on a bipartite graph."""
        if self.is_bipartite:
            return self.rows(self.source), self.rows(self.target)
        return self.rows(self.source)

    def rows(self, x: Tensor) -> Tensor:
        x = x.detach()
        if x.dim() <= 2:
            return x if x.dim() == 2 else x[:, None]
        return x.movedim(self.conv.node_dim, 0).flatten(1, -2).mean(dim=1)

    def ends(self) -> tuple[Tensor, Tensor]:
        """The source and the target of each edge's message."""
        source, target = endpoints(self.adjacency)
        is_flipped = self.conv.flow == "target_to_source"
        return (target, source) if is_flipped else (source, target)

    def graph(self) -> Graph:
        adjacency = self.adjacency
        check_same_device(x=self.target, edge_index=adjacency)
        dim = self.conv.node_dim if self.target.dim() > 2 else 0
        sizes = self.source.size(dim), self.target.size(dim)
        sources, targets = sizes[::-1] if self.is_pair_reversed else sizes
        flip = self.conv.flow == "target_to_source"
        return graph_of(adjacency, sources, targets, not self.is_bipartite, flip)

    def check_per_edge(self, name: str, value: Tensor) -> None:
        if value.shape[:1] != (self.num_edges,):
            raise ValueError(
                f"'{name}' must have one row for each of the {self.num_edges} edges "
                f"(got the shape {list(value.shape)})"
            )

    def _check_not_per_edge(self, name: str, value: Tensor) -> None:
        if value.dim() == 0 or value.size(0) != self.num_edges:
            return
        if value.size(0) not in (self.source.size(0), self.target.size(0)):
            raise ValueError(
                f"'{name}' of {type(self.conv).__name__} has a row for each edge, so "
                f"it must lose the rows of the dropped ones. Pass edge_args=['{name}'] "
                "to BLSConv or wrap_convs."
            )

    def run(self, mask: Tensor | None, edge_args: Sequence[str]) -> Any:
        """The conv itself, on the edges of ``mask``."""
        conv, changed, masks = self.conv, {}, {}
        if mask is not None:
            index = mask.nonzero().squeeze(1)
            if torch.compiler.is_exporting() and _branches_on_edges(conv):
                torch._check(index.size(0) > 0)
            changed["edge_index"] = _filter(self.adjacency, mask, index)
            for name, value in self.named.items():
                if not isinstance(value, Tensor):
                    continue
                if name in edge_args:
                    self.check_per_edge(name, value)
                    changed[name] = value.index_select(0, index)
                elif name not in (self.names[0], "edge_index"):
                    self._check_not_per_edge(name, value)
            if conv.explain:  # An explainer's masks cover every edge.
                for name in ("_edge_mask", "_loop_mask"):
                    if (value := getattr(conv, name)) is not None:
                        masks[name] = value[index]
        edge_index = changed.get("edge_index", self.adjacency)
        if not self.is_sparse and edge_index.dtype == torch.int32:
            # With int32 indices, torch's scatter_add has a wrong gradient on the CPU.
            changed["edge_index"] = edge_index.long()
        if getattr(conv, "cached", False):  # It would keep the first selection.
            conv.cached = False
            for name in [name for name in conv.__dict__ if name.startswith("_cached_")]:
                setattr(conv, name, None)

        args = [changed.get(n, a) for n, a in zip(self.names, self.args, strict=False)]
        args += self.args[len(args) :]
        kwargs = {name: changed.get(name, arg) for name, arg in self.kwargs.items()}
        if not masks:
            return self._at_targets(conv(*args, **kwargs))
        with _overriding(conv, masks):
            return self._at_targets(conv(*args, **kwargs))

    def _at_targets(self, out: Any) -> Any:
        if self.num_targets is None:
            return out
        if isinstance(out, tuple):
            return out[0][: self.num_targets], *out[1:]
        return out[: self.num_targets]


def _branches_on_edges(conv: MessagePassing) -> bool:
    """Whether an exported program must know that the conv gets at least one edge."""
    return isinstance(conv, GATConv) and not conv.add_self_loops


@contextlib.contextmanager
def _overriding(conv: MessagePassing, values: dict[str, Tensor]) -> Iterator[None]:
    attributes = vars(conv)  # These take precedence over registered parameters.
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def _filter(adjacency: Tensor, mask: Tensor, index: Tensor) -> Tensor:
    if isinstance(adjacency, EdgeIndex):
        return adjacency[:, mask]  # A mask, unlike an index, keeps the sort order.
    if adjacency.layout == torch.strided:
        return adjacency.gather(1, index.expand(2, -1))
    parts, shape = index_tensors(adjacency), adjacency.shape
    if adjacency.layout != torch.sparse_coo:
        ptr = torch.searchsorted(index, parts[0].long()).to(parts[0].dtype)
        return torch.sparse_compressed_tensor(
            ptr,
            parts[1][index],
            adjacency.values()[index],
            shape,
            layout=adjacency.layout,
            check_invariants=False,
        )
    coalesced = adjacency.is_coalesced()
    if adjacency.requires_grad and not coalesced:
        raise ValueError("A sparse COO tensor that needs a gradient must be coalesced")
    values = adjacency.values() if coalesced else adjacency._values()
    return torch.sparse_coo_tensor(
        parts[0][:, index],
        values[index],
        shape,
        is_coalesced=coalesced,
        check_invariants=False,
    )
