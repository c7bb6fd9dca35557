"""The file format of DGraph-Fin: an ``.npz``, alone or inside a ``.zip``."""

import contextlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from ..ops.checks import check_range
from .files import atomic

ZIP_NAME, NPZ_NAME = "DGraphFin.zip", "dgraphfin.npz"
MASKS = {"train_mask": "train_mask", "valid_mask": "val_mask", "test_mask": "test_mask"}
_KEYS = ("x", "y", "edge_index", "edge_type", "edge_timestamp", *MASKS)
# The mark is the archive's comment, so the arrays are exactly the published ones.
_SYNTHETIC = b"Synthetic data from torch_bls, not DGraph-Fin"


@contextlib.contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, IndexError) as error:
        raise ValueError(f"{path} is no valid DGraph-Fin file: {error}") from error


def is_synthetic(path: Path) -> bool:
    with _open(path) as archive:
        return archive.comment == _SYNTHETIC


def checksum(path: Path) -> int:
    """Tells files apart by the checksums in their tables of contents."""
    with _open(path) as archive:
        return zlib.crc32(repr([item.CRC for item in archive.infolist()]).encode())


def write_synthetic(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    def write_npz(file: Path | IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as npz:
            npz.comment = _SYNTHETIC
            for key, array in arrays.items():
                with npz.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as part:
        if path.suffix == ".npz":
            write_npz(part)
            return
        with zipfile.ZipFile(part, "w") as archive:
            archive.comment = _SYNTHETIC
            with archive.open(NPZ_NAME, "w", force_zip64=True) as member:
                write_npz(member)


def read(path: Path) -> Data:
    with _open(path) as archive, contextlib.ExitStack() as stack:
        file: IO[bytes]
        if path.suffix == ".npz":
            file = stack.enter_context(path.open("rb"))
        else:
            names = [name for name in archive.namelist() if Path(name).name == NPZ_NAME]
            if len(names) != 1:
                raise ValueError(f"it must hold one {NPZ_NAME} (found {len(names)})")
            # Unpacked once: inside an archive, each seek back would start over.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stack.enter_context(archive.open(names[0])), file)
            file.seek(0)
        return to_data(stack.enter_context(np.load(file, allow_pickle=False)))


def to_data(arrays: Mapping[str, np.ndarray]) -> Data:
    """The graph that the arrays of a file describe."""
    if missing := [key for key in _KEYS if key not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)}")

    def take(key: str, *shape: int | None) -> torch.Tensor:
        array = arrays[key]
        if len(shape) == 1 and array.shape[1:] == (1,):
            array = array[:, 0]
        if array.ndim != len(shape) or any(
            size not in (None, got)
            for size, got in zip(shape, array.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(
                f"'{key}' must have the shape [{wanted}] (got {list(array.shape)})"
            )
        if array.dtype.kind not in "iuf":
            raise ValueError(f"'{key}' must hold numbers (got {array.dtype})")
        dtype = np.float32 if key == "x" else np.int64
        return torch.from_numpy(array.astype(dtype, copy=False))

    x = take("x", None, None)
    y, edges = take("y", len(x)), take("edge_index", None, 2)
    if (y > 3).any():
        raise ValueError(f"'y' holds the label {int(y.max())}; the highest is 3")
    check_range("edge_index", edges, len(x))
    data = Data(
        x=x,
        y=y.where((y == 0) | (y == 1), -1),
        # A hidden label (-100) is unknown too, but its node is a target.
        background_mask=y >= 2,
        edge_index=edges.t().contiguous(),
        edge_type=take("edge_type", len(edges)),
        edge_time=take("edge_timestamp", len(edges)),
    )
    for key, name in MASKS.items():
        nodes = take(key, None)
        check_range(key, nodes, len(x))
        data[name] = index_to_mask(nodes, len(x))
    return data
