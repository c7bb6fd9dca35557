"""Lengths of time: seconds where the times are dates, and else the column's units."""

import datetime
import math
import re

Span = str | float | datetime.timedelta

MINUTE, HOUR, DAY = 60, 3600, 86400
_UNITS = {"week": 7 * DAY, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": 1}
_DURATION = re.compile(r"(\d+\.?\d*) ?(w|d|h|min|s|(?:week|day|hour|minute|second)s?)")
_ROUND = [
    *(1, 10, MINUTE, 5 * MINUTE, 15 * MINUTE),
    *(hours * HOUR for hours in (1, 3, 6, 12)),
    *(days * DAY for days in (1, 2, 3, 5, 7, 10, 14, 21, 30, 60, 90, 180, 365)),
]
_LONGEST_ASSUMED = 30 * DAY


def read_delay(given: Span, dates: bool) -> float:
    """A label delay, which has a unit exactly if the times are ``dates``."""
    if isinstance(given, datetime.timedelta):
        given = f"{given.total_seconds():f}s"
    text = str(given).strip().lower()
    if duration := _DURATION.fullmatch(text):
        if not dates:
            raise ValueError(
                f"The label delay {text!r} is a duration, but the times are plain "
                "numbers. Give it as a number in their units."
            )
        unit = next(size for name, size in _UNITS.items() if name[0] == duration[2][0])
        return float(duration[1]) * unit
    if not re.fullmatch(r"\d+\.?\d*(e[+-]?\d\d?)?", text):
        raise ValueError(
            f"The label delay {text!r} is no length of time. Write it like 7d, 12h or "
            "30min, or as a number where the times are numbers."
        )
    if dates and float(text):
        raise ValueError(f"The label delay {text} needs a unit, as in {text}d")
    return float(text)


def assumed_delay(period: float, dates: bool) -> float:
    """As long as leaves enough to learn from, in a table that covers ``period``."""
    delay = round_down(period / 5, dates)
    return min(delay, _LONGEST_ASSUMED) if dates else delay


def round_down(span: float, dates: bool) -> float:
    """The longest round span within ``span``, such as 14 days or 500."""
    if span <= 0:
        return 0.0
    power = 10.0 ** math.floor(math.log10(span))
    choices = _ROUND if dates and span >= 1 else [power, 2 * power, 5 * power]
    return float(max((each for each in choices if each <= span), default=power))


def spell_span(span: float, dates: bool) -> str:
    if not dates:
        return f"{spell_number(span)} time unit{'s' * (span != 1)}"
    names = [name for name, size in _UNITS.items() if size <= min(span, DAY)]
    unit = names[0] if names else "second"
    count = round(span / _UNITS[unit], 1 if span < 3 * _UNITS[unit] else 0)
    return f"{count:,g} {unit}{'s' * (count != 1)}"


def spell_time(time: float, dates: bool) -> str:
    if not dates:
        return spell_number(time)
    moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=time)
    return moment.isoformat(" ", "minutes").removesuffix(" 00:00")


def spell_number(number: float) -> str:
    if not 1 <= abs(number) < 1e15:
        return f"{number:.3g}"
    return f"{number:,.2f}".rstrip("0").removesuffix(".")
