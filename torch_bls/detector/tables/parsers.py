"""Fitting a parser to each column, and applying it."""

import functools
import math
from collections.abc import Callable, Iterator

import polars as pl

from . import cells, spellings
from .schema import STYLES, Kind, Parser
from .table import Table

_SAMPLE = 2000  # cells that tell a column's kind
_READERS: dict[Kind, Callable[..., pl.Series]] = {
    "number": spellings.numbers,
    "date": spellings.dates,
    "clock": spellings.clocks,
}
# Leading zeros, as in a postcode, or more digits than a float holds
_CODE = r"^(0\d+|\d{16,})$"
_YYYYMMDD = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_MIN_CODES = 20  # With fewer different words among numbers, these are mistakes.
_AMBIGUOUS = {
    "date": "may have the day or the month first. Write dates as YYYY-MM-DD.",
    "number": "may have decimals or thousands. Save it without thousands separators, "
    "or with other than three decimals.",
}
_CHANGED = " Other cells are not written as they were at fitting."


def kind_of(table: Table, name: str, codes: bool = True) -> Kind:
    """The kind of most cells; the rest are then mistakes. Digits may be ``codes``."""
    if not table.is_text(name):
        column = table.column(name)
        is_integer = column.dtype.is_integer()
        if is_integer and codes and (column.cast(float).abs() >= 1e15).any():
            return "category"
        if typed := _typed_kind(column):
            return typed
    if codes and _are_codes(table, name):
        return "category"
    words = _sample(table, name).str.to_lowercase()
    if 2 * spellings.plain_number(words).count() > len(words):
        return "number"
    if words.is_in(list(cells.TRUTHS)).all():
        return "number"
    words = words.set(words.is_in(list(cells.TRUTHS)), None)
    for kind, read in _READERS.items():
        if any(2 * read(words, s).count() > len(words) for s in STYLES[kind]):
            return kind
    return "category"


def _sample(table: Table, name: str) -> pl.Series:
    """Cells that are not missing, chosen by their hashes and not by their order."""

    def hashes(words: pl.Series) -> pl.Series:
        return words.hash().set(cells.present(words).is_null(), None)

    every = cells.map_text(table, name, hashes).drop_nulls().sort()
    chosen = every.gather_every(len(every) // _SAMPLE + 1).alias("hash")

    def among_chosen(part: pl.Series) -> pl.Series:
        return part.filter(part.hash().is_in(chosen.implode())).unique()

    words = cells.map_text(table, name, among_chosen).unique()
    sample = chosen.replace_strict(words.hash(), words, return_dtype=pl.String)
    return cells.present(sample)


def _are_codes(table: Table, name: str) -> bool:
    """Whether digits name things: a cell has a code's form, or many have letters."""

    def lettered(words: pl.Series) -> pl.Series:
        words = words.filter(spellings.plain_number(words).is_null())
        words = words.filter(words.str.contains(r"^[0-9]*[A-Za-z]\w*$"))
        return words.unique().head(_MIN_CODES)

    return (
        cells.map_text(table, name, lambda words: words.str.contains(_CODE)).any()
        or cells.map_text(table, name, lettered).n_unique() >= _MIN_CODES
    )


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
            yield name, cells.map_text(table, name, cells.codes), parser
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

    stored = {parser.style for parser in parsers.values() if parser.style}
    for name, parser in doubtful:
        found = _readings(table, name, parser)
        shown = proven[parser.kind] or stored.intersection(STYLES[parser.kind])
        chosen = parser.style or _settle(table, name, parser.kind, shown)
        if chosen is None or parser in disproven:
            first, second = found.values()
            problem = _AMBIGUOUS[parser.kind] + _CHANGED * (parser in disproven)
            table.refuse(name, first != second, problem)
        assert chosen is not None
        yield name, found[chosen], Parser(parser.kind, chosen)


def time_kind(table: Table, name: str) -> Kind:
    kind = kind_of(table, name, codes=False)
    if kind not in ("number", "date"):
        remedy = ". Name its day too, with --time DAY,CLOCK." * (kind == "clock")
        is_filled = table.column(name).is_not_null()
        table.refuse(name, is_filled, f"is no date or number{remedy}")
    return kind


def is_compact_date(table: Table, name: str) -> bool:
    """Whether every cell is a day such as 20240331."""
    found = cells.map_text(table, name, lambda words: words.str.contains(_YYYYMMDD))
    return found.all() and found.any()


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


def _readings(table: Table, name: str, parser: Parser) -> dict[str, pl.Series]:
    """The column in each style under which all of it can be read."""
    kind = parser.kind
    if not table.is_text(name) and _typed_kind(table.column(name)) == kind:
        return dict.fromkeys(STYLES[kind], _typed_values(table.column(name)))
    found = cells.map_text(table, name, lambda words: _read(words, kind))
    ways = found.struct.unnest().to_dict()
    nearest = ways[
        parser.style or min(ways, key=lambda style: ways[style].null_count())
    ]
    complete = {style: way for style, way in ways.items() if not way.has_nulls()}
    if not complete:
        table.refuse(
            name,
            nearest.is_null(),
            f"is not a {kind} like the rest. Correct it, or declare the column "
            "categorical when fitting.",
        )
    if nearest.has_nulls():  # Another style may read only what the stored one cannot.
        for way in complete.values():
            table.refuse(name, way != nearest, _AMBIGUOUS[kind] + _CHANGED)
    return {style: way.fill_nan(None) for style, way in complete.items()}


def _read(words: pl.Series, kind: Kind) -> pl.Series:
    """A field for each style: NaN for a missing cell, and null for a wrong one."""
    ways = spellings.plain_ways(words, kind)
    is_odd = ways[0].is_null()
    if is_odd.any():
        odd = cells.present(words.filter(is_odd)).str.to_lowercase()
        for number, style in enumerate(STYLES[kind]):
            found = cells.by_value(odd, functools.partial(_READERS[kind], style=style))
            found = found.set(odd.is_null(), math.nan)
            ways[number] = ways[number].clone().scatter(is_odd.arg_true(), found)
    return pl.DataFrame(dict(zip(STYLES[kind], ways, strict=True))).to_struct()
