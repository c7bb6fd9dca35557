"""Replacing several files of a folder as one.

The files that can be seen always come from one run, even if the process is killed.
The earlier files but the first are moved aside; then the first is replaced, which
commits the run; then the others move in. Whatever is left half done is undone or
finished, by the next run if need be.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

STAGING = ".torch-bls-staging"


@contextlib.contextmanager
def replacing(folder: Path, names: Sequence[str]) -> Iterator[list[Path]]:
    """Paths to write to, which take the place of ``names`` if all goes well.

    An earlier file is removed if its path is not written.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, names):
        new, old = (folder / STAGING / part for part in ("new", "old"))
        new.mkdir()
        yield [new / name for name in names]
        for path in new.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        old.mkdir()
        _move(folder, old, names[1:])
        _move(new, folder, names)


@contextlib.contextmanager
def locked(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Keeps other runs from changing the files, which are whole meanwhile."""
    staging = folder / STAGING
    staging.mkdir(exist_ok=True)
    lock = FileLock(staging / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}") from None
    try:
        _settle(folder, names)
        yield
    finally:
        try:
            _settle(folder, names)
        finally:
            lock.release()
        shutil.rmtree(staging, ignore_errors=True)


def _settle(folder: Path, names: Sequence[str]) -> None:
    new, old = (folder / STAGING / part for part in ("new", "old"))
    if old.exists():
        is_committed = not (new / names[0]).exists()
        _move(new if is_committed else old, folder, names[1:])
        shutil.rmtree(old)
    if new.exists():
        shutil.rmtree(new)


def _move(source: Path, target: Path, names: Sequence[str]) -> None:
    for name in names:
        if os.path.lexists(source / name):
            os.replace(source / name, target / name)
