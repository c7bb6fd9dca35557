"""Writes the table of PyG's convs in convs.md, from what BLSConv does with each."""

from pathlib import Path

import torch
from torch_geometric.nn import conv as convs

from torch_bls.nn.conv_call import argument_names
from torch_bls.nn.fused.dispatch import FUSED
from torch_bls.nn.graph_layer import ONE_HOP

DOCS = Path(__file__).parent
OUT = DOCS / "generated"


def path_of(cls: type) -> str:
    conv = cls.__new__(cls)  # Several need packages that the verdict does not.
    torch.nn.Module.__init__(conv)
    try:
        argument_names(conv)
    except TypeError:
        return "refused"
    return "fused" if cls in FUSED else "general"


def generate() -> None:
    classes = dict.fromkeys(getattr(convs, name) for name in sorted(convs.__all__))
    del classes[convs.MessagePassing]
    groups: dict[str, list[type]] = {"fused": [], "general": [], "refused": []}
    for cls in classes:
        groups[path_of(cls)].append(cls)
    lines = ["| path | convs |", "|---|---|"]
    for path, members in groups.items():
        names = (f"`{c.__name__}`" + "\N{DAGGER}" * (c in ONE_HOP) for c in members)
        lines.append(f"| {path} ({len(members)}) | {', '.join(names)} |")
    OUT.mkdir(exist_ok=True)
    (OUT / "convs.txt").write_text("\n".join(lines) + "\n")
