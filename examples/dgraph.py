"""The experiments of the DGraph paper, with and without BLS.

Give --root a folder whose raw/ holds DGraphFin.zip. Without it, this runs on a small
synthetic file of that format, whose scores say nothing about the real graph.
"""

import argparse
import functools
import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GCNConv, RGCNConv, SAGEConv, TransformerConv
from torch_geometric.utils import scatter
from tqdm import trange

from torch_bls import BLSConv, MetaReweighter, metrics, select_meta_set
from torch_bls.data import DGraph, neighbor_loader, observe, write_synthetic_dgraph
from torch_bls.data import transforms as T

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# For each model, its layer, and the edge attribute that the layer reads.
MODELS = {
    "MLP": (Linear, None),
    "GCN": (GCNConv, None),
    "SAGE": (SAGEConv, None),
    "TGAT-like": (functools.partial(TransformerConv, edge_dim=9), "edge_attr"),
    "RGCN": (functools.partial(RGCNConv, num_relations=4), "edge_type"),
}
TRICKS = {
    "A: flags, -1": T.FlagMissing(fill=-1),
    "B: flags, 0": T.FlagMissing(fill=0),
    "C: flags, imputed": T.ImputeMissing(),
}
# For each experiment, its rows: a model, whether it has BLS, a name and a transform.
EXPERIMENTS = {
    "models": [(model, bls, "", None) for model in MODELS for bls in (False, True)],
    "missing": [
        (model, False, name, transform)
        for model in ("MLP", "GCN")
        for name, transform in {"": None, **TRICKS}.items()
    ],
    "background": [
        ("GCN", False, "", None),
        *[
            ("GCN", False, f"{share:.0%} removed", T.RemoveBackground(share))
            for share in (0.25, 0.5, 0.75, 1)
        ],
        ("GCN", False, "background flag", T.FlagBackground()),
        ("RGCN", False, "", None),
    ],
}


class Net(torch.nn.Module):
    def __init__(
        self, name: str, in_channels: int, width: int, rho: float | str
    ) -> None:
        super().__init__()
        layer, self.edge_key = MODELS[name]
        layers = [layer(in_channels, width), layer(width, width)]
        # At rho=1, a BLSConv computes exactly what the bare conv does, only faster.
        self.layers = torch.nn.ModuleList(
            layers if name == "MLP" else [BLSConv(conv, rho) for conv in layers]
        )
        self.head = Linear(width, 2)

    def forward(self, data: Data) -> Tensor:
        x = data.x
        extra = {self.edge_key: data[self.edge_key]} if self.edge_key else {}
        for layer in self.layers:
            is_conv = isinstance(layer, BLSConv)
            x = (layer(x, data.edge_index, **extra) if is_conv else layer(x)).relu()
        return self.head(x)


def width_of(name: str, in_channels: int, hidden: int) -> int:
    """As the paper does for RGCN, holds the per-edge models to the size of GCN."""

    def size(model: str, width: int) -> int:
        layer = MODELS[model][0]
        layers = layer(in_channels, width), layer(width, width)
        return sum(p.numel() for conv in layers for p in conv.parameters())

    if MODELS[name][1] is None:
        return hidden
    limit = size("GCN", hidden)
    return next((w for w in range(hidden, 1, -1) if size(name, w) <= limit), 1)


def prepare(data: Data, name: str, transform: Callable[[Data], Data] | None) -> Data:
    data = data if transform is None else transform(data)
    data = T.AddReverseEdges(flag=name == "TGAT-like")(data)
    if name == "RGCN":
        data = T.BackgroundRelations()(data)
    std, mean = torch.std_mean(data.x[data.train_mask], dim=0)
    data.x = (data.x - mean) / std.where(std > 0, 1)
    return data if name == "TGAT-like" else data.to(DEVICE)


def timed_loader(data: Data, nodes: Tensor, **options: object) -> NodeLoader:
    """Batches in which a node sees the graph as it stood at its first edge."""
    arrival = scatter(data.edge_time, data.edge_index[1], 0, data.num_nodes, "min")
    return neighbor_loader(
        data,
        [10, 10],
        nodes,
        input_time=arrival[nodes],
        time_attr="edge_time",
        temporal_strategy="last",
        # Ages are taken within each batch, or they would tell of later edges.
        transform=T.EncodeEdgeTime(channels=8).fit(data),
        **options,
    )


