"""A three-relation BLSNet on YelpChi, beside an MLP and the same network without BLS.

Reads yelpchi21.npz (x, y, edge_index_<relation>) from the folder TORCH_BLS_DATA
where that is set, and otherwise downloads the published graph.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import MLP
from tqdm import trange

from torch_bls import BLSNet, MetaReweighter, metrics, select_meta_set
from torch_bls.data import YelpChi, stratified_split


def load() -> tuple[str, Data]:
    if "TORCH_BLS_DATA" not in os.environ:
        return "YelpChi", YelpChi("data/YelpChi")[0]
    arrays = np.load(Path(os.environ["TORCH_BLS_DATA"], "yelpchi21.npz"))
    edges = [torch.from_numpy(arrays[f"edge_index_{r}"]) for r in YelpChi.relations]
    return "YelpChi-21", Data(
        x=torch.from_numpy(arrays["x"]),
        y=torch.from_numpy(arrays["y"]).long(),
        edge_index=torch.cat(edges, dim=1),
        edge_type=torch.repeat_interleave(torch.tensor([e.size(1) for e in edges])),
    )


def run(name: str, data: Data, epochs: int, seed: int) -> str:
    torch.manual_seed(seed)
    y = data.y
    train, val, test = stratified_split(y, seed=seed)
    x = (data.x - data.x[train].mean(dim=0)) / data.x[train].std(dim=0).clamp(min=1e-6)
    if name == "MLP":
        model, inputs = MLP([x.size(1), 64, 64, 2], norm=None), (x,)
    else:
        model = BLSNet(x.size(1), num_relations=3, rho=0.5 if name == "BLS" else 1)
        inputs = x, data.edge_index, data.edge_type
    optimizer = torch.optim.Adam(model.to(x.device).parameters(), lr=0.01)
    if name == "BLS":
        meta = select_meta_set(data.edge_index, y, train)
        reweighter = MetaReweighter(model, head=model.head)

    best_ap, start = -1.0, time.perf_counter()
    for _ in trange(epochs, desc=name):
        optimizer.zero_grad()
        logits = model(*inputs)
        if name == "BLS":
            loss = reweighter(logits, y, train, meta)
        else:
            loss = F.cross_entropy(logits[train], y[train], 1 / y[train].bincount())
        loss.backward()
        optimizer.step()
        score = logits.detach().softmax(dim=1)[:, 1]
        if (ap := metrics.average_precision(y[val], score[val])) > best_ap:
            best_ap, best = ap, score

    threshold = metrics.best_threshold(y[val], best[val])
    return (
        f"{name:<12} test AUC {metrics.auc(y[test], best[test]):.3f}   "
        f"AP {metrics.average_precision(y[test], best[test]):.3f}   "
        f"G-Mean {metrics.g_mean(y[test], best[test], threshold):.3f}   "
        f"{time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    title, data = load()
    data = data.to("cuda" if torch.cuda.is_available() else "cpu")
    for seed in args.seeds:
        rows = [
            run(name, data, args.epochs, seed) for name in ("MLP", "without BLS", "BLS")
        ]
        print(f"\n{title}, split {seed}, at the best validation epoch", *rows, sep="\n")
