"""Classifying transfers: the labels are on the edges.

The graph is synthetic. A few accounts are mules, which their features only hint
at. A transfer is a fraud if it is large and goes to a mule, and mules receive more
large transfers than others do, so a score needs the receiver's other edges.
"""

import torch
from torch import Tensor
from torch.nn import Linear, ReLU, Sequential
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv

from torch_bls import (
    MetaReweighter,
    inspect_selection,
    metrics,
    select_meta_set,
    wrap_convs,
)
from torch_bls.data import stratified_split


def make_transfers(accounts: int = 2000, transfers: int = 16_000) -> Data:
    is_mule = torch.rand(accounts) < 0.08
    edge_index = torch.randint(accounts, (2, transfers))
    to_mule = is_mule[edge_index[1]]
    log_amount = torch.randn(transfers) + 1.0 * to_mule
    return Data(
        x=torch.randn(accounts, 8) + 0.4 * is_mule[:, None],
        edge_index=edge_index,
        edge_attr=log_amount[:, None],
        edge_label=(to_mule & (log_amount > 0.5)).long(),
    )


class TransferNet(torch.nn.Module):
    def __init__(self, in_channels: int, width: int = 32) -> None:
        super().__init__()
        self.embed = Linear(in_channels, width)
        self.conv = GINEConv(Linear(width, width), edge_dim=1)
        self.head = Sequential(Linear(2 * width + 1, width), ReLU(), Linear(width, 1))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        """One logit for each transfer."""
        h = self.conv(self.embed(x), edge_index, edge_attr).relu()
        sender, receiver = h[edge_index]
        return self.head(torch.cat([sender, receiver, edge_attr], dim=1)).flatten()


def main() -> None:
    torch.manual_seed(0)
    data = make_transfers()
    inputs, y = (data.x, data.edge_index, data.edge_attr), data.edge_label
    train, _, test = stratified_split(y)

    model = wrap_convs(TransferNet(data.num_features))
    # Row i of the logits and of y is the edge in column i of label_index.
    meta = select_meta_set(data.edge_index, y, train, label_index=data.edge_index)
    reweighter = MetaReweighter(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        logits = model(*inputs)
        reweighter(logits, y, train, meta, label_index=data.edge_index).backward()
        optimizer.step()

    with torch.no_grad():
        score = model.eval()(*inputs)
    print(inspect_selection(model, *inputs))
    for name, values in (("amount alone", data.edge_attr[:, 0]), ("model", score)):
        print(f"{name}: test AP {metrics.average_precision(y[test], values[test]):.3f}")


if __name__ == "__main__":
    main()
