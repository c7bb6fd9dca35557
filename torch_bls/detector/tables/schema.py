"""How tables became a graph, so that later tables become the same one.

Column names are in lower case, with underscores for spaces.
"""

from typing import Literal

from msgspec import Struct, field

# A "time" is a date or a number, whichever its cells are.
Kind = Literal["number", "date", "clock", "category", "time"]
STYLES = {
    "number": ["decimal point", "decimal comma"],
    "date": ["day first", "month first"],
    "clock": ["clock"],
}


class Parser(Struct, frozen=True, forbid_unknown_fields=True):
    """How a column is read. Without a ``style``, no cell showed which it has."""

    kind: Kind
    style: str | None = None

    def __post_init__(self) -> None:
        if self.style not in (None, *STYLES.get(self.kind, ())):
            raise ValueError(f"a {self.kind} has no style {self.style!r}")


class Columns(Struct, forbid_unknown_fields=True):
    """How one table is read."""

    parsers: dict[str, Parser]  # of the features and the time
    time: str | None = None  # the column that dates a row
    clock: str | None = None  # its time of day, if that stands apart
    unused: dict[str, str] = {}  # with the reason for each
    levels: dict[str, list[str]] = {}  # the values of a category that get a rate
    amounts: list[str] = []  # the numbers with the most distinct values, most first

    def __post_init__(self) -> None:
        named = {self.time, self.clock, *self.levels, *self.amounts}
        if not named <= {None, *self.parsers}:
            raise ValueError("a column has no parser")


class Join(Struct, forbid_unknown_fields=True):
    """A further table. A parent has one row for each key, and a child several."""

    theirs: str
    ours: str
    is_parent: bool
    columns: Columns


class LabelValues(Struct, forbid_unknown_fields=True):
    """Those that the user named, in place of the usual ones."""

    fraud: list[str] = []
    benign: list[str] = []
    unknown: list[str] = []


class Schema(Struct, forbid_unknown_fields=True, kw_only=True):
    id: str | None
    label: str
    label_values: LabelValues = field(default_factory=LabelValues)
    src: str
    dst: str
    relation: str | None
    link: list[str]
    nodes: Columns
    edges: Columns | None
    joins: list[Join] = []
    scores_edges: bool = False  # whether the rows of an edge table are the nodes
    derives: bool = True  # whether columns are derived from other rows and tables
    label_delay: float | None = None  # as the user gave it
    relations: list[str] = []  # by edge type
    features: list[str] = []  # the columns of ``x``

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each column of the nodes that is read."""
        return {name: parser.kind for name, parser in self.nodes.parsers.items()}

    @property
    def key_columns(self) -> list[str]:
        """The node columns by which rows are linked or joined."""
        return sorted({*self.link, *(join.ours for join in self.joins)})

    @property
    def entities(self) -> list[str]:
        """Those, and the two accounts of a transfer."""
        return sorted({*self.key_columns, *[self.src, self.dst] * self.scores_edges})

    @property
    def edge_relations(self) -> list[str]:
        """Those of the edge table, which come before the links."""
        return self.relations[: len(self.relations) - len(self.link)]

    @property
    def has_history(self) -> bool:
        """Whether the rows are described by earlier ones, and not by a graph."""
        return self.derives and self.nodes.time is not None

    @property
    def has_dates(self) -> bool:
        """Whether the times are seconds since 1970, and not plain numbers."""
        return self.kinds.get(self.nodes.time or "") == "date"

    def matches(self, other: "Schema") -> bool:
        """Whether the two give graphs with the same features and relations."""

        def parts(schema: Schema) -> tuple[object, ...]:
            further = [join.columns for join in schema.joins] + [schema.edges]
            names = [each and sorted(each.parsers) for each in further]
            return schema.features, schema.relations, schema.kinds, names

        return parts(self) == parts(other)
