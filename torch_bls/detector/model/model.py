"""A fitted model: the featurizer, the network, the trees and their blend."""

from collections.abc import Callable
from typing import NamedTuple

import lightgbm
import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from ...meta import select_meta_set
from ..features.featurizer import Featurizer, Inputs
from ..features.labels import known_labels, training_split
from ..tables.schema import Schema
from .calibration import Blend, f1_threshold
from .network import Network
from .training import train_network
from .trees import train_trees, tree_logits

_META_SHARE, _MAX_META = 0.05, 64  # per class; they ride along in every batch


class Model(NamedTuple):
    featurizer: Featurizer
    network: Network
    trees: lightgbm.Booster
    blend: Blend
    threshold: float
    schema: Schema | None

    @classmethod
    def fit(
        cls,
        data: Data,
        seed: int,
        rho: float,
        reweight: bool,
        device: torch.device,
        progress: Callable[..., tqdm],
    ) -> "Model":
        y = known_labels(data)
        in_train, in_val = training_split(data, y, seed)
        train, val = in_train.nonzero().squeeze(1), in_val.nonzero().squeeze(1)
        # Validation labels are not heard yet, or they would flatter their own scores.
        featurizer, inputs = Featurizer.fit(data, y.where(in_train, -1))
        meta = None
        if reweight:
            share = min(_META_SHARE, _MAX_META / int(y[train].bincount().min()))
            meta = select_meta_set(data.edge_index, y, train, share)

        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            network, trust = train_network(
                inputs, y, train, val, meta, rho, device, progress
            )
        trees = train_trees(inputs, y, train, val, trust, seed, progress)
        logits = _logits(network, trees, inputs, val)
        blend = Blend.fit(logits, y[val])
        threshold = f1_threshold(y[val], blend(logits))
        return cls(featurizer, network, trees, blend, threshold, data.get("schema"))

    def inputs(self, data: Data) -> Inputs:
        if self.schema is not None and data.get("schema", self.schema) != self.schema:
            raise ValueError(
                "These tables were not read as the training tables were. Pass "
                "read_tables the argument schema=detector.schema."
            )
        return self.featurizer(data, known_labels(data))

    def logits(self, inputs: Inputs) -> Tensor:
        """``[N, 2]``: the network's and the trees', before blending."""
        return _logits(self.network, self.trees, inputs, torch.arange(len(inputs.own)))


def _logits(
    network: Network, trees: lightgbm.Booster, inputs: Inputs, nodes: Tensor
) -> Tensor:
    of_network = network.logits(inputs, network.kept_means(inputs), nodes)
    return torch.stack([of_network, tree_logits(trees, inputs, nodes)], dim=1)
