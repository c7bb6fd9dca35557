"""Fitting a parser to each column, and applying it."""

from collections.abc import Callable, Iterator

import polars as pl

from . import cells, spellings
from .schema import STYLES, Kind, Parser
from .table import Table

_SAMPLE = 2000  # cells that tell a column's kind
_READERS: dict[Kind, Callable[[pl.Series, str], pl.Series]] = {
    "number": spellings.numbers,
    "date": spellings.dates,
    "clock": spellings.clocks,
}
# Leading zeros, as in a postcode, or more digits than a float holds
_CODE = r"^(0\d+|\d{16,})$"
_MIN_CODES = 20  # With fewer different words among numbers, these are mistakes.
_AMBIGUOUS = {
    "date": "may have the day or the month first. Write dates as YYYY-MM-DD.",
    "number": "may have decimals or thousands. Save it without thousands separators, "
    "or with other than three decimals.",
}
_CHANGED = " Other cells are not written as they were at fitting."


def kind_of(table: Table, name: str, codes: bool = True) -> Kind:
    """The kind of most cells; the rest are then mistakes. Digits may be ``codes``."""
    column = table.column(name)
    if column.dtype.is_integer() and codes and (column.abs() >= 10**15).any():
        return "category"
    if typed := _typed_kind(column):
        return typed
    words = cells.text(table, name)
    if codes and _are_codes(words):
        return "category"
    if 2 * spellings.plain(words, "number").count() > words.count():
        return "number"
    # Sorted, so that the sample does not depend on the order of the rows.
    words = cells.present(words).drop_nulls().sort()
    words = words.gather_every(len(words) // _SAMPLE + 1).str.to_lowercase()
    if words.is_in(list(cells.TRUTHS)).all():
        return "number"
    words = words.set(words.is_in(list(cells.TRUTHS)), None)
    for kind, read in _READERS.items():
        if any(2 * read(words, s).count() > len(words) for s in STYLES[kind]):
            return kind
    return "category"


def _are_codes(words: pl.Series) -> bool:
    """Whether digits name things: a cell has a code's form, or many have letters."""
    if words.str.contains(_CODE).any():
        return True
    lettered = words.filter(words.str.contains(r"^[0-9]*[A-Za-z]\w*$"))
    lettered = lettered.filter(spellings.plain(lettered, "number").is_null())
    return lettered.n_unique() >= _MIN_CODES


def is_free_text(table: Table, name: str) -> bool:
    """Whether most cells are different sentences, and not the names of things."""
    words = cells.text(table, name).drop_nulls()
    is_long = words.str.contains(r"(\S+\s+){3}\S")
    return 2 * int(is_long.sum()) > len(words) and 2 * words.n_unique() > len(words)


def parse(
    table: Table, parsers: dict[str, Parser]
) -> Iterator[tuple[str, pl.Series, Parser]]:
    """Each column as float64, in any order, and its parser with the style settled.

    Dates are seconds since 1970, and categories are codes. A cell with two readings,
    such as ``1.100``, gets that of the stored style. A style that is still open is
    settled by the other columns.
    """
    proven: dict[str, set[str]] = {kind: set() for kind in STYLES}
    disproven, doubtful = set(), []
    for name, parser in parsers.items():
        if parser.kind == "category":
            yield name, _category_codes(table, name), parser
            continue
        kind = time_kind(table, name) if parser.kind == "time" else parser.kind
        parser = Parser(kind, parser.style)
        (style, values), *others = _readings(table, name, parser).items()
        if not others:
            proven[kind].add(style)
            if parser.style not in (None, style):
                disproven.add(parser)
            yield name, values, Parser(kind, style if len(STYLES[kind]) > 1 else None)
        elif values.equals(others[0][1]):
            yield name, values, parser
        else:
            doubtful.append((name, parser))

    for name, parser in doubtful:
        found = _readings(table, name, parser)
        stored = {
            p.style for p in parsers.values() if p.kind == parser.kind and p.style
        }
        chosen = parser.style or _settle(
            table, name, parser.kind, proven[parser.kind] or stored
        )
        if chosen is None or parser in disproven:
            first, second = found.values()
            problem = _AMBIGUOUS[parser.kind] + _CHANGED * (parser in disproven)
            table.refuse(name, first != second, problem)
        assert chosen is not None
        yield name, found[chosen], Parser(parser.kind, chosen)


def time_kind(table: Table, name: str) -> Kind:
    kind = kind_of(table, name, codes=False)
    if kind not in ("number", "date"):
        table.refuse(name, table.column(name).is_not_null(), "is no date or number")
    return kind


def _settle(table: Table, name: str, kind: str, proven: set[str]) -> str | None:
    if len(proven) == 1:
        return next(iter(proven))
    # Nothing suggests that 1.234 is a thousand and more.
    has_comma = cells.text(table, name).str.contains(",").any()
    is_plain = kind == "number" and table.separator != ";" and not has_comma
    return "decimal point" if is_plain else None


def _typed_kind(column: pl.Series) -> Kind | None:
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Duration):
        return "number"
    if column.dtype in (pl.Date, pl.Datetime):
        return "date"
    return "clock" if column.dtype == pl.Time else None


