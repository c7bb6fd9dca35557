"""A file for each finished trial. A spawned worker cannot import from __main__."""

import dataclasses
import json
import time
from pathlib import Path

import torch

from torch_bls.data.files import atomic

from .trial import Trial, run


def path_of(folder: Path, trial: Trial) -> Path:
    return folder / ("_".join(map(str, dataclasses.astuple(trial))) + ".json")


def run_and_store(trial: Trial, path: Path) -> None:
    torch.set_num_threads(1)  # A process for each core is faster than threads.
    torch.set_flush_denormal(True)
    start = time.process_time()
    result = run(trial) | {"seconds": time.process_time() - start}
    with atomic(path) as part:
        part.write_text(json.dumps(result))
