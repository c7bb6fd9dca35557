"""The sampler's kernels in plain torch, for where they were not built."""

import torch
from torch import Tensor


def sort_in_edges(
    source: Tensor, target: Tensor, time: Tensor | None, num_targets: int
) -> tuple[Tensor, Tensor, Tensor]:
    order = torch.arange(len(source))
    for key in [target] if time is None else [source, time, target]:
        order = order[key[order].argsort(stable=True)]
    ptr = torch.searchsorted(target[order], torch.arange(num_targets + 1))
    entries = torch.stack([source[order], order], dim=1)
    return ptr.int(), entries.int(), order.new_empty(0) if time is None else time[order]


def sample(
    ptr: list[Tensor],
    entries: list[Tensor],
    time: list[Tensor],
    plan: Tensor,
    seeds: list[Tensor],
    seed_time: Tensor | None,
    disjoint: bool,
    last: bool,
    seed: int,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """It draws other neighbours than the kernel, and lays them out in the same way."""
    generator, hops = torch.Generator().manual_seed(seed), plan.size(1) - 2
    counts = [len(part) for part in seeds]
    trees = (torch.arange(sum(counts)) * disjoint).split(counts)
    nodes = [torch.stack(pair) for pair in zip(seeds, trees, strict=True)]
    edges = [plan.new_empty(3, 0) for _ in ptr]
    totals = [[0] * (len(nodes) + len(edges))]
    for hop in range(hops):
        totals.append([part.size(1) for part in nodes + edges])
        for r, (source, target, *fanouts) in enumerate(plan.tolist()):
            begin, end = totals[-2][target], totals[-1][target]
            node, tree = nodes[target][:, begin:end]
            start, stop = ptr[r][node].long(), ptr[r][node + 1].long()
            timed = seed_time is not None and len(time[r]) > 0
            if seed_time is not None and timed:
                stop = _end_of_past(time[r], start, stop, seed_time[tree])
            if last and timed and fanouts[hop] >= 0:
                start = start.maximum(stop - fanouts[hop])
            row, entry = _draw(start, stop, fanouts[hop], generator)
            found, id = entries[r][entry].long().unbind(dim=1)
            nodes[source], place = _add(nodes[source], torch.stack([found, tree[row]]))
            edges[r] = torch.cat([edges[r], torch.stack([place, begin + row, id])], 1)
    totals.append([part.size(1) for part in nodes + edges])
    sizes = plan.new_tensor(totals).diff(dim=0).t().contiguous()
    return [part[: 1 + disjoint].clone() for part in nodes], edges, sizes


def _end_of_past(time: Tensor, low: Tensor, high: Tensor, limit: Tensor) -> Tensor:
    while (is_open := low < high).any():
        middle = (low + high) // 2
        is_past = is_open & (time[middle.clamp(max=len(time) - 1)] <= limit)
        low, high = (middle + 1).where(is_past, low), high.where(is_past, middle)
    return low


def _draw(
    start: Tensor, stop: Tensor, fanout: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The row and the entry of each draw."""
    degree = stop - start
    row = torch.repeat_interleave(degree)
    rank = torch.arange(len(row)) - (degree.cumsum(0) - degree)[row]
    entry = start[row] + rank
    if fanout < 0:
        return row, entry
    order = torch.randperm(len(row), generator=generator)
    drawn = order[row[order].argsort(stable=True)][rank < fanout].sort().values
    return row[drawn], entry[drawn]


def _add(nodes: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes followed by the new ones of ``found``, and the places of those."""
    both, known = torch.cat([nodes, found], dim=1), nodes.size(1)
    distinct, which = (both[1] << 32 | both[0]).unique(return_inverse=True)
    position = torch.arange(len(which))
    first = torch.zeros_like(distinct)
    first = first.scatter_reduce(0, which, position, "amin", include_self=False)[which]
    stays = (first == position) | (position < known)
    return both[:, stays], (stays.cumsum(0) - 1)[first[known:]]
