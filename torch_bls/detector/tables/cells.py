"""What the cells of a column mean: ids, labels, numbers, dates or categories."""

import hashlib

import numpy as np
import polars as pl

from .table import Table

_MISSING = ["na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-", "?"]
_TRUTHS = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
_CLASSES = {"fraud": "1", "benign": "0"}
_SAMPLE = 2000  # cells that tell a column's kind
_MOSTLY = 0.5

# What surrounds or groups the digits of an amount.
_DECORATION = r"[$€£¥%\s'\u2019]"
_POINT = r"^[+-]?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?(e[+-]?\d+)?$|^[+-]?inf(inity)?$"
_COMMA = r"^[+-]?(\d{1,3}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?$|^[+-]?inf(inity)?$"

_CLOCKS = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %I:%M:%S %p", " %I:%M %p"]
# A year of two digits comes first, or 24 would be read as the year 24.
_DAYS = ["%d %b %y", "%d %B %Y", "%B %d %Y", "%Y %m %d"]
_DAY_FIRST, _MONTH_FIRST = ["%d %m %y", "%d %m %Y"], ["%m %d %y", "%m %d %Y"]

_AMBIGUOUS = {
    "date": "may have the day or the month first. Write dates as YYYY-MM-DD.",
    "number": "may have decimals or thousands. Save it without thousands separators, "
    "or with other than three decimals.",
}


def text(table: Table, name: str) -> pl.Series:
    """A column as text, in which the number 7.0 of a data frame is ``"7"``."""
    column = table.column(name)
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        table.fail(
            name, f"values of the type {column.dtype} cannot be used. Ignore it."
        )
    as_text = column.cast(pl.String)
    return as_text.str.strip_suffix(".0") if column.dtype.is_float() else as_text


def present(table: Table, name: str) -> pl.Series:
    """Text, or null where it says that the value is missing."""
    column = text(table, name).str.normalize("NFKC")
    return column.set(column.str.to_lowercase().is_in(_MISSING), None)


def levels(table: Table, name: str) -> pl.Series:
    return present(table, name).str.to_lowercase()


def codes(column: pl.Series) -> pl.Series:
    """A hash of each text that is the same in every run, and exact in a float64."""
    distinct = column.drop_nulls().unique()
    digests = (hashlib.blake2b(v.encode(), digest_size=8).digest() for v in distinct)
    hashes = np.frombuffer(b"".join(digests), "<u8") >> 12
    return column.replace_strict(distinct, hashes, default=None, return_dtype=pl.Int64)


def labels(table: Table, name: str) -> pl.Series:
    words = levels(table, name).replace(_TRUTHS | _CLASSES)
    y = words.str.replace(",", ".").cast(pl.Float64, strict=False)
    table.refuse(
        name,
        words.is_not_null() & ~y.is_in([0.0, 1.0, -1.0]).fill_null(False),
        "is no label. Write 1 for fraud, 0 for benign, and nothing for unknown.",
    )
    return y.fill_null(-1).cast(pl.Int64)


def kind_of(table: Table, name: str) -> str:
    """``"number"`` or ``"date"`` if most cells are; the rest are then mistakes."""
    dtype = table.column(name).dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Duration):
        return "number"
    cells = text(table, name).drop_nulls()
    if cells.str.contains(r"^(0[0-9]+|[0-9]{20,})$").any():  # such as a postcode
        return "category"
    if _sample(cells).cast(pl.Float64, strict=False).is_finite().sum() > _SAMPLE / 2:
        return "number"
    cells = _sample(levels(table, name).drop_nulls())
    if cells.is_in(list(_TRUTHS)).all():
        return "number"

    def is_mostly(parsed: pl.Series) -> bool:
        return parsed.count() > _MOSTLY * len(cells)

    bare = _bare(cells)
    if any(is_mostly(_numbers(bare, comma)) for comma in (False, True)):
        return "number"
    if any(is_mostly(_dates(cells, order)) for order in (_DAY_FIRST, _MONTH_FIRST)):
        return "date"
    return "category"


