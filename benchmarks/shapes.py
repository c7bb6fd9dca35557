"""The graphs on which selection and layers are timed."""

import argparse
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch_geometric.utils import coalesce

from .graphs import load

Graph = tuple[Tensor, int]  # edge_index, number of nodes


@functools.cache
def yelpchi() -> Graph:
    """The real graph: the union of its three relations."""
    data = load("YelpChi-21")
    return coalesce(data.edge_index), data.num_nodes


@functools.cache
def synthetic(num_nodes: int, num_edges: int, skew: float | None) -> Graph:
    """A simple undirected graph with no cliques, in random order.

    Expected degrees are log-normal with the deviation ``skew``. Without one, they
    follow a power law with the exponent 2.3.
    """
    torch.manual_seed(0)
    share = torch.empty(num_nodes, dtype=torch.float64)
    if skew is None:
        share = (torch.randperm(num_nodes) + 1).double() ** (-1 / 1.3)
    else:
        share = share.log_normal_(std=skew) if skew else share.fill_(1)
    share = share.cumsum(0)
    pairs = torch.empty(0, dtype=torch.long)
    while len(pairs) < num_edges // 2:
        draws = torch.rand(2, int(0.6 * num_edges), dtype=torch.float64) * share[-1]
        low, high = torch.searchsorted(share, draws).aminmax(dim=0)
        pairs = torch.cat([pairs, (low * num_nodes + high)[low != high]]).unique()
    pairs = pairs[torch.randperm(len(pairs))[: num_edges // 2]]
    half = torch.stack([pairs // num_nodes, pairs % num_nodes])
    return torch.cat([half, half.flip(0)], dim=1), num_nodes


def star(num_nodes: int) -> Graph:
    """Every node is linked to node 0, in both directions and in random order."""
    leaves = torch.randperm(num_nodes - 1) + 1
    half = torch.stack([leaves, torch.zeros_like(leaves)])
    return torch.cat([half, half.flip(0)], dim=1), num_nodes


def dense(
    num_nodes: int, num_edges: int, skew: float | None
) -> Callable[[float], Graph]:
    return lambda scale: synthetic(
        int(num_nodes * scale**0.5), int(num_edges * scale), skew
    )


def sparse(num_nodes: int, num_edges: int, skew: float) -> Callable[[float], Graph]:
    return lambda scale: synthetic(int(num_nodes * scale), int(num_edges * scale), skew)


# Each takes the share of its edges to have.
GRAPHS: dict[str, Callable[[float], Graph]] = {
    "yelpchi": lambda scale: shrink(yelpchi(), scale),
    "random": dense(20_000, 4_000_000, 0),
    "amazon": dense(11_944, 8_796_784, 0.8),
    "power": dense(60_000, 4_000_000, None),
    "dgraph": sparse(3_700_550, 8_601_998, 0.7),
    "star": lambda scale: star(int(500_000 * scale)),
    "small": lambda scale: synthetic(1_000, 10_000, 0.7),
}
TITLES = {
    "yelpchi": "YelpChi-21",
    "random": "random",
    "power": "power law",
    "star": "star",
    "amazon": "Amazon-shaped",
    "dgraph": "DGraph-shaped",
    "small": "1,000 nodes",
}


def shrink(graph: Graph, scale: float) -> Graph:
    """The subgraph of the first nodes that has about this share of the edges."""
    edge_index, num_nodes = graph
    num_nodes = int(num_nodes * scale**0.5)
    return edge_index[:, (edge_index < num_nodes).all(dim=0)], num_nodes


def parser(description: str | None, graphs: Sequence[str]) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", default="cpu")
    result.add_argument("--graphs", nargs="+", choices=list(GRAPHS), default=graphs)
    return result
