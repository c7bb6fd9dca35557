"""One CSV file, Parquet file or data frame, with errors that say where."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import charset_normalizer
import fsspec
import polars as pl

Source = str | os.PathLike[str] | pl.DataFrame | Any  # or a pandas DataFrame

_MAX_TITLE_LINES = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # by preference
_UNNAMED = re.compile(r"(unnamed:_\d+|__index_level_\d+__)?")  # a saved row index


def normalise(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


class Table:
    """The named columns and the non-empty rows of a source.

    Args:
        source: A path or a data frame.
        role: What to call a data frame in messages.
        key: A column that it must have, which shows where the header is.
    """

    def __init__(self, source: Source, role: str, key: str) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self.name, self.separator = str(source) if is_path else f"the {role} table", ","
        try:
            names, frame, first_row = self._read(source, key)
        except (pl.exceptions.PolarsError, csv.Error) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"{self.name} cannot be read: {cause}") from error

        self.columns: dict[str, pl.Series] = {}
        for name, column in zip(map(normalise, names), frame, strict=True):
            if name in self.columns:
                raise ValueError(f"{self.name} has two columns named {name!r}")
            if not _UNNAMED.fullmatch(name):
                self.columns[name] = _tidy(column).alias(name)
        self.column(key)
        filled = pl.DataFrame(self.columns).select(
            pl.any_horizontal(pl.all().is_not_null())
        )
        self.rows = filled.to_series().arg_true() + first_row
        if len(self.rows) < len(frame):
            keep = filled.to_series()
            self.columns = {name: c.filter(keep) for name, c in self.columns.items()}

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> pl.Series:
        if name not in self.columns:
            raise ValueError(
                f"{self.name} has no column {name!r}. Its columns are "
                f"{', '.join(map(repr, self.columns))}."
            )
        return self.columns[name]

    def refuse(self, name: str, bad: pl.Series, problem: str) -> None:
        """Raises at the first bad row of a column, if there is one."""
        if len(found := bad.arg_true()):
            value = self.columns[name][found[0]]
            shown = "a blank" if value is None else repr(str(value)[:80])
            self.fail(name, f"{shown} {problem}", self.rows[found[0]])

    def fail(self, name: str, problem: str, row: int | None = None) -> NoReturn:
        where = "" if row is None else f", row {row}"
        raise ValueError(f"{self.name}, column {name!r}{where}: {problem}")

    def _read(self, source: Source, key: str) -> tuple[list[str], pl.DataFrame, int]:
        """The column names, the cells, and the number of their first row."""
        if isinstance(source, str | os.PathLike):
            if Path(source).suffix.lower() not in (".parquet", ".pq"):
                return self._read_csv(read_utf8(source), key)
            with Path(source).open("rb") as file:
                source = pl.read_parquet(file)
        if isinstance(source, pl.DataFrame):
            return source.columns, source, 1
        if not hasattr(source, "to_csv"):
            raise TypeError(
                f"Expected a path or a data frame for {self.name} "
                f"(got {type(source).__name__})"
            )
        # Polars would need pyarrow for pandas' text columns.
        return *self._read_csv(source.to_csv(lineterminator="\n").encode(), key)[:2], 1

    def _read_csv(self, text: bytes, key: str) -> tuple[list[str], pl.DataFrame, int]:
        title_lines, self.separator = self._find_header(text, key)

        def lines() -> Iterator[bytes]:
            return itertools.islice(io.BytesIO(text), title_lines, None)

        def records() -> Iterator[list[str]]:
            return csv.reader(map(bytes.decode, lines()), delimiter=self.separator)

        names, first_row = next(records()), title_lines + 2
        # Polars pads a short row, which would shift its values or drop its label.
        # Without quotes, counting separators rules that out at a fraction of the cost.
        counts = map(bytes.count, lines(), itertools.repeat(ord(self.separator)))
        is_even = b'"' not in text and set(counts) == {len(names) - 1}
        for row, record in enumerate(() if is_even else records(), first_row - 1):
            if len(record) != len(names) and "".join(record).strip():
                raise ValueError(
                    f"{self.name}, row {row}: {len(record)} fields, but the header "
                    f"has {len(names)}"
                )
        frame = pl.read_csv(
            text,
            separator=self.separator,
            skip_lines=title_lines,
            has_header=False,
            infer_schema=False,
            truncate_ragged_lines=True,
        )
        return names, frame[1:], first_row

    def _find_header(self, text: bytes, key: str) -> tuple[int, str]:
        """The first line that names the key column, and the separator beside it."""
        lines = [
            b.decode() for b in itertools.islice(io.BytesIO(text), _MAX_TITLE_LINES)
        ]
        for number, line in enumerate(lines):
            parts = re.split(r"([,;\t|])", line)
            names = [normalise(part.replace('"', "")) for part in parts[::2]]
            if key in names:
                separators = parts[1::2] or [","]
                return number, separators[min(names.index(key), len(separators) - 1)]
        begins = (
            f"It begins with {lines[0].strip()[:200]!r}" if lines else "It is empty"
        )
        raise ValueError(f"{self.name} has no column {key!r}. {begins}.")


def read_utf8(path: str | os.PathLike[str]) -> bytes:
    """A text file, decompressed, in UTF-8 and with plain line ends."""
    os.stat(path)  # for the usual message
    try:
        local = fsspec.filesystem("file")
        with local.open(os.path.abspath(path), compression="infer") as file:
            content = file.read()
    except Exception as error:  # Each compression has errors of its own.
        raise ValueError(f"{path} cannot be read: {error}") from error
    readings = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
    )
    text = min(
        readings, key=lambda match: _ENCODINGS.index(match.encoding), default=None
    )
    if text is None or content.startswith((b"PK\x03\x04", b"PAR1")):
        raise ValueError(f"{path} is not text. Save it as CSV in UTF-8.")
    return str(text).encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _tidy(column: pl.Series) -> pl.Series:
    """Blanks become null, and text loses the spaces around it."""
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return column.cast(pl.String).str.strip_chars().replace("", None)
    return column
