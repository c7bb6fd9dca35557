"""The uses of background nodes in section 5.3 of the DGraph paper."""

from dataclasses import dataclass

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from .. import fields


@dataclass(eq=False)
class RemoveBackground(BaseTransform):
    """Removes a random share of the nodes of ``background_mask``, with their edges.

    The other nodes keep their order, and ``original_id`` holds their former ids,
    unless the graph has that attribute already.

    Args:
        share: The share to remove.
        seed: Fixes which. A larger share removes the same nodes and more.
    """

    share: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise ValueError(f"'share' must lie in [0, 1] (got {self.share})")

    def forward(self, data: Data) -> Data:
        mask = fields.background(data)
        for key in ("train_mask", "val_mask", "test_mask"):
            if key in data and data[key].dtype != torch.bool:
                raise TypeError(f"Nodes get new ids, so '{key}' must be a bool mask")
        nodes = mask.nonzero().squeeze(1)
        rng = torch.Generator().manual_seed(self.seed)
        order = torch.randperm(len(nodes), generator=rng)
        keep = torch.ones_like(mask)
        keep[nodes[order[: round(self.share * len(nodes))]]] = False
        if "original_id" not in data:
            data.original_id = torch.arange(len(mask), device=mask.device)
        if "edge_index" in data:
            data.edge_index = fields.edges(data)
        return data.subgraph(keep)


class FlagBackground(BaseTransform):
    """Appends ``background_mask`` to ``x``: the paper's "GCN + Label"."""

    def forward(self, data: Data) -> Data:
        return fields.append_columns(data, fields.background(data)[:, None])


@dataclass(eq=False)
class BackgroundRelations(BaseTransform):
    """Gives each edge one of four relations, for ``RGCNConv``.

    0 is target to target, 1 target to background, 2 background to target and 3
    background to background. Add reverse edges first, so that each gets its own.

    Args:
        attr_name: Where to put the relations. What was there is replaced.
    """

    attr_name: str = "edge_type"

    def forward(self, data: Data) -> Data:
        source, target = fields.background(data)[fields.edges(data)].long()
        data[self.attr_name] = 2 * source + target
        return data
