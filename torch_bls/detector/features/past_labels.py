"""Label features of a graph whose nodes have times."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from .label_features import PER_RELATION, Rates
from .relations import keep_entries, neighbor_sum
from .timeline import Timeline


class PastLabelFeatures(Rates):
    """A node reads a label once that is older than the delay.

    At two hops it reads what its neighbours read, and they are no later than itself.
    """

    def __init__(self, y: Tensor, rate: float, time: Tensor, delay: float) -> None:
        super().__init__(y, rate)
        self.y, self.time = y.numpy(), time.numpy()
        self.known = np.nextafter(self.time + delay, np.inf)

    def of_neighbors(self, relations: list[csr_array], out: Tensor) -> None:
        for number, relation in enumerate(relations):
            matured = keep_entries(relation, lambda i, j: self.known[j] <= self.time[i])
            degree = torch.from_numpy(np.diff(relation.indptr)).clamp(min=1)
            near = neighbor_sum(matured, self.votes)
            far = neighbor_sum(relation, near / degree[:, None])
            out[:, PER_RELATION * number :][:, :PER_RELATION] = self.columns(near, far)

    def of_equals(self, column: Tensor) -> Tensor:
        key = column.double().nan_to_num(torch.inf).numpy()
        line = Timeline(key, np.where(self.y >= 0, self.known, np.nan), key, self.time)
        frauds = line.sums(self.y == 1)
        counts = frauds[line.end] - frauds[line.start], line.end - line.start
        return self.of_value(torch.from_numpy(np.stack(counts, axis=1)).float())
