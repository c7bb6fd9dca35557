"""What MetaReweighter adds to a training step of BLSNet.

The loss is timed by itself, forward and backward on the same logits, because a
few percent would drown in the noise of two whole steps.
"""

import statistics

import torch
import torch.nn.functional as F

from torch_bls import BLSNet, MetaReweighter, pseudo_loss, select_meta_set
from torch_bls.data import stratified_split

from .shapes import GRAPHS, TITLES, parser
from .tables import print_header, print_row
from .timing import time_once


def measure(graph: str, conv: str, device: str) -> None:
    scale = 1 / 8 if graph == "dgraph" else 1
    edge_index, num_nodes = GRAPHS[graph](scale)
    torch.manual_seed(0)
    edge_index, x = edge_index.to(device), torch.randn(num_nodes, 32, device=device)
    y = (x[:, 0] + torch.randn_like(x[:, 0]) > 1.5).long()
    train = stratified_split(y)[0]
    index, class_weight = train.nonzero().squeeze(1), 1 / y[train].bincount()
    meta = select_meta_set(edge_index, y, train)
    model = BLSNet(32, conv=conv, rho=0.5).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    rules = {rule: MetaReweighter(model, rule=rule) for rule in ("suspicion", "paper")}

    def loss_of(name: str, logits: torch.Tensor) -> torch.Tensor:
        if name in rules:
            return rules[name](logits, y, train, meta)
        loss = F.cross_entropy(logits[index], y[index], class_weight)
        return loss + pseudo_loss(model, y, train)

    def step() -> None:
        optimizer.zero_grad()
        loss_of("plain", model(x, edge_index)).backward()
        optimizer.step()

    def time_loss(name: str) -> float:
        logits = model(x, edge_index).detach().requires_grad_()
        return time_once(lambda: loss_of(name, logits).backward())

    logits = model(x, edge_index)
    for _ in range(25):  # past the default rule's warm-up
        loss_of("suspicion", logits)
    step()
    rounds = [[time_once(step), *map(time_loss, ["plain", *rules])] for _ in range(9)]
    whole, plain, *losses = map(statistics.median, zip(*rounds, strict=True))
    added = [f"{loss - plain:.1f} ({(loss - plain) / whole:.1%})" for loss in losses]
    print_row(TITLES[graph] + ("" if scale == 1 else ", 1/8"), conv, whole, *added)


if __name__ == "__main__":
    args = parser(__doc__, ["yelpchi", "amazon", "dgraph", "small"]).parse_args()
    print_header(
        args.device, ["graph", "conv", "step", "default rule adds", "paper's adds"]
    )
    for graph in args.graphs:
        for conv in ("sage", "gat"):
            measure(graph, conv, args.device)
