"""Training the network under Eq. 7, until validation stops improving."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel
from tqdm import tqdm

from ...meta import MetaReweighter
from ...meta.losses import balance, cross_entropy
from ...metrics import average_precision
from ..features.inputs import Inputs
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
    """``meta`` indexes ``train``. Without a meta set, the loss is class-balanced.

    Returns:
        The running average of the network at its best round, on the CPU, and the
        trust in each training label: below 1 where the reweighter doubts a benign one.
    """
    nodes = torch.cat([train, val])
    rows, labels = inputs.rows(nodes), y[nodes]
    # From here on, a node is known by its place in ``nodes``.
    train, val = torch.arange(len(nodes)).split([len(train), len(val)])
    sample = torch.randperm(len(train))[:_MAX_SAMPLE]
    network = Network.for_rows(rows.take(sample), rho).to(device)
    average = AveragedModel(network, avg_fn=_recent_mean).eval()
    smooth = average.module
    assert isinstance(smooth, Network)
    optimizer = torch.optim.AdamW(
        network.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True
    )
    rule: dict[str, Any] = {"rule": _balanced} if meta is None else {}
    reweighter = MetaReweighter(network, head=network.head, **rule)
    size, steps = batch_plan(len(train))
    batches, trust = _batches(train, size), torch.ones(len(train))

    def select() -> Tensor:
        return smooth.selected_means(inputs, smooth.pseudo_labels(inputs, nodes), nodes)

    def loss(seeds: Tensor) -> Tensor:
        batch = seeds if meta is None else torch.cat([seeds, meta])
        logits, pseudo = network(rows.take(batch), selected[batch])
        target = labels[batch].to(device)
        index = torch.arange(len(seeds), device=device)
        main = reweighter(logits, target, index, meta, batch.to(device), len(seeds))
        theta = reweighter.weights
        assert theta is not None
        benign = labels[seeds] == 0
        if len(weight := theta.cpu()[benign]):
            trust[seeds[benign]] = weight / weight.max().clamp(min=1e-30)
        # The reweighter supervises only BLSConv's pseudo classifiers by itself.
        return main + theta @ cross_entropy(pseudo[index, None], target[index])

    selected, held_out = select(), rows.take(val)
    best, best_ap, best_round = smooth, -1.0, 0
    with progress(desc="network", total=_MAX_ROUNDS, unit="round") as bar:
        for number in range(_MAX_ROUNDS):
            for seeds in itertools.islice(batches, steps):
                optimizer.zero_grad()
                loss(seeds).backward()
                optimizer.step()
                average.update_parameters(network)
            if number < _SELECT_EVERY or number % _SELECT_EVERY == 0:
                selected = select()
            ap = average_precision(labels[val], smooth.logits(held_out, selected[val]))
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


def _balanced(_: Tensor, y: Tensor) -> Tensor:
    return balance(torch.ones_like(y, dtype=torch.float32), y, 2)


def _recent_mean(mean: Tensor, new: Tensor, count: Tensor | int) -> Tensor:
    """An exponential average that forgets its start quickly."""
    return mean.lerp(new, (2 / (torch.as_tensor(count) + 2)).clamp(min=0.02))
