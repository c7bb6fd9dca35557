"""Excel workbooks, read row by row."""

import io
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import openpyxl
import polars as pl

from .files import File, check_archive, check_size, check_width
from .sheet import MAX_TITLE_LINES, Sheet, count_wanted, no_header, series_of


def read_workbook(file: File, wanted: Sequence[str]) -> list[Sheet]:
    """The visible worksheets that name the most of the ``wanted`` columns."""
    with file.open() as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # on styles and the like
        content = stream.read()
        check_archive(file.name, zipfile.ZipFile(io.BytesIO(content)), len(content))
        book = openpyxl.load_workbook(
            io.BytesIO(content), read_only=True, data_only=True
        )
        tops = {}
        for page in book.worksheets:
            page.reset_dimensions()  # Some programs write wrong ones.
            rows = page.iter_rows(max_row=MAX_TITLE_LINES, values_only=True)
            top = [["" if v is None else str(v) for v in row] for row in rows]
            if page.sheet_state == "visible" and any(map(any, top)):
                tops[page.title] = top
        counts = {k: [count_wanted(r, wanted) for r in top] for k, top in tops.items()}
        most = max(map(max, counts.values()), default=0)
        if not most:
            start = next(
                (",".join(r) for t in tops.values() for r in t if any(r)), None
            )
            raise no_header(file.name, wanted, start)

        sheets = []
        for title in (title for title in tops if most in counts[title]):
            name = file.name + f"[{title}]" * (len(book.worksheets) > 1)
            above = counts[title].index(most)
            top = tops[title][above:]
            width = max(n for row in top for n, cell in enumerate(row, 1) if cell)
            header = (top[0] + [""] * width)[:width]
            columns = _columns(name, book[title], above + 2, width, len(content))
            sheets.append(Sheet(name, header, columns, len(columns[0]), above + 2))
    others = [t for t in book.sheetnames if most not in counts.get(t, ())]
    sheets[0] = sheets[0]._replace(skipped=[f"sheet {title!r}" for title in others])
    return sheets


def _columns(
    name: str, page: Any, first: int, width: int, size: int
) -> list[pl.Series]:
    check_width(name, width)
    rows = []
    for row in page.iter_rows(min_row=first, max_col=width, values_only=True):
        rows.append(row)
        check_size(name, [8 * len(rows) * width], size)  # Empty cells are not stored.
    return [series_of([row[place] for row in rows]) for place in range(width)]
