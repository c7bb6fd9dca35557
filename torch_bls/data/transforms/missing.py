"""The three treatments of missing values in section 5.2 of the DGraph paper."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from .. import fields
from .fitted import FittedTransform

_CHUNK = 8192  # rows that stay in the cache through all the regressions


@dataclass(eq=False)
class FlagMissing(BaseTransform):
    """Fills in the missing values of ``x``, and appends a flag for each column.

    ``x`` goes from ``[N, F]`` to ``[N, 2 * F]``. A flag is 1 where a value was missing.

    Args:
        fill: The value to fill in. -1 is the DGraph paper's trick A, and 0 its trick B.
        marker: The value that means missing, besides NaN. ``None`` for NaN alone.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import FlagMissing
        >>> FlagMissing()(Data(torch.tensor([[torch.nan, 3.0]]))).x
        tensor([[0., 3., 1., 0.]])
    """

    fill: float = 0.0
    marker: float | None = -1.0

    def forward(self, data: Data) -> Data:
        x = fields.matrix(data)
        missing = fields.is_missing(x, self.marker)
        data.x = x.masked_fill(missing, self.fill)
        return fields.append_columns(data, missing)


class _Imputer(NamedTuple):
    means: Tensor
    regressions: list[tuple[int, Tensor, float]]  # column, weights, intercept


@dataclass(eq=False)
class ImputeMissing(FittedTransform[_Imputer]):
    """Predicts the missing values of ``x``, and appends a flag for each column.

    ``x`` goes from ``[N, F]`` to ``[N, 2 * F]``, as with :class:`FlagMissing`. The
    values come from scikit-learn's ``IterativeImputer``, which is the DGraph paper's
    trick C. The imputer sees only the nodes of ``train_mask``, and a column in which
    they have no value is filled with 0. To keep it for other graphs, call
    :meth:`~.FittedTransform.fit`.

    Args:
        marker: The value that means missing, besides NaN. ``None`` for NaN alone.
        max_iter: The greatest number of rounds of regressions.
        max_nodes: With more training nodes, it learns from a sample of this size.
        seed: The random seed of that sample.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_bls.data.transforms import ImputeMissing
        >>> x = torch.tensor([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0], [4.0, torch.nan]])
        >>> data = Data(x, train_mask=torch.ones(4, dtype=torch.bool))
        >>> ImputeMissing()(data).x[3].round()
        tensor([4., 8., 0., 1.])
    """

    marker: float | None = -1.0
    max_iter: int = 10
    max_nodes: int = 50_000
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.max_iter, self.max_nodes) < 1:
            raise ValueError("'max_iter' and 'max_nodes' must be at least 1")

    def _features(self, data: Data) -> Tensor:
        x = fields.matrix(data)
        if x.isinf().any():
            raise ValueError("'x' holds infinite values; make them NaN to impute them")
        return x

    def _learn(self, data: Data, nodes: Tensor) -> _Imputer:
        from sklearn.experimental import enable_iterative_imputer  # noqa: F401
        from sklearn.impute import IterativeImputer

        rng = torch.Generator().manual_seed(self.seed)
        sample = nodes[torch.randperm(len(nodes), generator=rng)[: self.max_nodes]]
        x = self._features(data)[sample].detach().cpu()
        x = x.double().masked_fill(fields.is_missing(x, self.marker), torch.nan)
        imputer = IterativeImputer(max_iter=self.max_iter, keep_empty_features=True)
        imputer.fit(x.numpy())
        regressions = []
        for column, inputs, model in imputer.imputation_sequence_:
            weights = x.new_zeros(x.size(1))
            weights[inputs] = torch.from_numpy(model.coef_)
            regressions.append((int(column), weights, float(model.intercept_)))
        return _Imputer(torch.tensor(imputer.initial_imputer_.statistics_), regressions)

    def _apply(self, data: Data, state: _Imputer) -> Data:
        x = self._features(data).detach().clone()
        if x.size(1) != len(state.means):
            raise ValueError(
                f"It was fitted on {len(state.means)} features, but 'x' has {x.size(1)}"
            )
        missing, means = fields.is_missing(x, self.marker), state.means.to(x.device)
        regressions = [(j, w.to(x.device), b) for j, w, b in state.regressions]
        # The imputer's own transform() copies the whole matrix for each regression.
        for rows in missing.any(dim=1).nonzero().squeeze(1).split(_CHUNK):
            lacks = missing[rows].t().contiguous()
            columns = means[:, None].where(lacks, x[rows].t()).contiguous()
            for j, weights, intercept in regressions:
                columns[j] = (weights @ columns + intercept).where(lacks[j], columns[j])
            x[rows] = columns.t().to(x.dtype)
        data.x = x
        return fields.append_columns(data, missing)
