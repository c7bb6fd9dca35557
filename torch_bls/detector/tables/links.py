"""Edges between the rows that share a value."""

import torch
from torch import Tensor

REACH = 16  # rows to either side


def link_rows(group: Tensor, order: Tensor) -> Tensor:
    """Links the rows of each group, in both directions. A negative group is none.

    The rows of a group stand in a ring, in the given ``order`` of all rows, and
    each is linked to the next :data:`REACH` on either side. A small group thus
    becomes a clique, and a large one costs no more for each row.
    """
    rows = _by_group(group, order)
    sizes = group[rows].unique_consecutive(return_counts=True)[1]
    size = sizes.repeat_interleave(sizes)
    start = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)

    edges = torch.empty(2, int((size - 1).clamp(max=2 * REACH).sum()), dtype=torch.long)
    place, filled = torch.arange(len(rows)), 0
    for distance in range(1, REACH + 1):
        # Half way round an even ring, both directions reach the same row.
        for step, least in ((distance, 2 * distance), (-distance, 2 * distance + 1)):
            place = place[size[place] >= least]
            other = start[place] + (place - start[place] + step) % size[place]
            edges[:, filled : filled + len(place)] = rows[torch.stack([other, place])]
            filled += len(place)
    return edges


def link_earlier_rows(group: Tensor, order: Tensor) -> Tensor:
    """Links to each row the ``2 * REACH`` that come before it in its group."""
    rows = _by_group(group, order)
    parts = [torch.zeros(2, 0, dtype=torch.long)]
    for distance in range(1, 2 * REACH + 1):
        pairs = torch.stack([rows[:-distance], rows[distance:]])
        parts.append(pairs[:, group[pairs[0]] == group[pairs[1]]])
    return torch.cat(parts, dim=1)


def link_transfers(ends: Tensor, order: Tensor) -> list[Tensor]:
    """Links transfers, whose ``[2, N]`` ends are accounts of one kind.

    The four relations are: the same sender, the same receiver, from a transfer into
    an account to one out of it, and the reverse.
    """
    size = len(order)
    # Each transfer stands twice in the lists of the accounts: as sent and as received.
    source, target = link_rows(
        ends.flatten(), torch.stack([order, order + size], 1).flatten()
    )
    chains = [(source >= size) & (target < size), (source < size) & (target >= size)]
    pairs = torch.stack([source, target]) % size
    return [*(link_rows(end, order) for end in ends), *(pairs[:, c] for c in chains)]


def _by_group(group: Tensor, order: Tensor) -> Tensor:
    order = order[group[order] >= 0]
    return order[group[order].argsort(stable=True)]
