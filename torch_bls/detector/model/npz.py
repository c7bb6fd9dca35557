"""Files of plain arrays and a JSON header, which run no code when they are read."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from polars.exceptions import PolarsError

from ...data.files import atomic

Arrays = dict[str, np.ndarray]

MAX_BYTES = 2**30  # that a file may unpack to, beyond its own size
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    *(RuntimeError, EOFError, OSError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, msgspec.MsgspecError, PolarsError),
)


def write(path: Path, header: object, arrays: Arrays, compress: bool) -> None:
    entries: dict[str, Any] = {"header": as_array(msgspec.json.encode(header))} | arrays
    with atomic(path) as part, part.open("wb") as file:
        (np.savez_compressed if compress else np.savez)(file, **entries)
        file.flush()
        os.fsync(file.fileno())  # Some disks only now admit to being full.


@contextlib.contextmanager
def reading(path: Path, format: str, what: str) -> Iterator[tuple[Any, Arrays]]:
    """The header and the arrays. Any error in the block means a damaged file."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                assert stored.zip is not None
                size = sum(entry.file_size for entry in stored.zip.infolist())
                if size > MAX_BYTES + path.stat().st_size:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
                arrays = dict(stored)
            header = msgspec.json.decode(arrays.pop("header").tobytes())
            if (found := header.pop("format")) != format:
                raise ValueError(f"its format is {found!r}")
            yield header, arrays
        except _DAMAGE as error:
            cause = " ".join(str(error).split())[:300]
            cause = f"it lacks {cause}" if isinstance(error, KeyError) else cause
            raise ValueError(f"{path} is damaged or no {what} ({cause})") from error


def as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
