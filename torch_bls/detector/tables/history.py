"""The timed rows that a detector has seen, with their edges and joined rows.

It holds plain numbers. Ids, links and categories are hashes, and NaN is missing.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from ..hashing import hash_rows, number_copies
from . import cells
from .data import TableData
from .schema import Schema

ROWS, EDGES = "rows", "edges"
SETTLED = 0  # the arrival of a row that can no longer be an alert


def value(name: str) -> str:
    """The place of a user's column. Its name has no space, so nothing clashes."""
    return f"value {name}"


def link(name: str) -> str:
    return f"link {name}"


def joined(number: int) -> str:
    return f"join {number}"


class History(NamedTuple):
    """A frame for each table, whose column ``key`` tells which rows are the same.

    The rows also have a ``time``, a label ``y``, and an ``arrival``, which counts
    the batches in which they came.
    """

    schema: Schema
    frames: dict[str, pl.DataFrame]

    @classmethod
    def of(cls, data: TableData, y: torch.Tensor) -> "History":
        columns = {
            "key": data.key.numpy(),
            "time": data.node_time.double().numpy(),
            "y": y.to(torch.int8).numpy(),
            "arrival": np.full(len(y), SETTLED, np.int32),
        }
        for name, column in zip(data.schema.features, data.x.t(), strict=True):
            columns[value(name)] = column.double().contiguous().numpy()
        for name in data.schema.entities:
            columns[link(name)] = cells.link_codes(data.links(name))
        return cls(data.schema, {ROWS: pl.DataFrame(columns)} | data.further)

    @staticmethod
    def layout(schema: Schema) -> dict[str, pl.Schema]:
        """The columns of each frame."""
        rows = {"key": pl.Int64, "time": pl.Float64, "y": pl.Int8, "arrival": pl.Int32}
        names = [*map(value, schema.features), *map(link, schema.entities)]
        found = {ROWS: rows | dict.fromkeys(names, pl.Float64)}
        further = {joined(n): (["ours"], j.columns) for n, j in enumerate(schema.joins)}
        if schema.edges is not None:
            further[EDGES] = ["src", "dst", "type"], schema.edges
        for table, (ends, columns) in further.items():
            names = [*ends, *map(value, sorted(columns.parsers))]
            found[table] = {"key": pl.Int64} | dict.fromkeys(names, pl.Float64)
        return {table: pl.Schema(columns) for table, columns in found.items()}

    @classmethod
    def empty(cls, schema: Schema) -> "History":
        frames = {name: each.to_frame() for name, each in cls.layout(schema).items()}
        return cls(schema, frames)

    @property
    def rows(self) -> pl.DataFrame:
        return self.frames[ROWS]

    def with_rows(self, rows: pl.DataFrame) -> "History":
        return self._replace(frames=self.frames | {ROWS: rows})

    def compact(self) -> "History":
        """In one piece and in the order of time, which makes it quick to search."""
        frames = self.frames | {ROWS: self.rows.sort("time", "key")}
        return self._replace(frames={name: f.rechunk() for name, f in frames.items()})

    def merge(self, given: "History", has_labels: bool) -> "History":
        """The given rows come last, and replace the stored ones with their keys.

        New rows are a new arrival, as are those with another time than before. Any
        other keeps its arrival, unless its label changes: then it has been reviewed.
        """
        frames = {}
        for name, stored in self.frames.items():
            new = given.frames[name]
            is_replaced = stored["key"].is_in(new["key"].implode())
            if name == ROWS:
                new = self._arriving(new, is_replaced.arg_true(), has_labels)
            kept = stored.filter(~is_replaced) if is_replaced.any() else stored
            frames[name] = pl.concat([kept, new], rechunk=False)
        return self._replace(frames=frames)

    def _arriving(
        self, new: pl.DataFrame, replaced: pl.Series, has_labels: bool
    ) -> pl.DataFrame:
        before = self.rows.select("key", "time", was="y", came="arrival")[replaced]
        same = ["key", "time"]
        both = new.join(before.unique(same), same, "left", maintain_order="left")
        y = pl.col("y") if has_labels else pl.col("was").fill_null(-1)
        is_reviewed = (y != pl.col("was")) & (y >= 0)
        latest = self.rows["arrival"].to_numpy().max(initial=SETTLED)
        arrival = pl.when(is_reviewed).then(SETTLED).otherwise("came")
        both = both.with_columns(y=y, arrival=arrival.fill_null(int(latest) + 1))
        return both.select(new.columns).cast(new.schema)

    def edges_of(self, end: str, keys: np.ndarray) -> pl.DataFrame:
        """The edges with one of ``keys`` at their ``end``, ``src`` or ``dst``.

        Each has the ``row`` at its other end, and that row's time and label. An edge
        without a time of its own counts from the time of that row.
        """
        assert self.schema.edges is not None
        edges = self.frames[EDGES].filter(among(end, keys))
        edges = edges.with_columns(peer="dst" if end == "src" else "src")
        peers = self.rows.select(
            pl.row_index("row"), "y", peer=pl.col("key").cast(float), row_time="time"
        )
        peers = peers.filter(among("peer", edges["peer"].to_numpy()))
        edges = edges.join(peers.unique("peer"), "peer", "left")
        dated = self.schema.edges.time
        time = value(dated) if dated else pl.col("row_time").fill_null(-np.inf)
        return edges.with_columns(time=time)


def among(name: str, keys: np.ndarray) -> pl.Expr:
    """Whether a column holds one of the keys, of which NaN is none."""
    return pl.col(name).is_in(pl.Series(np.unique(keys[~np.isnan(keys)])).implode())


def further_frame(
    ends: dict[str, np.ndarray], values: dict[str, np.ndarray], key: np.ndarray | None
) -> pl.DataFrame:
    """Edges or joined rows. Without a ``key``, their contents identify them."""
    columns = ends | {value(name): values[name] for name in sorted(values)}
    if key is None:
        content = hash_rows(columns.values(), len(next(iter(ends.values()))))
        key = number_copies(content, content)
    return pl.DataFrame({"key": key} | columns)
