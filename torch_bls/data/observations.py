"""What was observed about a graph, as a table."""

import math
from dataclasses import dataclass, field


def format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(repr=False)
class Observations:
    """The statistics that :func:`observe` returns. They print as a Markdown table.

    Attributes:
        table: The mean of each measure, as ``table[measure][group]``. A group is
            ``"benign"``, ``"fraud"``, ``"background"`` or ``"all"``. NaN means that
            no node of the group has the measure.
        missing: For each group, the share of its nodes by number of missing values.
        intervals: For each group, the mean time between a node's out-edges, by
            out-degree from 2 to 10.

    Example:
        >>> from torch_bls.data import observe, synthetic_dgraph
        >>> found = observe(synthetic_dgraph(1000))
        >>> found.table["nodes"]
        {'benign': 327, 'fraud': 4, 'background': 669, 'all': 1000}
    """

    table: dict[str, dict[str, float]] = field(default_factory=dict)
    missing: dict[str, dict[int, float]] = field(default_factory=dict)
    intervals: dict[str, dict[int, float]] = field(default_factory=dict)

    def __repr__(self) -> str:
        groups, width = list(self.table["nodes"]), max(map(len, self.table))
        rows = [["", *groups], ["-" * width, *["-" * 10 + ":"] * len(groups)]]
        for measure, row in self.table.items():
            rows.append([measure, *(format_number(row.get(g)) for g in groups)])
        return "\n".join(
            f"| {name:<{width}} | {' | '.join(cell.rjust(11) for cell in cells)} |"
            for name, *cells in rows
        )
