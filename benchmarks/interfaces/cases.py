"""The list of timed interfaces, and the input that they share."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch_geometric.data import Data, HeteroData

Run = Callable[[], object]
Pair = tuple[Run, Run]  # ours, and what it is compared with
FEATURES, RELATIONS, CLASSES = 40, 5, 3


class Case(NamedTuple):
    name: str
    rival: str  # a peer that does the same job or, after "floor:", only a part of it
    prepare: Callable[[Data], Pair]
    share: float  # of the usual number of nodes, for the slow ones


CASES: list[Case] = []
_scratch = tempfile.TemporaryDirectory()


def case(name: str, rival: str, share: float = 1) -> Callable:
    def register(prepare: Callable[[Data], Pair]) -> Callable[[Data], Pair]:
        CASES.append(Case(name, rival, prepare, share))
        return prepare

    return register


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@functools.cache
def make_graph(size: int) -> Data:
    """Synthetic and directed, with power-law in-degrees: one node has 2% of the edges
    at 100,000 nodes. Nothing in the library was tuned to its shape."""
    torch.manual_seed(0)
    edges, x = 12 * size, torch.randn(size, FEATURES)
    target = torch.randperm(size)[(size * torch.rand(edges).double() ** 3).long()]
    risk = x[:, 0] + x[:, 1] * x[:, 2] + torch.randn(size)
    background = torch.rand(size) < 0.3
    classes = ((risk > 1.5).long() + (risk > 2.5)).masked_fill(background, -1)
    return Data(
        x=x,
        edge_index=torch.stack([torch.randint(size, (edges,)), target]),
        edge_type=torch.randint(RELATIONS, (edges,)),
        edge_time=torch.randint(10**9, 2 * 10**9, (edges,)),
        y=classes.clamp(max=1),
        classes=classes,
        background_mask=background,
        train_mask=~background & (torch.rand(size) < 0.6),
    )


def with_two_types(data: Data) -> HeteroData:
    """The same graph, with the first half of its nodes as type "a", the rest "b"."""
    node_type = (torch.arange(data.num_nodes) >= data.num_nodes // 2).long()
    source, target = node_type[data.edge_index]
    names = [(first, "to", second) for first in "ab" for second in "ab"]
    plain = Data(data.x, data.edge_index)
    return plain.to_heterogeneous(node_type, 2 * source + target, ["a", "b"], names)
