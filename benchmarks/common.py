"""Graphs and timing for the benchmarks."""

import argparse
import ctypes
import functools
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch_geometric
from torch import Tensor

from torch_bls.ops.library import KERNELS

Graph = tuple[Tensor, int]  # edge_index, number of nodes


def load_arrays(name: str) -> dict[str, np.ndarray]:
    folder = os.environ.get("TORCH_BLS_DATA")
    if folder is None:
        raise SystemExit(f"Set TORCH_BLS_DATA to the folder that holds {name}.npz")
    return dict(np.load(Path(folder, f"{name}.npz")))


@functools.cache
def yelpchi() -> Graph:
    """The real graph: the union of its three relations."""
    arrays = load_arrays("yelpchi21")
    parts = [value for key, value in arrays.items() if key.startswith("edge_index")]
    edge_index = torch.from_numpy(np.concatenate(parts, axis=1)).long()
    return torch_geometric.utils.coalesce(edge_index), len(arrays["y"])


@functools.cache
def synthetic(num_nodes: int, num_edges: int, skew: float) -> Graph:
    """A simple undirected graph with log-normal expected degrees, in random order."""
    torch.manual_seed(0)
    share = torch.empty(num_nodes, dtype=torch.float64).log_normal_(std=skew).cumsum(0)
    pairs = torch.empty(0, dtype=torch.long)
    while len(pairs) < num_edges // 2:
        draws = torch.rand(2, int(0.6 * num_edges), dtype=torch.float64) * share[-1]
        low, high = torch.searchsorted(share, draws).aminmax(dim=0)
        pairs = torch.cat([pairs, (low * num_nodes + high)[low != high]]).unique()
    pairs = pairs[torch.randperm(len(pairs))[: num_edges // 2]]
    half = torch.stack([pairs // num_nodes, pairs % num_nodes])
    return torch.cat([half, half.flip(0)], dim=1), num_nodes


GRAPHS: dict[str, Callable[[float], Graph]] = {
    "yelpchi": lambda scale: shrink(yelpchi(), scale),
    "amazon": lambda scale: synthetic(
        int(11_944 * scale**0.5), int(8_796_784 * scale), 0.8
    ),
    "dgraph": lambda scale: synthetic(
        int(3_700_550 * scale), int(8_601_998 * scale), 0.7
    ),
    "small": lambda scale: synthetic(1_000, 10_000, 0.7),
}
TITLES = {
    "yelpchi": "YelpChi-21",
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


def time_once(run: Callable[[], object]) -> float:
    """Milliseconds of wall clock, including the wait for the GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return 1000 * (time.perf_counter() - start)


def race(
    runs: dict[str, Callable[[], object]], rounds: int = 3, warm_up: bool = True
) -> dict[str, float]:
    """The median time of each, taking turns so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values() if warm_up else ():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            spent = 0.0
            while spent < (20 if torch.cuda.is_initialized() else 200):
                times[name].append(time_once(run))
                spent += times[name][-1]
    return {name: statistics.median(values) for name, values in times.items()}


def peak_megabytes(run: Callable[[], object]) -> float:
    """How far ``run`` raises the memory in use, by CUDA's or Linux's count."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def high_water() -> float:
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)  # Freed memory would hide what is taken anew.
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    run()
    return high_water() - before


def print_header(device: str, columns: Sequence[str]) -> None:
    if device == "cpu":
        chip = f"{platform.machine()}, {torch.get_num_threads()} threads"
    else:
        chip = torch.cuda.get_device_name()
    print(
        f"\n{chip}, kernels: {KERNELS.get(device, 'none')}, torch {torch.__version__}, "
        f"PyG {torch_geometric.__version__}; times in ms\n"
    )
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: str | float) -> None:
    def show(cell: str | float) -> str:
        if isinstance(cell, str):
            return cell
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"

    print("| " + " | ".join(map(show, cells)) + " |", flush=True)


def times(ratio: float) -> str:
    return (
        f"{ratio:.0f}x"
        if ratio >= 20
        else f"{ratio:.1f}x"
        if ratio >= 2
        else f"{ratio:.2f}x"
    )
