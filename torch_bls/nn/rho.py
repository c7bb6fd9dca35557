"""A layer's rho: a fixed number, or one that it searches for during training.

The search starts at 1. Every few steps the layer also computes its output at the
next value up or down, and moves there if that output predicts the labels better.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..ops.select import check_rho

RhoArgument = float | Literal["auto"]

# Chosen on validation nodes; docs/method.md has the formulas.
LADDER = (1.0, 0.7, 0.45, 0.25, 0.1)
_FIRST_RUNG = 2  # From 1 the search looks further, where a gain shows more clearly.
_LEAST_GAIN = 0.04  # the share of the error that leaving 1 has to save
_ERRORS = 1.5  # standard errors by which any gain has to be clear
_MEMORY = 0.8  # of the earlier probes of the same value
_SHORTEST, _LONGEST, _GROWTH = 3.0, 50.0, 1.4  # steps between two probes


class Share(NamedTuple):
    """Compiled code reads the tensor, and so need not compile again for a new value."""

    value: float
    tensor: Tensor

    @staticmethod
    def of(value: float) -> "Share":
        with torch.inference_mode(False):
            return Share(value, torch.tensor(value, dtype=torch.float64, device="cpu"))


class Evidence(NamedTuple):
    """Sums over nodes of an error, of its fall at another rho, and of that squared."""

    error: float = 0.0
    gain: float = 0.0
    squares: float = 0.0


class Rho:
    def __init__(self, rho: RhoArgument) -> None:
        if isinstance(rho, str) and rho != "auto":
            raise ValueError(f"'rho' must be 'auto' or lie in (0, 1] (got {rho!r})")
        self.is_auto = isinstance(rho, str)
        self.share = Share.of(1.0 if isinstance(rho, str) else check_rho(rho))
        self.probe: Share | None = None  # what the next training pass compares with
        self._downwards, self._wait, self._interval = True, _SHORTEST, _SHORTEST
        self._evidence = [Evidence(), Evidence()]  # by `_downwards`

    def step(self, new: Evidence) -> None:
        """Counts a training step. ``new`` is what its probe, if any, has shown."""
        if self.probe is not None:
            self._weigh_evidence(self.probe, new)
            self._wait = self._interval
        self._wait -= 1
        self._plan()

    def _weigh_evidence(self, probe: Share, new: Evidence) -> None:
        old = self._evidence[self._downwards]
        decays = _MEMORY, _MEMORY, _MEMORY**2
        total = Evidence(*(d * a + b for d, a, b in zip(decays, old, new, strict=True)))
        self._evidence[self._downwards] = total
        surplus = (
            total.gain - (_LEAST_GAIN if self.share.value == 1 else 0) * total.error
        )
        if surplus > _ERRORS * math.sqrt(total.squares):
            self.share, self._interval = probe, _SHORTEST
            self._evidence = [Evidence(), Evidence()]
            return
        self._interval = min(self._interval * _GROWTH, _LONGEST)
        if surplus <= 0:
            self._downwards = not self._downwards

    def _plan(self) -> None:
        self.probe = None
        if self._wait <= 0:
            # The nearest, since a checkpoint may have been rounded to half precision.
            _, rung = min((abs(v - self.share.value), i) for i, v in enumerate(LADDER))
            if rung in (0, len(LADDER) - 1):
                self._downwards = rung == 0
            below = rung + 1 if rung else _FIRST_RUNG
            self.probe = Share.of(LADDER[below if self._downwards else rung - 1])

    def search_state(self) -> list[float]:
        up, down = self._evidence
        return [self.is_auto, self._downwards, self._wait, self._interval, *up, *down]

    def resume(self, state: list[float]) -> None:
        is_auto, downwards, self._wait, self._interval, *sums = state
        self.is_auto, self._downwards = bool(is_auto), bool(downwards)
        self._evidence = [Evidence(*sums[:3]), Evidence(*sums[3:])]
        if self.is_auto:
            self._plan()
