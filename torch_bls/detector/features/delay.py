"""How long labels take to arrive."""

import numpy as np
import torch
from scipy.special import xlogy
from torch_geometric.data import Data

from ..tables.spans import Span, assumed_delay, read_delay, spell_span
from .labels import known_labels, node_time

_MAX_SHARE = 0.25  # of the expected frauds, that immature labels show
_MIN_EVIDENCE = 12.0  # a log likelihood ratio, high because many cuts are tried
_CUTS = 100


def has_dates(data: Data) -> bool:
    return "schema" in data and data.schema.has_dates


def label_delay_of(data: Data, given: Span | None) -> tuple[float, str]:
    """The delay, and a sentence on it if it had to be assumed."""
    time, dates = node_time(data), has_dates(data)
    if time is None:
        if given is not None:
            raise ValueError("A label delay needs times, but the nodes have none")
        return 0.0, ""
    stated = {data.schema.label_delay if "schema" in data else None}
    stated.add(None if given is None else read_delay(given, dates))
    delays = [delay for delay in stated if delay is not None]
    if len(delays) > 1:
        raise ValueError("The tables and the detector have different label delays")
    if delays:
        return delays[0], ""
    delay = assumed_delay(float(time.max() - time.min()), dates)
    return delay, f"Labels are assumed to take {spell_span(delay, dates)} to arrive."


def immaturity(data: Data, delay: float, is_assumed: bool) -> str:
    """A sentence if the latest labels hold far fewer frauds than the earlier ones."""
    y, time = known_labels(data), node_time(data)
    if time is None:
        return ""
    is_used = y >= 0 if (y == 0).any() else torch.ones_like(y, dtype=torch.bool)
    times, order = time[is_used].sort(descending=True)
    frauds = (y[is_used][order] == 1).cumsum(0).numpy()
    rows = np.unique(np.linspace(1, max(0.75 * len(times), 1), _CUTS).astype(int))
    seen, before = frauds[rows - 1], frauds[-1] - frauds[rows - 1]
    expected, usual = before * rows / (len(times) - rows), frauds[-1] / len(times)
    evidence = xlogy(seen, seen / (usual * rows))
    evidence += xlogy(before, before / (usual * (len(times) - rows)))
    best = np.where(seen <= _MAX_SHARE * expected, evidence, 0).argmax()
    span, dates = float(time.max() - times[rows[best] - 1]), has_dates(data)
    is_found = (
        seen[best] <= _MAX_SHARE * expected[best] and evidence[best] >= _MIN_EVIDENCE
    )
    if not is_found or (span <= 1.1 * delay and not is_assumed):
        return ""
    return (
        f"The latest labels look immature: the last {spell_span(span, dates)} hold "
        f"{seen[best]:,} frauds, where the earlier rate gives {expected[best]:,.0f}. "
        "If frauds take that long to be reported, say so with --label-delay."
    )
