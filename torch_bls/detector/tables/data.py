"""What ``read_tables`` returns."""

import polars as pl
from torch_geometric.data import Data

from . import cells


class TableData(Data):
    """A graph whose texts follow its nodes through ``subgraph`` and loaders."""

    @property
    def ids(self) -> pl.Series:
        return self._ids.gather(self.row.cpu().numpy())

    @property
    def further(self) -> dict[str, pl.DataFrame]:
        """With times, the edges and the joined tables, as the history keeps them."""
        return self._further

    @property
    def sources(self) -> list[str]:
        """For each column of ``x``, the column of a table that it comes from."""
        return self._sources

    def links(self, name: str) -> pl.Series:
        """The values by which the rows are linked or joined."""
        return self._links[name].gather(self.row.cpu().numpy())

    def words(self, name: str, codes: pl.Series) -> pl.Series:
        """The text of some codes of a category, where it is known."""
        known = self._words.get(name, pl.Series(dtype=pl.String)).sort()
        pairs = pl.DataFrame({"code": cells.codes(known), "word": known}).drop_nulls()
        pairs = pairs.unique("code", keep="first")
        return codes.replace_strict(*pairs, default=None, return_dtype=pl.String)
