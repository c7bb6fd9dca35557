"""Measuring time and memory."""

import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


class Elsewhere(float):
    """The milliseconds that another process reports of a run."""


def time_once(run: Callable[[], object]) -> float:
    """Milliseconds of wall clock, including the wait for the GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    result = run()
    wait()
    return result if type(result) is Elsewhere else 1000 * (time.perf_counter() - start)


def race(
    runs: dict[str, Callable[[], object]],
    rounds: int = 3,
    warm_up: bool = True,
    turn: float = 200,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """The time of each, in turns of ``turn`` ms so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values() if warm_up else ():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            spent = 0.0
            while spent < (20 if torch.cuda.is_initialized() else turn):
                times[name].append(time_once(run))
                spent += times[name][-1]
    return {name: summary(values) for name, values in times.items()}


def high_water() -> float:
    """The most megabytes that this process has had resident."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def peak_megabytes(run: Callable[[], object]) -> float:
    """How far ``run`` raises the memory in use, by CUDA's or Linux's count."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    ctypes.CDLL(None).malloc_trim(0)  # Freed memory would hide what is taken anew.
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    run()
    return high_water() - before