class Trainer:
    """Both ways to train yield the nodes' scores after each epoch."""

    def __init__(self, model: Net, data: Data, bls: bool) -> None:
        self.model, self.data, self.meta = model, data, None
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        self.balance = 1 / data.y[data.train_mask].bincount().to(DEVICE)
        if bls:
            self.meta = select_meta_set(data.edge_index, data.y, data.train_mask)
            self.reweighter = MetaReweighter(model, head=model.head)

    def step(self, graph: Data) -> Tensor:
        self.optimizer.zero_grad()
        logits, y, mask = self.model(graph), graph.y, graph.train_mask
        n_id, size = graph.get("n_id"), graph.get("batch_size")
        if self.meta is None:
            rows = mask[:size].nonzero().squeeze(1)
            loss = F.cross_entropy(logits[rows], y[rows], self.balance)
        else:
            loss = self.reweighter(logits, y, mask, self.meta, n_id, size)
        loss.backward()
        self.optimizer.step()
        return logits.detach()

    def full_batches(self) -> Iterator[Tensor]:
        while True:
            yield self.step(self.data).diff()[:, 0]

    def timed_batches(self) -> Iterator[Tensor]:
        data, held_out = self.data, self.data.val_mask | self.data.test_mask
        training = timed_loader(data, data.train_mask, shuffle=True, meta=self.meta)
        scoring = timed_loader(data, held_out)
        while True:
            self.model.train()
            for batch in training:
                self.step(batch.to(DEVICE))
            self.model.eval()
            score = torch.zeros(data.num_nodes)
            for batch in scoring:
                nodes = batch.n_id[: batch.batch_size]
                with torch.no_grad():
                    logits = self.model(batch.to(DEVICE))
                score[nodes] = logits[: len(nodes)].diff()[:, 0].cpu()
            yield score


def train(
    data: Data, name: str, bls: bool, seed: int, args: argparse.Namespace
) -> list[float]:
    """AUC and AP on validation and test nodes, at the best validation epoch."""
    y, val = data.y, data.val_mask
    gc.collect()  # PyG's loaders refer to themselves, and keep the last run's graph.
    width = width_of(name, data.num_features, args.hidden)
    torch.manual_seed(seed)
    rho = "auto" if args.rho is None else args.rho
    model = Net(name, data.num_features, width, rho if bls else 1).to(DEVICE)
    trainer = Trainer(model, data, bls)
    scores, epochs = trainer.full_batches(), args.epochs
    if name == "TGAT-like":  # An epoch of mini-batches takes many steps.
        scores, epochs = trainer.timed_batches(), math.ceil(epochs / 10)

    best_auc = -1.0
    for _ in trange(epochs, desc=name, leave=False, disable=None):
        score = next(scores)
        if (auc := metrics.auc(y[val], score[val])) > best_auc:
            best_auc, best = auc, score
    return [
        metric(y[nodes], best[nodes])
        for nodes in (val, data.test_mask)
        for metric in (metrics.auc, metrics.average_precision)
    ]


def main(root: str, args: argparse.Namespace) -> None:
    dataset = DGraph(root)
    data, title = dataset[0], "Synthetic" if dataset.is_synthetic else "DGraph-Fin"
    title += f" graph of {data.num_nodes:,} nodes and {data.num_edges:,} edges"
    print(title)
    if "observations" in args.experiments:
        print(f"\n{observe(data, args.figure, title=title)}")

    @functools.cache  # The experiments share their baselines.
    def run(name: str, bls: bool, transform: Callable[[Data], Data] | None) -> str:
        graph, start = prepare(data, name, transform), time.perf_counter()
        runs = torch.tensor([train(graph, name, bls, s, args) for s in args.seeds])
        seconds = (time.perf_counter() - start) / len(runs)
        cells = [
            f"{v.mean():.3f}" + (f" ± {v.std():.3f}" if len(v) > 1 else "")
            for v in runs.t()
        ]
        return "".join(f"{cell:>15}" for cell in [*cells, f"{seconds:.1f}"])

    columns = "val AUC", "val AP", "test AUC", "test AP", "seconds"
    for experiment in filter(EXPERIMENTS.get, args.experiments):
        print(f"\n{experiment:<24}" + "".join(f"{text:>15}" for text in columns))
        for name, bls, setting, transform in EXPERIMENTS[experiment]:
            if name in args.models:
                label = f"{name}{' + BLS' if bls else ''} {setting}"
                print(f"{label:<24}{run(name, bls, transform)}", flush=True)


if __name__ == "__main__":
    names = ["observations", *EXPERIMENTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root")
    parser.add_argument("--num-nodes", type=int, default=30_000, help="if synthetic")
    parser.add_argument(
        "--epochs",
        type=int,
        help="by default 200, or 30 without --root; a tenth of it for TGAT-like",
    )
    parser.add_argument("--experiments", nargs="+", choices=names, default=names)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument(
        "--rho", type=float, help="by default each layer learns its own"
    )
    parser.add_argument("--figure", help="an image file for the observations")
    args = parser.parse_args()
    if args.epochs is None:
        args.epochs = 200 if args.root else 30
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.root:
        main(args.root, args)
    elif args.num_nodes < 2000:
        parser.error("--num-nodes must be at least 2000, for a fraud in every part")
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_synthetic_dgraph(Path(folder, "raw/DGraphFin.zip"), args.num_nodes)
            main(folder, args)
