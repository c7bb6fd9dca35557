"""What the rows of ``y`` stand for: all nodes, some nodes, or edges."""

from typing import NamedTuple

from torch import Tensor

from ..nn.node_types import as_key
from ..ops.checks import check_index_type
from ..ops.rows import Readback, moved
from .nodes import Nodes, ask_bounds, ask_labelled
from .paper_rule import WeightedLabels

NodeType = str | tuple[str, ...] | None


class Labels(NamedTuple):
    train: Nodes  # the labelled training rows
    ends: Tensor | None  # [1 or 2, rows]: each row's nodes; None: row i is node i
    types: tuple[str, ...]  # of each end; empty text where the user has named none
    is_batch: bool  # whether later layers may see only the first nodes
    node_ranges: list[list[float]]  # the lowest and the highest node of each end

    @staticmethod
    def read(
        y: Tensor,
        index: Tensor,
        label_index: Tensor | None,
        node_type: NodeType,
        batch_size: int | None = None,
        n_id: Tensor | None = None,
        host: Readback | None = None,
    ) -> "Labels":
        """This is where a step waits for the device, for all that ``host`` is asked."""
        if batch_size is not None and batch_size < 0:
            raise ValueError(f"'batch_size' must not be negative (got {batch_size})")
        host = host or Readback()
        ends = None if label_index is None else as_ends(label_index, y)
        ranges = [] if ends is None else [ask_bounds(host, end) for end in ends]
        train = ask_labelled(host, "index", index, y, batch_size, n_id)()
        count = 1 if ends is None else len(ends)
        if node_type is None or isinstance(node_type, str):
            types = [node_type or ""] * count
        elif count == 2 and len(node_type) in (2, 3):
            types = [node_type[0], node_type[-1]]
        else:
            raise ValueError(
                f"With the edge type {node_type}, 'label_index' must be [2, M]"
            )
        keys, is_batch = tuple(map(as_key, types)), batch_size is not None
        return Labels(train, ends, keys, is_batch, [answer() for answer in ranges])

    def at_nodes(self, weight: Tensor) -> dict[str, WeightedLabels]:
        """For each labelled type: node ids, which may repeat, labels and weights."""
        rows, y = self.train.ids, self.train.y
        if self.ends is None:
            return {self.types[0]: WeightedLabels(rows, y, weight)}
        ids = self.ends.index_select(1, rows)
        if len(ids) == 2 and self.types[0] == self.types[1]:
            both = WeightedLabels(ids.flatten(), y.repeat(2), weight.repeat(2) / 2)
            return {self.types[0]: both}
        ends = zip(self.types, ids, strict=True)
        return {kind: WeightedLabels(end, y, weight) for kind, end in ends}


def as_ends(label_index: Tensor, y: Tensor) -> Tensor:
    check_index_type("label_index", label_index)
    if label_index.shape not in ((len(y),), (2, len(y))):
        raise ValueError(
            f"'label_index' must be [{len(y)}] node ids or the [2, {len(y)}] ends of "
            f"edges, one for each row of 'y' (got {list(label_index.shape)})"
        )
    if hasattr(label_index, "as_tensor"):  # an EdgeIndex
        label_index = label_index.as_tensor()
    ends = label_index if label_index.dim() == 2 else label_index[None]
    return moved(ends, y.device).long()
