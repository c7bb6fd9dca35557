"""A plain GCN and its BLS twin on a synthetic fraud graph. Needs no download."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from tqdm import trange

from torch_bls import MetaReweighter, metrics, select_meta_set, wrap_convs
from torch_bls.data import synthetic_fraud_graph


class GCN(torch.nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.conv1 = GCNConv(in_channels, 64)
        self.conv2 = GCNConv(64, 64)
        self.head = torch.nn.Linear(64, 2)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.conv1(x, edge_index).relu()
        return self.head(self.conv2(x, edge_index).relu())


def train(name: str, data: Data, bls: bool) -> str:
    torch.manual_seed(0)
    model = GCN(data.num_features).to(data.x.device)
    y, mask = data.y, data.train_mask
    if bls:
        wrap_convs(model)
        meta = select_meta_set(data.edge_index, y, mask)
        reweighter = MetaReweighter(model, head=model.head)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    class_weight = 1 / y[mask].bincount()

    best, best_score, start = -1.0, None, time.perf_counter()
    for epoch in trange(1, 101, desc=name):
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)
        if bls:
            loss = reweighter(logits, y, mask, meta)
        else:
            loss = F.cross_entropy(logits[mask], y[mask], class_weight)
        loss.backward()
        optimizer.step()
        if epoch % 5 == 0:  # Keep the scores of the best validation epoch.
            score = logits.detach().softmax(dim=1)[:, 1]
            ap = metrics.average_precision(y[data.val_mask], score[data.val_mask])
            if ap > best:
                best, best_score = ap, score

    test = y[data.test_mask], best_score[data.test_mask]
    last = metrics.average_precision(y[data.test_mask], score[data.test_mask])
    return (
        f"{name:<10} AUC {metrics.auc(*test):.3f}   "
        f"AP {metrics.average_precision(*test):.3f}   "
        f"AP at the last epoch {last:.3f}   "
        f"{time.perf_counter() - start:.1f} s"
    )


if __name__ == "__main__":
    data = synthetic_fraud_graph().to("cuda" if torch.cuda.is_available() else "cpu")
    results = [train("GCN", data, bls=False), train("GCN + BLS", data, bls=True)]
    print("\nTest scores on a synthetic graph, with 30% of the frauds labelled benign:")
    print(*results, sep="\n")
