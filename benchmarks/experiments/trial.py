"""One training run of the evaluation protocol."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from torch_bls import MetaReweighter, metrics, select_meta_set
from torch_bls.data import hide_frauds, neighbor_loader, stratified_split
from torch_bls.nn.rho import RhoArgument
from torch_bls.nn.wrap import find_layers

from ..graphs import load
from .losses import Loss, make_loss
from .models import make_model

LEARNING_RATE, VALIDATE_EVERY = 0.01, 5
BATCH_EPOCHS, BATCHES, FANOUTS = 20, 16, [25, 10]
FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Trial:
    graph: str
    seed: int
    model: str
    loss: str = "balanced"  # one of those in losses.py, or "cleanlab"
    rho: RhoArgument = 1.0
    random: bool = False  # whether the neighbours are drawn instead of selected
    hidden: float = 0.0
    by_kind: bool = False  # whether the hidden frauds resemble each other
    verified: bool = False
    batches: bool = False
    large: bool = False


def run(trial: Trial, part: str = "test") -> dict[str, Any]:
    """Scores in percent on ``part``, at the best validation epoch and at the last."""
    data = prepare(trial)
    if trial.loss == "cleanlab":
        return {"suspects": _found(data, _cleanlab_scores(trial, data))}
    best, last, loss, rhos = fit(trial, data)

    val, held_out = data.val_mask, data[f"{part}_mask"]
    truth, threshold = (
        data.y_true[held_out],
        metrics.best_threshold(data.y[val], best[val]),
    )
    result = {
        "val_ap": 100 * metrics.average_precision(data.y[val], best[val]),
        "auc": 100 * metrics.auc(truth, best[held_out]),
        "ap": 100 * metrics.average_precision(truth, best[held_out]),
        "g_mean": 100 * metrics.g_mean(truth, best[held_out], threshold),
        "last_ap": 100 * metrics.average_precision(truth, last[held_out]),
        "rhos": rhos,
    }
    if isinstance(loss, MetaReweighter) and trial.hidden:
        ids, score = loss.suspects()
        result["suspects"] = _found(
            data, torch.zeros_like(best).index_put_((ids,), score)
        )
    return result


def prepare(trial: Trial) -> Data:
    """The graph with this trial's split, labels and meta set."""
    torch.manual_seed(trial.seed)
    graph, edges = load(trial.graph), _edges(trial.graph)
    train, val, test = stratified_split(graph.y, seed=trial.seed)
    x = (graph.x - graph.x[train].mean(0)) / graph.x[train].std(0).clamp(min=1e-6)
    y = hide_frauds(graph.y, train | val, trial.hidden, trial.seed)
    if trial.by_kind:  # Those are missed that lie at one end of a random direction.
        frauds, position = (train | val) & (graph.y == 1), x @ torch.randn(x.size(1))
        missed = frauds & (position < position[frauds].quantile(trial.hidden))
        y = graph.y.masked_fill(missed, 0)
    if trial.verified:
        meta = _draw_verified(graph.y, train)
        y[meta] = graph.y[meta]
    else:
        meta = select_meta_set(edges["edge_index"], y, train)
    if trial.loss == "oracle":
        train = train & (y == graph.y)
    masks = {"train_mask": train, "val_mask": val, "test_mask": test}
    return Data(x, y=y, y_true=graph.y, meta=meta, **edges, **masks)


@functools.cache
def _edges(graph: str) -> dict[str, Tensor]:
    """Narrow types are quicker to check for edits, which each layer does."""
    data = load(graph)
    return {"edge_index": data.edge_index.int(), "edge_type": data.edge_type.byte()}


def _draw_verified(truth: Tensor, train: Tensor) -> Tensor:
    """A quarter of the training frauds, at most 200, and as many benign nodes."""
    nodes = torch.randperm(len(truth))
    nodes = nodes[train[nodes]]
    count = min(200, int(truth[nodes].sum()) // 4)
    return torch.cat([nodes[truth[nodes] == label][:count] for label in (0, 1)])


class Fit(NamedTuple):
    best: Tensor  # every node's fraud logit at the best validation epoch
    last: Tensor
    loss: Loss
    rhos: list[list[float]]  # of each layer, in each step


def fit(trial: Trial, data: Data) -> Fit:
    width, steps = (64, 150) if trial.large else (32, 100)
    model = make_model(trial.model, data, width, trial.rho, trial.random)
    loss = make_loss(trial.loss, model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    if trial.batches:
        size = -(-int(data.train_mask.sum()) // BATCHES)
        fanouts = FANOUTS[: 1 if trial.model.endswith("_M1") else 2]
        loader = neighbor_loader(data, fanouts, data.train_mask, size, True, data.meta)
        rounds = [loader] * BATCH_EPOCHS
    else:
        rounds = [[_whole_batch(data)] * VALIDATE_EVERY] * (steps // VALIDATE_EVERY)

    best_ap, val = -1.0, data.val_mask
    layers, rhos = find_layers(model).values(), []
    for batches in rounds:
        for batch in batches:
            rhos.append([layer.rho for layer in layers])
            optimizer.zero_grad()
            sizes = batch.num_sampled_nodes, batch.num_sampled_edges
            logits = model(batch.x, batch.edge_index, batch.edge_type, *sizes)
            loss(
                logits,
                batch.y,
                batch.train_mask,
                data.meta,
                batch.n_id,
                batch.batch_size,
            ).backward()
            optimizer.step()
        with torch.no_grad():
            last = model(data.x, data.edge_index, data.edge_type).diff().flatten()
        if (ap := metrics.average_precision(data.y[val], last[val])) > best_ap:
            best_ap, best = ap, last
    return Fit(best, last, loss, rhos)


def _whole_batch(data: Data) -> Data:
    """A full batch, ordered so that a last layer computes only the training nodes."""
    [batch] = neighbor_loader(data, [-1] * 4, data.train_mask, data.num_nodes)
    batch.edge_index = batch.edge_index.int()
    return batch


def _found(data: Data, score: Tensor) -> float:
    """The AP at finding the flipped labels among the benign-labelled training nodes."""
    nodes = data.train_mask & (data.y == 0)
    return 100 * metrics.average_precision(data.y_true[nodes], score[nodes])


def _cleanlab_scores(trial: Trial, data: Data) -> Tensor:
    """Cleanlab's ranking, from folds that each stop at their best validation epoch."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.model_selection import StratifiedKFold

    train = data.train_mask.nonzero().flatten()
    logit = torch.zeros(data.num_nodes)
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=trial.seed)
    for _, left_out in folds.split(train, data.y[train]):
        mask = data.train_mask.index_fill(0, train[left_out], False)
        fold = Data(**data.to_dict() | {"train_mask": mask})
        best = fit(dataclasses.replace(trial, loss="balanced"), fold).best
        logit[train[left_out]] = best[train[left_out]]
    probability = torch.stack([-logit, logit], dim=1)[train].double().sigmoid()
    quality = get_label_quality_scores(data.y[train].numpy(), probability.numpy())
    return logit.double().index_put_((train,), 1 - torch.from_numpy(quality))
