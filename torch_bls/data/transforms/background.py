"""The uses of background nodes in section 5.3 of the DGraph paper."""

from dataclasses import dataclass

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from .. import fields


@dataclass(eq=False)
class RemoveBackground(BaseTransform):
    """Removes a random share of the background nodes, with their edges.

    Background nodes are those that are never classified, as marked by the ``[N]`` bool
    ``background_mask``. The other nodes keep their order. ``original_id`` holds their
    former ids, unless the graph has that attribute already.

    Args:
        share: The share of the background nodes to remove.
        seed: The random seed that decides which ones. With the same seed, a larger
            share removes the same nodes and more.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import RemoveBackground
        >>> data = Data(torch.zeros(3, 1), torch.tensor([[0, 1], [2, 2]]))
        >>> data.background_mask = torch.tensor([False, True, False])
        >>> data = RemoveBackground()(data)
        >>> data.original_id.tolist(), data.edge_index.tolist()
        ([0, 2], [[0], [1]])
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
    """Appends ``background_mask`` to ``x``, which goes from ``F`` to ``F + 1`` columns.

    This is the DGraph paper's "GCN + Label".

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import FlagBackground
        >>> data = Data(torch.zeros(2, 1), background_mask=torch.tensor([False, True]))
        >>> FlagBackground()(data).x.tolist()
        [[0.0, 0.0], [0.0, 1.0]]
    """

    def forward(self, data: Data) -> Data:
        return fields.append_columns(data, fields.background(data)[:, None])


@dataclass(eq=False)
class BackgroundRelations(BaseTransform):
    """Gives each edge one of four relations, by which of its ends are background.

    A *target* is a node outside ``background_mask``. Relation 0 runs from target to
    target, 1 from target to background, 2 from background to target, and 3 from
    background to background. They suit an ``RGCNConv``. Add reverse edges first, so
    that each gets its own relation.

    Args:
        attr_name: The attribute for the ``[E]`` relations. What was there is replaced.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import BackgroundRelations
        >>> data = Data(torch.zeros(2, 1), torch.tensor([[0, 1], [1, 0]]))
        >>> data.background_mask = torch.tensor([False, True])
        >>> BackgroundRelations()(data).edge_type
        tensor([1, 2])
    """

    attr_name: str = "edge_type"

    def forward(self, data: Data) -> Data:
        source, target = fields.background(data)[fields.edges(data)].long()
        data[self.attr_name] = 2 * source + target
        return data
