"""A file for each finished trial. A spawned worker cannot import from __main__."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import torch

from torch_bls.data.files import atomic

from .trial import Trial, run


def path_of(folder: Path, trial: Trial) -> Path:
    return folder / ("_".join(map(str, dataclasses.astuple(trial))) + ".json")


def run_and_store(trial: Trial, path: Path) -> None:
    torch.set_num_threads(1)  # A process for each core is faster than threads.
    torch.set_flush_denormal(True)
    start = time.process_time()
    result = _from_search(trial, path.parent) or run(trial)
    result["seconds"] = time.process_time() - start
    with atomic(path) as part:
        part.write_text(json.dumps(result))


def _from_search(trial: Trial, folder: Path) -> dict[str, Any] | None:
    """A run whose search never left rho 1 is, to the bit, the run on all edges."""
    search = path_of(folder, dataclasses.replace(trial, rho="auto"))
    if trial.rho != 1 or not search.exists():
        return None
    result = json.loads(search.read_text())
    return result if min(map(min, result["rhos"])) == 1 else None
