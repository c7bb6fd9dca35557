"""Training the network under Eq. 7, until validation stops improving."""

import copy
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.swa_utils import AveragedModel
from tqdm import tqdm

from ...meta import MetaReweighter
from ...meta.losses import balance
from ...metrics import average_precision
from ..features.featurizer import Inputs
from .network import Network

_MAX_ROUNDS, _PATIENCE, _LEARNING_RATE = 30, 6, 3e-3
_SELECT_EVERY = 4  # rounds, once the pseudo labels have settled
_MAX_SAMPLE = 50_000  # nodes to standardise on


def batch_plan(num_train: int) -> tuple[int, int]:
    """The batch size, and the steps of a round: about an epoch, within bounds."""
    steps = min(max(num_train // 512, 16), 128)
    return min(max(num_train // steps, 256), 4096, num_train), steps


def train_network(
    inputs: Inputs,
    y: Tensor,
    train: Tensor,
    val: Tensor,
    meta: Tensor | None,
    rho: float,
    device: torch.device,
    progress: Callable[..., tqdm],
) -> tuple[Network, Tensor]:
    """Nodes are indices. Without a ``meta`` set, the loss is class-balanced.

    Returns:
        The running average of the network at its best round, on the CPU, and the
        trust in each node's label: below 1 where the reweighter doubts a benign one.
    """
    sample = train[torch.randperm(len(train))[:_MAX_SAMPLE]]
    network = Network.for_inputs(inputs, sample, rho).to(device)
    average = AveragedModel(network, avg_fn=_recent_mean).eval()
    smooth = average.module
    assert isinstance(smooth, Network)
    optimizer = torch.optim.AdamW(
        network.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True
    )
    reweighter = MetaReweighter(network, head=network.head)
    size, steps = batch_plan(len(train))
    batches, kept = _batches(train, size), smooth.kept_means(inputs)
    trust = torch.ones(len(y))

    def loss(seeds: Tensor) -> Tensor:
        nodes = seeds if meta is None else torch.cat([seeds, meta])
        logits, pseudo = network(inputs, kept, nodes)
        labels = y[nodes].to(device)
        if meta is None:
            theta = balance(torch.ones_like(logits), labels, 2)
            return _weighted(logits, labels, theta) + _weighted(pseudo, labels, theta)
        index = torch.arange(len(seeds), device=device)
        main = reweighter(logits, labels, index, meta, nodes.to(device), len(seeds))
        assert reweighter.weights is not None
        benign = y[seeds] == 0
        if len(theta := reweighter.weights.cpu()[benign]):
            trust[seeds[benign]] = theta / theta.max().clamp(min=1e-30)
        return main + _weighted(pseudo[index], labels[index], reweighter.weights)

    best, best_ap, best_round = smooth, -1.0, 0
    with progress(desc="network", total=_MAX_ROUNDS, unit="round") as bar:
        for number in range(_MAX_ROUNDS):
            for seeds in itertools.islice(batches, steps):
                optimizer.zero_grad()
                loss(seeds).backward()
                optimizer.step()
                average.update_parameters(network)
            if number < _SELECT_EVERY or number % _SELECT_EVERY == 0:
                kept = smooth.kept_means(inputs)
            ap = average_precision(y[val], smooth.logits(inputs, kept, val))
            if ap > best_ap:
                best, best_ap, best_round = copy.deepcopy(smooth), ap, number
            bar.set_postfix_str(f"validation AP {best_ap:.3f}", refresh=False)
            bar.update()
            if number - best_round >= _PATIENCE:
                break
    return best.cpu(), trust


def _batches(nodes: Tensor, size: int) -> Iterator[Tensor]:
    while True:
        yield from nodes[torch.randperm(len(nodes))].tensor_split(len(nodes) // size)


def _weighted(logits: Tensor, y: Tensor, theta: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, y.float(), theta, reduction="sum")


def _recent_mean(mean: Tensor, new: Tensor, count: Tensor | int) -> Tensor:
    """An exponential average that forgets its start quickly."""
    return mean.lerp(new, (2 / (torch.as_tensor(count) + 2)).clamp(min=0.02))
