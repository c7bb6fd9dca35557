"""From paths and data frames to sheets, with the types that they came with."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from .delimited import read_delimited
from .files import File, check_size, check_width, files_in
from .sheet import Sheet, normalise, series_of

# A path, a Polars or pandas data frame, or a list of them
Source = str | os.PathLike[str] | pl.DataFrame | Sequence[Any] | Any


def sheets_of(source: Source, role: str, wanted: Sequence[str]) -> Iterator[Sheet]:
    """``role`` names a data frame in messages. The ``wanted`` columns mark a header."""
    name = f"the {role} table"
    if isinstance(source, str | os.PathLike):
        yield from _read_path(source, wanted)
    elif isinstance(source, list | tuple):
        for number, part in enumerate(source, 1):
            yield from sheets_of(part, f"{role} [{number}]", wanted)
    elif isinstance(source, pl.DataFrame):
        yield Sheet(name, source.columns, source.get_columns(), len(source))
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        yield _from_pandas(name, source, wanted)
    else:
        raise TypeError(
            f"Expected a path or a data frame for {name} (got {type(source).__name__})"
        )


def _read_path(path: str | os.PathLike[str], wanted: Sequence[str]) -> Iterator[Sheet]:
    name = str(path)
    try:
        for file in files_in(path):
            name = file.name
            if file.suffix in (".parquet", ".pq"):
                yield _read_parquet(file)
            elif file.suffix in (".xlsx", ".xlsm"):
                from .workbook import read_workbook  # Only these wait for openpyxl.

                yield from read_workbook(file, wanted)
            else:
                yield read_delimited(file, wanted)
    except (Exception, pl.exceptions.PanicException) as error:
        # Each format and compression has errors of its own.
        if getattr(error, "filename", None) or str(error).startswith(str(path)):
            raise
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise ValueError(f"{name} cannot be read: {cause}") from error


def _read_parquet(file: File) -> Sheet:
    with file.open() as stream:
        content = stream.read()
    scan = pl.scan_parquet(content)
    width = len(scan.collect_schema())
    check_width(file.name, width)
    cells = width * scan.select(pl.len()).collect().item()
    check_size(file.name, [cells], len(content))  # at least a byte for each
    frame = scan.collect()
    return Sheet(file.name, frame.columns, frame.get_columns(), len(frame))


def _from_pandas(name: str, frame: Any, wanted: Sequence[str]) -> Sheet:
    """Column by column, since Polars' own conversion needs pyarrow."""
    columns, skipped = [(str(key), column) for key, column in frame.items()], []
    taken = {normalise(key) for key, _ in columns}
    for level, key in enumerate(frame.index.names):
        if key is None or normalise(str(key)) in taken:
            continue
        if normalise(str(key)) in wanted:
            columns.append((str(key), frame.index.get_level_values(level).to_series()))
        else:
            skipped.append(f"index {key!r}")
    series = [_from_series(column) for _, column in columns]
    return Sheet(name, [key for key, _ in columns], series, len(frame), skipped=skipped)


def _from_series(column: Any) -> pl.Series:
    if column.dtype.kind == "M" and getattr(column.dtype, "tz", None):
        column = column.dt.tz_convert(None)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "mM":
        return pl.Series(column.to_numpy().astype(f"{column.dtype.kind}8[us]"))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    return series_of(column.astype(object).where(column.notna(), None).tolist())
