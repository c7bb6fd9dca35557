"""BLS on a heterogeneous graph in which only the accounts have labels.

The graph is synthetic. A fraud uses a few of its ring's devices and hides among
ordinary ones. Selection compares pseudo labels, so it can only be as good as the
features behind them: the table has a case where they tell a lot, and one where
they tell little.
"""

import statistics

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import GAT, GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from torch_bls import MetaReweighter, metrics, select_meta_set, wrap_convs
from torch_bls.data import stratified_split


def make_graph(seed: int, shift: float = 0.8, in_ring: float = 0.2) -> HeteroData:
    torch.manual_seed(seed)
    accounts, devices = 3000, 600
    y = (torch.rand(accounts) < 0.15).long()
    account = torch.arange(accounts).repeat_interleave(8)
    ring = (y[account] == 1) & (torch.rand(len(account)) < in_ring)
    device = torch.randint(devices, account.shape)
    device[ring] %= devices // 10

    data = HeteroData()
    data["account"].x = torch.randn(accounts, 8) + shift * y[:, None]
    data["account"].y = y
    data["device"].x = torch.randn(devices, 4)
    data["device"].x[: devices // 10] += 1
    data["account", "uses", "device"].edge_index = torch.stack([account, device])
    return ToUndirected()(data)


def run(data: HeteroData, conv: str, rho: float | str, seed: int) -> float:
    """The test AP at the best validation epoch."""
    torch.manual_seed(seed)
    y = data["account"].y
    train, val, test = stratified_split(y, seed=seed)
    if conv == "GAT":
        model = GAT((-1, -1), 32, num_layers=2, out_channels=2, add_self_loops=False)
    else:
        model = GraphSAGE((-1, -1), 32, num_layers=2, out_channels=2)
    model = wrap_convs(to_hetero(model, data.metadata()), rho).to(y.device)
    meta = select_meta_set(data.edge_index_dict, y, train, node_type="account")
    reweighter = MetaReweighter(model, node_type="account")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    scores: list[Tensor] = []
    for epoch in range(1, 101):
        optimizer.zero_grad()
        logits = model(data.x_dict, data.edge_index_dict)["account"]
        reweighter(logits, y, train, meta).backward()
        optimizer.step()
        if epoch % 10 == 0:
            scores.append(logits.detach().softmax(dim=1)[:, 1])
    best = max(scores, key=lambda score: metrics.average_precision(y[val], score[val]))
    return metrics.average_precision(y[test], best[test])


if __name__ == "__main__":
    print('Test AP over five graphs, with all neighbours, the top half and rho="auto"')
    for features, options in [("telling", (0.8, 0.2)), ("weak", (0.3, 0.5))]:
        graphs = [make_graph(seed, *options) for seed in range(5)]
        for conv in ("GAT", "SAGE"):
            row = f"{features + ' features':<18}{conv:<6}"
            for rho in (1.0, 0.5, "auto"):
                aps = [run(data, conv, rho, seed) for seed, data in enumerate(graphs)]
                row += f"{statistics.mean(aps):8.3f} ± {statistics.stdev(aps):.3f}"
            print(row, flush=True)