def _sample(cells: pl.Series) -> pl.Series:
    return cells.gather_every(max(len(cells) // _SAMPLE, 1)).head(_SAMPLE)


def values(table: Table, kinds: dict[str, str]) -> dict[str, pl.Series]:
    """Each column as float64: dates in seconds since 1970, categories as codes."""
    readings = {
        name: _readings(table, name, kind)
        for name, kind in kinds.items()
        if kind != "category"
    }
    # A column that reads only one way settles the others of its kind.
    settled: dict[str, set[int]] = {"number": set(), "date": set()}
    for name, found in readings.items():
        if len(found) == 1:
            settled[kinds[name]].update(found)

    out = {}
    for name, kind in kinds.items():
        if kind == "category":
            out[name] = codes(_whole(levels(table, name))).cast(pl.Float64)
            continue
        found = readings[name]
        if len(found) == 2 and len(settled[kind]) == 1:
            found = {way: found[way] for way in settled[kind]}
        out[name], *others = found.values()
        if (
            others
            and not out[name].equals(others[0])
            and not _is_plain(table, name, kind)
        ):
            table.refuse(name, out[name] != others[0], _AMBIGUOUS[kind])
    return out


def _is_plain(table: Table, name: str, kind: str) -> bool:
    """Whether nothing suggests that 1.234 is a thousand and more."""
    has_comma = text(table, name).str.contains(",").any()
    return kind == "number" and table.separator != ";" and not has_comma


def _readings(table: Table, name: str, kind: str) -> dict[int, pl.Series]:
    """The column in each of two conventions under which all of it can be read."""
    column = table.column(name)
    if kind == "number" and column.dtype != pl.String and kind_of(table, name) == kind:
        number = column.dt.total_seconds() if column.dtype == pl.Duration else column
        return dict.fromkeys((0, 1), number.cast(pl.Float64))
    if kind == "number" and (plain := _plain_readings(text(table, name))):
        return plain
    cells = levels(table, name)
    distinct = cells.drop_nulls().unique()
    if kind == "number":
        bare = _bare(distinct.replace(_TRUTHS))
        ways = [_numbers(bare, comma) for comma in (False, True)]
    else:
        ways = [_dates(distinct, order) for order in (_DAY_FIRST, _MONTH_FIRST)]
    if all(way.has_nulls() for way in ways):
        nearest = min(ways, key=pl.Series.null_count)
        table.refuse(
            name,
            cells.is_in(distinct.filter(nearest.is_null()).implode()),
            f"is not a {kind} like the rest. Correct it, or declare the column "
            "categorical when fitting.",
        )
    return {
        number: cells.replace_strict(
            distinct, way, default=None, return_dtype=pl.Float64
        )
        for number, way in enumerate(ways)
        if not way.has_nulls()
    }


def _plain_readings(cells: pl.Series) -> dict[int, pl.Series]:
    """The same for numbers as programs write them, at a tenth of the cost."""
    number = cells.cast(pl.Float64, strict=False).fill_nan(None)
    if not cells.filter(number.is_null()).str.to_lowercase().is_in(_MISSING).all():
        return {}
    cells = cells.filter(number.is_not_null())
    if not _sample(cells).str.to_lowercase().str.contains(_COMMA).all():
        return {0: number}
    return {} if cells.str.contains(".", literal=True).any() else {0: number, 1: number}


def _whole(cells: pl.Series) -> pl.Series:
    """pandas saves the code 7 as 7.0 whenever its column has a blank."""
    return cells.str.replace(r"^(-?\d+)\.0$", "$1")


def _bare(cells: pl.Series) -> pl.Series:
    plain = cells.str.replace_all(_DECORATION, "").str.replace("\u2212", "-")
    return plain.str.replace(r"^\((.+)\)$|^([\d.,]+)-$", "-$1$2")


def _numbers(bare: pl.Series, comma: bool) -> pl.Series:
    pattern, group, point = (_COMMA, ".", ",") if comma else (_POINT, ",", ".")
    digits = bare.str.replace_all(group, "", literal=True)
    number = digits.str.replace(point, ".", literal=True).cast(pl.Float64, strict=False)
    # No number starts with a group of zeros.
    valid = bare.str.contains(pattern) & ~bare.str.contains(rf"^[+-]?0+\{group}")
    return number.set(~valid, None)


def _dates(cells: pl.Series, order: list[str]) -> pl.Series:
    # Only the order of the parts of a day matters, and not what separates them.
    plain = cells.str.replace(
        r"^(\w+)[-/., ]+(\w+?)[-/., ]+(\d+)(?:[t, ]+|$)", "$1 $2 $3 "
    )
    plain = plain.str.replace(r"\s*(z|utc)$", "+00").str.strip_chars()
    seconds = pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
    for day in [*order, *_DAYS]:
        shape = r"^\d{4} " if day[1] == "Y" else r"^(\d\d?|[a-z]+) \w+ \d"
        fitting = plain.set(~plain.str.contains(shape) | seconds.is_not_null(), None)
        for clock in _CLOCKS:
            if seconds.has_nulls() and fitting.count():
                parsed = fitting.str.to_datetime(
                    day + clock, time_unit="ms", strict=False
                )
                seconds = seconds.fill_null(parsed.dt.epoch("ms") / 1000)
    return seconds
