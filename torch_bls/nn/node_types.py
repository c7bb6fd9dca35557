"""The node types that a layer of a heterogeneous model joins."""

import re

from .bls_conv import BLSConv


def as_key(node_type: str) -> str:
    """A node type as ``to_hetero`` and ``HeteroConv`` spell it in module names."""
    return re.sub(r"[ \-:.#]", "_", node_type)


def edge_type_of(key: str) -> list[str] | None:
    """The edge type in a module name that ``to_hetero`` or ``HeteroConv`` chose."""
    parts = key[1:-1].split("___") if key.startswith("<") else key.split("__")
    return [as_key(part) for part in parts] if len(parts) >= 3 else None


def declared_types(name: str, layer: BLSConv) -> tuple[str, str] | None:
    """The types that send and receive, from ``node_types`` or the layer's name."""
    in_name = (edge_type_of(key) for key in reversed(name.split(".")))
    ends = layer.node_types or next(filter(None, in_name), None)
    if ends is None:
        return None
    source, target = as_key(ends[0]), as_key(ends[-1])
    return (target, source) if layer.flow == "target_to_source" else (source, target)
