"""Events sorted by key and time, where a window is a difference of two prefix sums.

Sums are taken in integers. They are therefore exact, and do not depend on the order
of the rows, or on which other keys and later events are present.
"""

import numpy as np

_LARGEST = 2.0**40  # in steps, so that eight million such values fit in a sum


class Timeline:
    """Their events, as each of our rows sees them at its own time.

    Positions count the sorted events. Those of a row's key begin at ``start``, and
    ``end`` is the first that is later than the row. NaN is no key and no time.
    """

    def __init__(
        self, key: np.ndarray, time: np.ndarray, ours: np.ndarray, now: np.ndarray
    ) -> None:
        known = np.flatnonzero(~np.isnan(key) & ~np.isnan(time))
        places = _pairs(key[known], time[known])
        order = places.argsort(kind="stable")
        self.order, self._places = known[order], places[order]
        self.now, self._ours = now, np.where(np.isnan(ours), -np.inf, ours)
        # Sorted questions are answered several times as fast.
        self._asked = _pairs(self._ours, now).argsort(kind="stable")
        self.start = self.position(np.full(len(now), -np.inf), inclusive=False)
        self.end = self.position(now)

    def position(self, time: np.ndarray, inclusive: bool = True) -> np.ndarray:
        """For each of our rows, where the events of its key up to ``time`` end."""
        wanted = _pairs(self._ours, time)[self._asked]
        found = np.empty(len(time), np.int64)
        side = "right" if inclusive else "left"
        found[self._asked] = self._places.searchsorted(wanted, side)  # type: ignore[call-overload]
        return found

    def since(self, span: float) -> np.ndarray:
        """Where the events of the last ``span`` begin."""
        return self.position(self.now - span)

    def time_at(self, position: np.ndarray) -> np.ndarray:
        """NaN outside of the events that a row can see."""
        is_seen = (position >= self.start) & (position < self.end)
        time = np.full(len(position), np.nan)
        time[is_seen] = self._places.imag[position[is_seen]]
        return time

    def last(self, is_wanted: np.ndarray) -> np.ndarray:
        """The position of the latest event of a kind, or one before ``start``."""
        positions = np.where(is_wanted[self.order], np.arange(len(self.order)), -1)
        return np.maximum.accumulate(np.r_[-1, positions])[self.end]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Prefix sums of integers. Should they wrap around, differences still hold."""
        sums = np.zeros(len(self.order) + 1, np.int64)
        np.cumsum(values[self.order], out=sums[1:])
        return sums


def in_steps(values: np.ndarray, step: float) -> np.ndarray:
    """Numbers as whole multiples of a step, with 0 for a missing one."""
    steps = np.nan_to_num(values / step).clip(-_LARGEST, _LARGEST)
    return steps.round().astype(np.int64)


def _pairs(key: np.ndarray, time: np.ndarray) -> np.ndarray:
    """NumPy sorts and searches complex numbers by one part and then the other."""
    pairs = np.empty(len(key), complex)
    pairs.real, pairs.imag = key, time
    return pairs
