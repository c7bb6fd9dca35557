"""Which trials make up each table: its rows, and how a row differs from the default."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch_bls.nn.rho import LADDER

from ..graphs import seeds_of
from .trial import Trial

Rows = dict[str, dict[str, Any]]

CONVS = ("GCN", "SAGE", "GAT")
ALL_MODELS = (*CONVS, *(conv + "_M" for conv in CONVS))
AUTO, RANDOM = {"rho": "auto"}, {"rho": LADDER[2], "random": True}
SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
HIDDEN = {"hidden": 0.4}
BLS = {"loss": "default", "rho": 0.5}

MODELS: Rows = {"MLP": {"model": "MLP"}} | {
    f"{prefix}{conv}{form}": {"model": conv + form, **options}
    for form in ("", "_M")
    for conv in CONVS
    for prefix, options in (("", {}), ("BLS + ", BLS))
}
LARGE: Rows = {
    name: MODELS[name] | {"large": True} for name in ("GAT_M", "BLS + GAT_M")
}
IN_THE_PAPER = {  # our graphs, and their kin there
    "YelpChi": "YelpChi",
    "YelpChi-21": "YelpChi",
    "Amazon": "Amazon",
    "Amazon-UPU": "Amazon",
}
LOSSES: Rows = {
    "Focal loss": BLS | {"loss": "focal"},
    "Class-Balanced loss": BLS | {"loss": "cb"},
    "BLS": BLS,
}
PARTS: Rows = {
    "neither": {},
    "no instance selection": {"rho": 0.5},
    "no neighbour selection": {"loss": "default"},
    "BLS": BLS,
}
RULES: Rows = {
    "balanced loss": {},
    "default rule": {"loss": "default"},
    "default, without a meta set": {"loss": "no_meta"},
    '`rule="paper"`': {"loss": "paper"},
}
VERIFIED: Rows = {
    name: RULES[name] | HIDDEN | {"verified": True} for name in list(RULES)[:3]
}


def trials_of(graph: str, options: dict[str, Any]) -> list[Trial]:
    """One trial for each seed. Sweeps use a quick network, of one layer on YelpChi."""
    model = "SAGE_M1" if graph.startswith("YelpChi") else "SAGE_M"
    first = Trial(graph, 0, model)
    return [dataclasses.replace(first, seed=s, **options) for s in seeds_of(graph)]


def _selection() -> Iterator[dict[str, Any]]:
    for rho in (AUTO, {}):
        for batches in (False, True):
            yield from ({"model": m, "batches": batches} | rho for m in ALL_MODELS)
    for conv in CONVS:
        yield from ({"model": conv, "rho": rho} for rho in LADDER)
        yield {"model": conv} | RANDOM


def _reweighter_and_paper() -> Iterator[dict[str, Any]]:
    for rows in (PARTS, RULES):
        for row in rows.values():
            yield from (row, row | HIDDEN)
    yield from ({"loss": loss} | HIDDEN for loss in ("oracle", "cleanlab"))
    yield from ({"loss": loss, "batches": True} for loss in ("balanced", "default"))
    yield from MODELS.values()
    yield from LOSSES.values()
    for row in VERIFIED.values():
        yield from (row, row | {"by_kind": True})
    yield from (row | {"hidden": share} for share in SHARES for row in ({}, BLS))


STUDIES = {"selection": _selection, "experiments": _reweighter_and_paper}


def all_trials(graphs: Sequence[str], pages: Sequence[str]) -> list[Trial]:
    cells = [(g, row) for page in pages for row in STUDIES[page]() for g in graphs]
    if "experiments" in pages:
        cells += [
            (g, row) for row in LARGE.values() for g in graphs if g in IN_THE_PAPER
        ]
    return list(dict.fromkeys(trial for cell in cells for trial in trials_of(*cell)))
