"""The history of a timed model, in a file of its own beside it."""

from pathlib import Path

import polars as pl

from ..tables.history import History
from ..tables.schema import Schema
from . import npz

FORMAT, VERSION = "torch_bls.History", 1


def beside(model: Path) -> Path:
    return model.with_name(model.name.removesuffix(".npz") + ".history.npz")


def write(path: Path, history: History) -> None:
    frames = history.compact().frames
    columns = {table: frame.columns for table, frame in frames.items()}
    arrays = {
        f"{table}/{number}": column.to_numpy()
        for table, frame in frames.items()
        for number, column in enumerate(frame)
    }
    header = {"format": FORMAT, "version": VERSION, "columns": columns}
    npz.write(path, header, arrays, compress=False)


def read(path: Path, schema: Schema) -> History:
    """It is empty if there is no file."""
    if not path.exists():
        return History.empty(schema)
    with npz.reading(path, FORMAT, "history of this model") as (header, arrays):
        if header["version"] != VERSION:
            raise ValueError(f"its version is {header['version']!r}, and not {VERSION}")
        frames = {
            table: pl.DataFrame(
                {c: arrays[f"{table}/{n}"] for n, c in enumerate(names)}
            )
            for table, names in header["columns"].items()
        }
        if {table: f.schema for table, f in frames.items()} != History.layout(schema):
            raise ValueError("it has other columns")
        history = History(schema, frames)
        is_sound = pl.col("time").is_finite() & pl.col("y").is_between(-1, 1)
        if not history.rows.select(is_sound.all()).item():
            raise ValueError("some times or labels are impossible")
        return history
