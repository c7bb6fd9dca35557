"""Numbers, dates and clock times as people write them.

Each function takes text in lower case, and gives float64 with nulls for the cells
that it cannot read.
"""

import polars as pl

from .cells import TRUTHS

_DECORATION = r"[$€£¥%\s'\u2019]"  # what surrounds or groups the digits of an amount
_CLOCKS = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %I:%M:%S %p", " %I:%M %p"]
# A year of two digits comes first, or 24 would be read as the year 24.
_DAYS = ["%Y %m %d", "%d %b %y", "%d %B %Y", "%B %d %Y"]
_ORDERS = {
    "day first": ["%d %m %y", "%d %m %Y"],
    "month first": ["%m %d %y", "%m %d %Y"],
}


def numbers(cells: pl.Series, style: str) -> pl.Series:
    group, point = (".", ",") if style == "decimal comma" else (",", ".")
    bare = cells.replace(TRUTHS).str.replace_all(_DECORATION, "")
    bare = bare.str.replace("\u2212", "-").str.replace(
        r"^\((.+)\)$|^([\d.,]+)-$", "-$1$2"
    )
    digits = bare.str.replace_all(group, "", literal=True)
    number = digits.str.replace(point, ".", literal=True).cast(pl.Float64, strict=False)
    # No number starts with a group of zeros.
    whole = rf"([1-9]\d?\d?([{group}]\d{{3}})+|\d*)"
    valid = bare.str.contains(
        rf"^[+-]?({whole}([{point}]\d*)?(e[+-]?\d+)?|inf(inity)?)$"
    )
    return number.set(~valid, None)


def dates(cells: pl.Series, style: str) -> pl.Series:
    """Seconds since 1970, in UTC where an offset is given."""
    # Only the order of the parts of a day matters, and not what separates them.
    plain = cells.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3").str.replace(
        r"^(\w+)[-/., ]+(\w+?)[-/., ]+(\d+)(?:[t, ]+|$)", "$1 $2 $3 "
    )
    plain = plain.str.replace(r"\s*(z|utc)$", "+00").str.strip_chars()
    seconds = pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
    for day in [*_DAYS, *_ORDERS[style]]:
        shape = r"^\d{4} " if day[1] == "Y" else r"^(\d\d?|[a-z]+) \w+ \d"
        fitting = plain.set(~plain.str.contains(shape) | seconds.is_not_null(), None)
        for clock in _CLOCKS:
            if seconds.has_nulls() and fitting.count():
                parsed = fitting.str.to_datetime(
                    day + clock, time_unit="ms", strict=False
                )
                seconds = seconds.fill_null(parsed.dt.epoch("ms") / 1000)
    return seconds


def clocks(cells: pl.Series, style: str) -> pl.Series:
    """Seconds since midnight."""
    return dates("1970-01-01 " + cells.set(~cells.str.contains(":"), None), "day first")


def plain_number(cells: pl.Series) -> pl.Series:
    return cells.cast(pl.Float64, strict=False).fill_nan(None)


def plain_ways(cells: pl.Series, kind: str) -> list[pl.Series]:
    """A quick reading in each style of what programs write: ``-1.5`` or an ISO date."""
    if kind == "clock":
        return [cells.clear(len(cells)).cast(pl.Float64)]
    if kind == "number":
        is_grouped = cells.str.contains(r"^[+-]?[1-9]\d?\d?\.\d{3}$").fill_null(False)
        has_point = cells.str.contains(".", literal=True).fill_null(False)
        number = plain_number(cells)
        return [
            number,
            (1000 * number).round().zip_with(is_grouped, number.set(has_point, None)),
        ]
    iso = cells.set(
        ~cells.str.contains(r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?$"), None
    )
    parsed = iso.str.replace("T", " ", literal=True).str.to_datetime(
        "%Y-%m-%d %H:%M:%S%.f", time_unit="ms", strict=False
    )
    return [parsed.dt.epoch("ms") / 1000] * 2
