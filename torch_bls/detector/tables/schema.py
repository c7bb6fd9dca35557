"""How a pair of tables became a graph, so that later tables become the same one."""

from typing import NamedTuple


class Schema(NamedTuple):
    """Column names are in lower case, with underscores for spaces."""

    id: str
    label: str
    time: str | None
    src: str
    dst: str
    relation: str | None
    edge_time: str | None
    has_edges: bool
    link: list[str]
    ignore: list[str]
    kinds: dict[str, str]  # "number", "date" or "category", by feature and time
    relations: list[str]  # by edge type

    @property
    def features(self) -> list[str]:
        """The columns of ``x``, which do not depend on the order in the file."""
        return sorted(self.kinds.keys() - {self.time})
