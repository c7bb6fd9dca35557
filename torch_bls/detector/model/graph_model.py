"""The model for graphs: a featurizer, the network, the trees and their blend."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from ...meta import select_meta_set
from ..features.featurizer import Featurizer, raw_features
from ..features.inputs import CHUNK, Inputs
from ..features.labels import training_labels, training_split, unlabelled, usable_labels
from ..tables.schema import Schema
from .calibration import Blend, f1_threshold
from .drift import SAMPLE, Usual, number_names
from .graph_trees import train_trees, tree_columns
from .network import Network
from .ratios import useful_ratios
from .training import train_network
from .trees import MAX_TRAIN, Trees

_META_SHARE, _MAX_META = 0.05, 64  # per class; every batch includes them
_MAX_VAL = 50_000  # per class


class GraphModel(NamedTuple):
    featurizer: Featurizer
    network: Network
    trees: Trees
    blend: Blend
    threshold: float
    presumes_benign: bool  # whether unlabelled nodes stand in for benign ones
    schema: Schema | None
    usual: Usual | None = None
    caution: str = ""

    @classmethod
    def fit(
        cls,
        data: Data,
        delay: float,
        seed: int,
        rho: float,
        reweight: bool,
        device: torch.device,
        progress: Callable[..., tqdm],
    ) -> "GraphModel":
        (y, presumes_benign), schema = training_labels(data, delay), data.get("schema")
        in_train, in_val = training_split(data, y, seed)
        train = sample(in_train, y, MAX_TRAIN, seed)
        val = sample(in_val, y, _MAX_VAL, seed)
        ratios = []
        if schema is not None:
            ratios = useful_ratios(*raw_features(data), y, train, val, seed)
        # Validation labels are no input yet, or they would flatter their own scores.
        featurizer, inputs = Featurizer.fit(data, y.where(in_train, -1), ratios, delay)
        meta = None
        if reweight:
            share = min(_META_SHARE, _MAX_META / int(y[train].bincount().min()))
            chosen = select_meta_set(data.edge_index, y, train, share)
            meta = torch.searchsorted(train, chosen)

        with _seeded(seed, device):
            network, trust = train_network(
                inputs, y, train, val, meta, rho, device, progress
            )
        trees = train_trees(inputs, y, train, val, trust, seed, progress)
        # A sample has too high a fraud rate to calibrate on.
        logits = _logits(network, trees, inputs, in_val.nonzero().squeeze(1))
        blend = Blend.fit(logits, y[in_val])
        threshold = f1_threshold(y[in_val], blend(logits))
        self = cls(
            featurizer, network, trees, blend, threshold, presumes_benign, schema
        )
        if schema is None:
            return self
        is_unseen = in_val | unlabelled(data)
        nodes = sample(is_unseen, torch.zeros_like(y), SAMPLE, seed)
        alerts = self.scores(inputs, nodes) >= threshold
        return self._replace(usual=Usual.of(own_numbers(data, is_unseen), alerts))

    @property
    def label_delay(self) -> float | None:
        return self.featurizer.delay if self.featurizer.layout.forward else None

    def labels(self, data: Data) -> Tensor:
        return usable_labels(data, self.presumes_benign)

    def inputs(self, data: Data) -> Inputs:
        return self.featurizer(data, self.labels(data))

    def logits(self, inputs: Inputs, nodes: Tensor | None = None) -> Tensor:
        """``[M, 2]``: the network's and the trees', by default for all nodes."""
        nodes = torch.arange(len(inputs.own)) if nodes is None else nodes
        return _logits(self.network, self.trees, inputs, nodes)

    def scores(self, inputs: Inputs, nodes: Tensor | None = None) -> Tensor:
        logits = self.logits(inputs, nodes)
        if not logits.isfinite().all():
            raise ValueError("The detector's weights overflow: its file is damaged")
        return self.blend(logits)


def own_numbers(data: Data, mask: Tensor) -> dict[str, np.ndarray]:
    """The numeric columns of the node table, at some nodes."""
    names = number_names(data.schema) if "schema" in data else []
    return {n: data.x[mask, data.schema.features.index(n)].numpy() for n in names}


def sample(mask: Tensor, y: Tensor, most: int, seed: int) -> Tensor:
    """The sorted nodes of a mask, with at most so many of each class."""
    rng = torch.Generator().manual_seed(seed)
    classes = [(mask & (y == label)).nonzero().squeeze(1) for label in (0, 1)]
    drawn = [c[torch.randperm(len(c), generator=rng)[:most]] for c in classes]
    return torch.cat(drawn).sort().values


def _logits(network: Network, trees: Trees, inputs: Inputs, nodes: Tensor) -> Tensor:
    prob, logits = network.pseudo_labels(inputs, nodes), torch.empty(len(nodes), 2)
    for part, out in zip(nodes.split(CHUNK), logits.split(CHUNK), strict=True):
        rows = inputs.rows(part)
        out[:, 0] = network.logits(rows, network.selected_means(inputs, prob, part))
        out[:, 1] = trees.logits(tree_columns(rows))
    return logits


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the CPU and one device for a while. ``torch.manual_seed`` seeds all."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        torch.default_generator.manual_seed(seed)
        for each in devices:
            state = torch.Generator(each).manual_seed(seed).get_state()
            torch.get_device_module(each).set_rng_state(state, each)
        yield
