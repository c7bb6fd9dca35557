"""Reading and writing the tables of the docs.

A table that a command writes stands between ``<!-- table NAME -->`` and
``<!-- end -->``, in the page itself, so that it also shows in a plain repository.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
Row = dict[str, str]


def _find(name: str) -> tuple[Path, re.Match[str]]:
    pattern = re.compile(rf"<!-- table {name} -->(.*?)<!-- end -->", re.DOTALL)
    for path in [DOCS.parent / "README.md", *DOCS.rglob("*.md")]:
        if found := pattern.search(path.read_text()):
            return path, found
    raise LookupError(f"No page has the table {name!r}")


def read(name: str) -> str:
    return _find(name)[1][1].strip()


def write(name: str, text: str) -> None:
    path, found = _find(name)
    before, after = found.string[: found.start(1)], found.string[found.end(1) :]
    path.write_text(f"{before}\n\n{text}\n\n{after}")


def parse(text: str) -> list[Row]:
    """The rows of the first Markdown table in ``text``, by their columns' titles."""
    lines = re.search(r"(^\|.*\n?)+", text, re.MULTILINE)[0].splitlines()
    titles, _, *cells = ([c.strip() for c in line[1:-1].split("|")] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in cells]


def rows(name: str, **wanted: str) -> list[Row]:
    """Those of a table's rows whose cells have the wanted values."""
    return [row for row in parse(read(name)) if wanted.items() <= row.items()]


def experiment(page: str, after: str) -> dict[str, Row]:
    """A table of ``benchmarks.experiments``: the first that follows a phrase."""
    text = (DOCS / f"results/{page}.md").read_text().replace("\N{NO-BREAK SPACE}", " ")
    return {row.pop(""): row for row in parse(text[text.index(after) :])}


def number(cell: str) -> float:
    """The first number in a cell."""
    return float(re.search(r"[-+]?[\d,.]+", cell)[0].replace(",", ""))


def table(titles: Sequence[str], cells: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (titles, *cells)]
    return "\n".join([lines[0], "|" + "---|" * len(titles), *lines[1:]])
