"""Opening files and archives, within limits that are checked before any parsing."""

import bz2
import functools
import gzip
import lzma
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

MAX_BYTES = 8 * 2**30  # of one file or archive, decompressed
MAX_RATIO, ANY_RATIO_UP_TO = 100, 64 * 2**20  # of decompressed to compressed size
MAX_LINE = 2**20  # characters
MAX_COLUMNS = 10_000

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class File(NamedTuple):
    name: str  # for messages
    suffix: str  # of the content, in lower case
    open: Callable[[], IO[bytes]]


def files_in(path: str | os.PathLike[str]) -> Iterator[File]:
    """The file itself, or those in a folder or a zip archive."""
    path, size = Path(path), os.stat(path).st_size
    suffix = path.suffix.lower()
    if path.is_dir():
        for each in sorted(filter(_is_data, path.iterdir())):
            yield from files_in(each)
    elif suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            check_archive(str(path), archive, size)
            for entry in archive.infolist():
                member = PurePath(entry.filename)
                if _is_data(member) and not entry.is_dir():
                    opener = functools.partial(archive.open, entry)
                    yield File(f"{path}/{member}", member.suffix.lower(), opener)
    elif suffix in _OPENERS:
        opener = functools.partial(_OPENERS[suffix], path)
        with opener() as stream:
            blocks = iter(functools.partial(stream.read, 2**20), b"")
            check_size(str(path), map(len, blocks), size)
        yield File(str(path), path.with_suffix("").suffix.lower(), opener)
    else:
        check_size(str(path), [size], size)
        yield File(str(path), suffix, lambda: path.open("rb"))


def check_archive(name: str, archive: zipfile.ZipFile, size: int) -> None:
    if any(entry.flag_bits & 1 for entry in archive.infolist()):
        raise ValueError(f"{name} is protected by a password. Unpack it first.")
    # zipfile never gives more bytes than an entry declares.
    check_size(name, (entry.file_size for entry in archive.infolist()), size)


def check_size(name: str, sizes: Iterable[int], stored: int) -> None:
    """Raises as soon as the ``sizes`` that ``stored`` bytes unpack to pass a limit."""
    total = 0
    for size in sizes:
        total += size
        if total > MAX_BYTES:
            raise ValueError(
                f"{name} holds more than the limit of {MAX_BYTES >> 30} GiB. Leave out "
                "some rows or columns."
            )
        if total > max(ANY_RATIO_UP_TO, MAX_RATIO * stored):
            raise ValueError(
                f"{name} unpacks to more than the limit of {MAX_RATIO} times its size. "
                "If that is right, save it without compression."
            )


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"{name} has {columns:,} columns, more than the limit of {MAX_COLUMNS:,}"
        )


def _is_data(path: PurePath) -> bool:
    """Not what macOS, Excel or Spark leave beside the data."""
    return not path.name.startswith((".", "_", "~$"))
