"""Earlier versions of the saved format, as the current one."""

from typing import Any

import numpy as np

from .npz import Arrays


def from_version_1(
    header: dict[str, Any], arrays: Arrays
) -> tuple[dict[str, Any], Arrays]:
    """A model with no derived columns, whose parsers know a kind but no style."""
    header, arrays = dict(header), dict(arrays)
    header |= header.pop("featurizer") | header.pop("blend")
    header |= {"ratios": [], "presumes_benign": False}
    header["schema"] = header["schema"] and _schema(**header["schema"])

    context = arrays.pop("network/heard.weight")
    if not context.shape[1]:  # The network now pads an empty context with a zero.
        context = np.zeros((len(context), 1), np.float32)
        arrays["network/centre"] = np.zeros(1, np.float32)
        arrays["network/scale"] = np.ones(1, np.float32)
    return header, arrays | {"network/context.weight": context}


def from_version_2(
    header: dict[str, Any], arrays: Arrays
) -> tuple[dict[str, Any], Arrays]:
    """A model for graphs. Given times, it reads earlier nodes and labels only."""
    header, schema = dict(header), header["schema"]
    header["layout"] = header["layout"] | {"forward": header.pop("timed")}
    if schema and schema["derives"] and schema["nodes"]["time"]:
        raise ValueError("version 2 with times read later rows; fit it again")
    return header | {"kind": "graph", "delay": 0}, arrays


MIGRATIONS = {1: from_version_1, 2: from_version_2}


def _schema(
    kinds: dict[str, str],
    time: str | None,
    edge_time: str | None,
    has_edges: bool,
    ignore: list[str],
    **unchanged: Any,
) -> dict[str, Any]:
    nodes = {
        "parsers": {name: {"kind": kind} for name, kind in kinds.items()},
        "time": time,
        "unused": dict.fromkeys(ignore, "ignored"),
    }
    # Version 1 did not store whether the edges' times were dates or numbers.
    parsers = {edge_time: {"kind": "time"}} if edge_time else {}
    return unchanged | {
        "nodes": nodes,
        "edges": {"parsers": parsers, "time": edge_time} if has_edges else None,
        "features": sorted(kinds.keys() - {time}),
        "derives": False,
    }
