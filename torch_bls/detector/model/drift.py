"""What the rows were like at fitting, and how new rows differ from that."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated

import numpy as np
import polars as pl
from msgspec import Meta, Struct
from scipy.special import pdtr, pdtrc
from torch import Tensor

from ..tables.history import History, link, value
from ..tables.schema import Schema
from ..tables.spans import spell_number

SAMPLE = 20_000  # rows that show the usual rate of alerts
Share = Annotated[float, Meta(ge=0, le=1)]

_QUANTILES = np.linspace(0.05, 0.95, 19)
_FAR = 0.4  # between two shares of the rows, beyond what chance explains
_FACTOR, _CHANCE = 3, 1e-3  # by which the rate of alerts is far from the usual


class Spread(Struct, frozen=True, forbid_unknown_fields=True):
    missing: Share
    quantiles: list[tuple[float, Share]]  # a value, and the share up to it

    @classmethod
    def of(cls, column: np.ndarray) -> "Spread":
        values = np.sort(column[np.isfinite(column)])
        knots = (
            values[(_QUANTILES * len(values)).astype(int)] if len(values) else values
        )
        shares = values.searchsorted(knots, "right") / len(values)
        pairs = zip(knots.tolist(), shares.tolist(), strict=True)
        return cls(1 - len(values) / len(column), list(pairs))

    def change(self, column: np.ndarray) -> str | None:
        values = np.sort(column[np.isfinite(column)])
        missing = 1 - len(values) / len(column)
        if _is_far(abs(missing - self.missing), len(column)):
            return f"is missing in {missing:.0%} of rows, and was in {self.missing:.0%}"
        if not (len(values) and self.quantiles):
            return None
        knots, shares = np.array(self.quantiles).T
        gap = np.abs(values.searchsorted(knots, "right") / len(values) - shares).max()
        if not _is_far(gap, len(values)):
            return None
        now, then = (spell_number(float(np.median(each))) for each in (values, knots))
        return f"has drifted far: its median is {now}, and was {then}"


class Usual(Struct, frozen=True, forbid_unknown_fields=True):
    alert_rate: Share
    numbers: dict[str, Spread]
    unseen: dict[str, Share] = {}  # of the latest rows, with values new to the history

    @classmethod
    def of(cls, numbers: Mapping[str, np.ndarray], alerts: Tensor) -> "Usual":
        spreads = {name: Spread.of(column) for name, column in numbers.items()}
        return cls(float(alerts.double().mean()), spreads)

    @classmethod
    def of_history(
        cls, history: History, is_late: np.ndarray, alerts: Tensor
    ) -> "Usual":
        early, late = (history.rows.filter(mask) for mask in (~is_late, is_late))
        names = number_names(history.schema)
        self = cls.of({name: late[value(name)].to_numpy() for name in names}, alerts)
        for name, column in _keys(history.schema).items():
            self.unseen[name] = _unseen(late[column], early[column])
        return self

    def changes(
        self, numbers: Mapping[str, np.ndarray], alerts: Tensor
    ) -> Iterator[str]:
        """Takes the columns of the new rows, and which of them reach the threshold."""
        if not len(alerts):
            return
        for name, column in numbers.items():
            if name in self.numbers and (change := self.numbers[name].change(column)):
                yield f"The column {name!r} {change} at fitting."
        count, expected = int(alerts.sum()), self.alert_rate * len(alerts)
        is_high = (
            count > _FACTOR * expected and pdtrc(count - 1, max(expected, 1)) < _CHANCE
        )
        if is_high or (count < expected / _FACTOR and pdtr(count, expected) < _CHANCE):
            yield (
                f"The alert rate is far from the usual: {count / len(alerts):.2%} of "
                f"these rows reach the threshold, against {self.alert_rate:.2%} at "
                "fitting."
            )

    def unseen_values(self, new: pl.DataFrame, stored: History) -> Iterator[str]:
        for name, column in _keys(stored.schema).items():
            share = _unseen(new[column], stored.rows[column])
            usual = self.unseen.get(name, 0)
            if share > 0.5 and _is_far(share - usual + _FAR / 2, len(new)):
                yield (
                    f"Most values of {name!r} are unseen: {share:.0%} of these rows "
                    f"have none from the history, against {usual:.0%} at fitting."
                )


def number_names(schema: Schema) -> list[str]:
    return [name for name in schema.features if schema.kinds.get(name) == "number"]


def _keys(schema: Schema) -> dict[str, str]:
    categories = [name for name, kind in schema.kinds.items() if kind == "category"]
    return {n: value(n) for n in categories} | {n: link(n) for n in schema.entities}


def _unseen(new: pl.Series, stored: pl.Series) -> float:
    seen = stored.filter(stored.is_in(new.drop_nans().unique().implode())).unique()
    return 1 - int(new.is_in(seen.implode()).sum()) / len(new)


def _is_far(gap: float, count: int) -> bool:
    return gap > _FAR + 1 / math.sqrt(count)
