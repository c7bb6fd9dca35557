"""The top alerts, grouped by what they share."""

from typing import Any, NamedTuple

import polars as pl
from torch_geometric.data import Data

MAX_ALERTS = 60  # that the page shows


class Group(NamedTuple):
    entity: str  # such as "terminal 3880"; empty for the alerts that share none
    alerts: list[dict[str, Any]]


def group_alerts(data: Data, table: pl.DataFrame) -> list[Group]:
    """Takes rows of the score table. Each goes to the entity with the most alerts."""
    table = table.head(MAX_ALERTS).with_row_index("rank")
    pairs = [pl.DataFrame(schema={"rank": table["rank"].dtype, "entity": pl.String})]
    for name in data.schema.entities if "schema" in data else ():
        values = data.links(name)[table["node"]]
        pairs.append(table.select("rank", entity=f"{name} " + values).drop_nulls())
    left, groups = pl.concat(pairs), []
    while len(left):
        counts = left.group_by("entity").agg(pl.col("rank").sort(), size=pl.len())
        entity, ranks, size = counts.sort(-pl.col("size").cast(int), "entity").row(0)
        if size < 2:
            break
        groups.append(Group(entity, table[ranks].to_dicts()))
        left = left.filter(~pl.col("rank").is_in(ranks))
    grouped = [alert["rank"] for group in groups for alert in group.alerts]
    alone = table.filter(~pl.col("rank").is_in(grouped)).to_dicts()
    return groups + [Group("", alone)] * bool(alone)