def _typed_values(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        return pl.Series(
            column.dt.total_microseconds().to_numpy() / 1e6, nan_to_null=True
        )
    if column.dtype in (pl.Date, pl.Datetime):
        return column.dt.epoch("ms") / 1000
    if column.dtype == pl.Time:
        return column.cast(pl.Int64) // 10**6 / 1000
    return column.cast(pl.Float64)


def _category_codes(table: Table, name: str) -> pl.Series:
    words = cells.text(table, name)
    distinct = words.drop_nulls().unique()
    codes = cells.codes(cells.levels(distinct))
    return words.replace_strict(distinct, codes, default=None, return_dtype=pl.Float64)


def _readings(table: Table, name: str, parser: Parser) -> dict[str, pl.Series]:
    """The column in each style under which all of it can be read."""
    column, kind = table.column(name), parser.kind
    styles = STYLES[kind]
    if _typed_kind(column) == kind:
        return dict.fromkeys(styles, _typed_values(column))
    words = cells.text(table, name)
    if kind != "clock":
        values = spellings.plain(words, kind)
        if not cells.present(words.filter(values.is_null())).count():
            points = words.filter(words.str.contains(".", literal=True))
            if kind == "date" or points.is_empty():
                return dict.fromkeys(styles, values)
            may_group = points.str.contains(r"^[+-]?[1-9]\d?\d?\.\d{3}$")
            if parser.style != "decimal comma" and not may_group.all():
                return {"decimal point": values}

    distinct = words.drop_nulls().unique()
    distinct = distinct.filter(cells.present(distinct).is_not_null())
    lower = cells.present(distinct).str.to_lowercase()
    ways = {style: _READERS[kind](lower, style) for style in styles}
    if all(way.has_nulls() for way in ways.values()):
        nearest = ways.get(parser.style or "")
        nearest = (
            min(ways.values(), key=pl.Series.null_count) if nearest is None else nearest
        )
        table.refuse(
            name,
            words.is_in(distinct.filter(nearest.is_null()).implode()),
            f"is not a {kind} like the rest. Correct it, or declare the column "
            "categorical when fitting.",
        )
    if parser.style is not None and (stored := ways[parser.style]).has_nulls():
        for way in ways.values():  # Another style may read only what this one cannot.
            differ = distinct.filter(way != stored).implode()
            table.refuse(name, words.is_in(differ), _AMBIGUOUS[kind] + _CHANGED)
    return {
        style: words.replace_strict(
            distinct, way, default=None, return_dtype=pl.Float64
        )
        for style, way in ways.items()
        if not way.has_nulls()
    }
