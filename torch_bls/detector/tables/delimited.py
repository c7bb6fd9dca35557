"""CSV and its variants, read in blocks so that the whole text is never in memory."""

import codecs
import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from .files import MAX_LINE, File, check_width
from .sheet import MAX_TITLE_LINES, Packed, Sheet, count_wanted, no_header

_SEPARATORS = ",;\t|"
_BATCH = 2**16  # cells
_MAX_PLAIN = 256  # columns; Polars spends more on each further one than it saves


def _windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Each byte that is no UTF-8 stands for itself, and changes no other cell.
codecs.register_error("torch_bls.cp1252", _windows_1252)


def read_delimited(file: File, wanted: Sequence[str]) -> Sheet:
    blocks = _blocks(file)
    lines = io.StringIO(next(blocks, "")).readlines()
    title, separator = _find_header(file.name, lines[:MAX_TITLE_LINES], wanted)
    rest = iter(lines[title:])
    header = next(csv.reader(rest, delimiter=separator, skipinitialspace=True))
    check_width(file.name, len(header))
    blocks = itertools.chain(["".join(rest)], blocks)
    del lines

    columns, size = [Packed([]) for _ in header], 0
    for rows, batch in _batches(file.name, blocks, len(header), separator, title + 2):
        size += rows
        for column, cells in zip(columns, batch, strict=True):
            column.blocks.append(cells.encode())
    return Sheet(file.name, header, columns, size, title + 2, separator)


def _blocks(file: File) -> Iterator[str]:
    """Whole lines that end in ``\\n``, about a million characters at a time."""
    with io.BufferedReader(file.open()) as stream:  # type: ignore[type-var]
        is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(
            stream, "utf-16" if is_wide else "utf-8-sig", "torch_bls.cp1252"
        )
        while block := text.read(MAX_LINE):
            if "\0" in block or block.startswith(("PK\x03\x04", "PAR1")):
                raise ValueError(
                    f"{file.name} is not text: it holds zero bytes or an archive. Save "
                    "it as CSV in UTF-8, or give it the ending of its format: .xlsx, "
                    ".parquet, .zip, .gz, .bz2 or .xz."
                )
            # Only the block's last line can be longer than the block.
            end = text.readline(MAX_LINE).removesuffix("\n")
            if len(block) - block.rfind("\n") - 1 + len(end) >= MAX_LINE:
                raise ValueError(
                    f"{file.name} has a line that reaches the limit of {MAX_LINE:,} "
                    "characters"
                )
            block += end
            yield block if block.endswith("\n") and not end else block + "\n"


def _find_header(name: str, lines: list[str], wanted: Sequence[str]) -> tuple[int, str]:
    """The number of lines above the header, and its separator."""

    def fit(place: tuple[int, str]) -> tuple[int, int]:
        cells = lines[place[0]].replace('"', "").split(place[1])
        return count_wanted(set(cells), wanted), len(cells)

    places = itertools.product(range(len(lines)), _SEPARATORS)
    best = max(places, key=fit, default=None)
    if best is None or not fit(best)[0]:
        raise no_header(name, wanted, lines[0].strip() if lines else None)
    return best


def _batches(
    name: str, blocks: Iterator[str], width: int, separator: str, row: int
) -> Iterator[tuple[int, Iterable[str]]]:
    """Numbers of rows, and their packed columns.

    Polars reads plain blocks. From the first other one, ``csv`` takes over.
    """
    for block in filter(None, blocks):
        frame = _read_plain(block, width, separator)
        if frame is None:
            blocks = itertools.chain([block], blocks)
            break
        row += len(frame)
        yield len(frame), frame.select(pl.all().fill_null("").str.join("\0")).row(0)
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    records = _records(name, lines, width, separator, row)
    while batch := list(itertools.islice(records, max(_BATCH // width, 32))):
        yield len(batch), map("\0".join, zip(*batch, strict=True))


def _read_plain(block: str, width: int, separator: str) -> pl.DataFrame | None:
    """A block without quotes in which every row is full; otherwise ``None``."""
    rows = block.count("\n")
    # Polars pads a short row, but refuses the long one that would even out the count.
    if (
        width > _MAX_PLAIN
        or '"' in block
        or block.count(separator) != rows * (width - 1)
    ):
        return None
    try:
        frame = pl.read_csv(
            (separator.join(["_"] * width) + "\n" + block).encode(),
            separator=separator,
            has_header=False,
            infer_schema=False,
            truncate_ragged_lines=False,
        )[1:]
    except pl.exceptions.PolarsError:
        return None
    return frame if len(frame) == rows else None


def _records(
    name: str, lines: Iterable[str], width: int, separator: str, row: int
) -> Iterator[list[str]]:
    blank = [""] * width
    try:
        for record in csv.reader(
            lines, delimiter=separator, skipinitialspace=True, strict=True
        ):
            if len(record) != width and "".join(record).strip():
                raise ValueError(
                    f"{name}, row {row}: {len(record)} fields, but the header has "
                    f"{width}"
                )
            yield record if len(record) == width else blank
            row += 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, row {row}: a cell that opens with a quote does not end with one, "
            f"or is too long ({error})"
        ) from error
