"""What a feature says about a row, in an investigator's words."""

import math
import string
from typing import Any, NamedTuple

import numpy as np

from ..tables.spans import spell_number, spell_span


class Described(NamedTuple):
    """A feature of some rows, with a phrase for it.

    The phrase is a format string over ``facts``, each of which is an array or a
    constant, over ``value``, the feature itself, and over ``entity``, which names
    the row's value in the column ``facts["column"]``. Beside ``span``, ``number`` and
    ``share``, a format may be a noun to count, as in ``{frauds:fraud}``.
    """

    topic: str  # The features of one topic make one reason.
    values: np.ndarray
    phrase: str
    if_missing: str
    facts: dict[str, Any]

    def say(self, row: int, dates: bool, entity: str) -> str:
        facts = {
            name: fact[row] if isinstance(fact, np.ndarray) else fact
            for name, fact in (self.facts | {"value": self.values}).items()
        }
        phrase = self.phrase if math.isfinite(facts["value"]) else self.if_missing
        return _Speller(dates).format(phrase, entity=entity, **facts)


class _Speller(string.Formatter):
    def __init__(self, dates: bool) -> None:
        self.dates = dates

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "":
                return str(value)
            case "span":
                return spell_span(float(value), self.dates)
            case "number":
                return spell_number(value)
            case "share":
                return f"{value:.0%}"
        return counted(value, format_spec)


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'s' * int(number != 1)}"
