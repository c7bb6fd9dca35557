"""Printing results as Markdown tables."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch
import torch_geometric

from torch_bls.ops.library import KERNELS


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return found[1] if found else platform.machine()


def print_header(device: str, columns: Sequence[str]) -> None:
    if device == "cpu":
        chip = f"{processor()}, {torch.get_num_threads()} threads"
    else:
        chip = torch.cuda.get_device_name()
    print(
        f"\n{chip}, kernels: {KERNELS.get(device, 'none')}, torch {torch.__version__}, "
        f"PyG {torch_geometric.__version__}\n"
    )
    print_columns(*columns)


def print_columns(*columns: str) -> None:
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: str | float) -> None:
    def show(cell: str | float) -> str:
        if isinstance(cell, str):
            return cell
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"

    print("| " + " | ".join(map(show, cells)) + " |", flush=True)


def times(ratio: float) -> str:
    decimals = (ratio < 20) + (ratio < 2)
    return f"{ratio:,.{decimals}f}\N{MULTIPLICATION SIGN}"
