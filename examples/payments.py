"""Scoring card payments as they happen, from the past of the card and the terminal.

Transactions, cards and terminals are nodes, and the transactions have the times and
the labels. Each one is scored from what was known at its time: earlier transactions,
and those of their labels that had arrived. Training, validation and test follow each
other in time.

The payments are synthetic, unless --table names a CSV or Parquet file with the columns
of the Fraud Detection Handbook's simulated data. Change `read_table` for your own.
"""

import argparse
import copy
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, ModuleDict, ReLU, Sequential
from torch_geometric.data import HeteroData
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import SAGEConv

from torch_bls import BLSConv, MetaReweighter, metrics, select_meta_set
from torch_bls.data import neighbor_loader

DAY = 24 * 60 * 60
# The reweighter balances the classes. Less weight on the frauds than that gives fewer
# false alarms at the top of the ranking.
FRAUD_WEIGHT = 0.05
PARTIES = "card", "terminal"
# A transaction reaches its card and terminal, and they their latest transactions.
FANOUTS = {(party, "of", "transaction"): [1, 0] for party in PARTIES} | {
    ("transaction", "by", party): [0, 20] for party in PARTIES
}


class Payments(NamedTuple):
    """A row for each transaction. Times are seconds, and ids are any integers."""

    time: Tensor
    card: Tensor
    terminal: Tensor
    amount: Tensor
    is_fraud: Tensor


def read_table(path: str) -> Payments:
    import polars as pl

    table = (
        pl.read_parquet(path)
        if path.endswith(".parquet")
        else pl.read_csv(path, try_parse_dates=True)
    )
    columns = table.select(
        pl.col("TX_DATETIME").dt.epoch("s"),
        pl.col("CUSTOMER_ID", "TERMINAL_ID").rank("dense").cast(pl.Int64),
        pl.col("TX_AMOUNT", "TX_FRAUD"),
    )
    return Payments(*(torch.tensor(column.to_numpy()) for column in columns))


def synthetic_payments(count: int, days: int = 100) -> Payments:
    """Some terminals are taken over for four weeks, and some cards stolen for two."""
    cards, terminals = count // (2 * days) + 1, count // days + 1
    time = torch.randint(days * DAY, (count,))
    card, terminal = (torch.randint(size, (count,)) for size in (cards, terminals))

    def is_affected(party: Tensor, size: int, share: float, length: int) -> Tensor:
        start = torch.randint(-length * DAY, days * DAY, (size,))[party]
        is_chosen = (torch.rand(size) < share)[party]
        return is_chosen & (start <= time) & (time < start + length * DAY)

    is_stolen = is_affected(card, cards, 0.2, 14) & (torch.rand(count) < 0.3)
    usual = 3.5 + 0.6 * torch.randn(cards)
    amount = (usual[card] + 0.4 * torch.randn(count) + 1.6 * is_stolen).exp()
    is_fraud = is_stolen | is_affected(terminal, terminals, 0.05, 28)
    return Payments(time, card, terminal, amount, is_fraud)


def make_graph(payments: Payments) -> HeteroData:
    data, rows = HeteroData(), torch.arange(len(payments.time))
    data["transaction"].x = payments.amount.float().log1p()[:, None]
    data["transaction"].y = payments.is_fraud.long()
    data["transaction"].time = payments.time
    for party in PARTIES:
        ids, index = getattr(payments, party).unique(return_inverse=True)
        data[party].num_nodes = len(ids)
        data[party, "of", "transaction"].edge_index = torch.stack([index, rows])
        data["transaction", "by", party].edge_index = torch.stack([rows, index])
    return data


def split_by_time(time: Tensor, delay: float) -> list[Tensor]:
    """Three masks. A part starts once the labels of the one before have arrived."""
    time = time - time.min()
    usable = int(time.max()) - 2 * delay
    if usable <= 0:
        raise ValueError("The payments must span more than twice the label delay")
    first, second = round(0.6 * usable), round(0.8 * usable + delay)
    is_between = (time > first + round(delay)) & (time <= second)
    return [time <= first, is_between, time > second + round(delay)]


def add_features(batch: HeteroData, delay: float) -> HeteroData:
    """Describes each transaction as it looked at the time of its seed."""
    rows = batch["transaction"]
    seed = rows.batch  # Seeds come first, so this is also the row of each one's seed.
    age = rows.time[seed] - rows.time
    is_known, amount = (age > delay) & (rows.y >= 0), rows.x[:, 0]
    columns = amount.exp() / 100, amount[seed] - amount, (age / DAY).log1p()
    rows.x = torch.stack([*columns, is_known, is_known & (rows.y > 0)], dim=1)
    for party in PARTIES:
        batch[party].x = torch.ones(batch[party].num_nodes, 1)
    return batch


def make_loader(
    data: HeteroData, seeds: Tensor, delay: float, **options: object
) -> NodeLoader:
    return neighbor_loader(
        data,
        FANOUTS,
        ("transaction", seeds),
        time_attr="time",
        temporal_strategy="last",
        transform=functools.partial(add_features, delay=delay),
        **options,
    )


class Net(torch.nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encode = Sequential(Linear(5, width), ReLU())
        self.to_party, self.to_seed = ModuleDict(), ModuleDict()
        for party in PARTIES:
            ends = "transaction", party
            self.to_party[party] = BLSConv(SAGEConv((width, 1), width), node_types=ends)
            self.to_seed[party] = BLSConv(SAGEConv(width, width), node_types=ends[::-1])
        self.head = Linear(width, 2)

    def forward(self, batch: HeteroData) -> Tensor:
        """The logits of the seeds and of the meta nodes that follow them."""
        edges, rows = batch.edge_index_dict, batch["transaction"]
        h = self.encode(rows.x)
        seeds, out = h[: rows.num_sampled_nodes[0]], []
        for party in PARTIES:
            x = self.to_party[party](
                (h, batch[party].x), edges["transaction", "by", party]
            )
            out.append(
                self.to_seed[party](
                    (x.relu(), seeds), edges[party, "of", "transaction"]
                )
            )
        return self.head(sum(out).relu())


@torch.no_grad()
def score(model: Net, loader: NodeLoader) -> Tensor:
    device = model.eval().head.weight.device
    logits = torch.cat([model(batch.to(device)) for batch in loader])
    return logits.softmax(dim=1)[:, 1].cpu()


def train(
    data: HeteroData, masks: list[Tensor], delay: float, epochs: int, batch_size: int
) -> Net:
    """The model of the best validation epoch."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    y, (train_mask, val_mask, _) = data["transaction"].y, masks
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    meta = select_meta_set(data.edge_index_dict, y, train_mask, node_type="transaction")
    reweighter = MetaReweighter(model, node_type="transaction")
    batches = make_loader(
        data, train_mask, delay, batch_size=batch_size, shuffle=True, meta=meta
    )
    validation, results = make_loader(data, val_mask, delay), []
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in batches:
            rows = batch.to(device)["transaction"]
            optimizer.zero_grad()
            loss = reweighter(
                model(batch),
                rows.y,
                rows.y >= 0,
                meta,
                n_id=rows.n_id,
                batch_size=rows.batch_size,
                weight=torch.where(rows.y > 0, FRAUD_WEIGHT, 1.0),
            )
            loss.backward()
            optimizer.step()
        ap = metrics.average_precision(y[val_mask], score(model, validation))
        results.append((ap, copy.deepcopy(model.state_dict())))
        print(f"epoch {epoch}: validation AP {ap:.3f}", flush=True)
    model.load_state_dict(max(results, key=lambda result: result[0])[1])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table")
    parser.add_argument("--count", type=int, default=100_000, help="if synthetic")
    parser.add_argument("--label-delay", type=float, default=7, help="in days")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1 or args.label_delay < 0:
        parser.error("--epochs must be at least 1, and --label-delay at least 0")

    torch.manual_seed(args.seed)
    payments = read_table(args.table) if args.table else synthetic_payments(args.count)
    print(f"{len(payments.time):,} payments, {args.table or 'synthetic'}")
    data, delay = make_graph(payments), args.label_delay * DAY
    masks = split_by_time(payments.time, delay)
    model = train(data, masks, delay, args.epochs, args.batch_size)
    y, amount = data["transaction"].y[masks[2]], payments.amount[masks[2]]
    ap = metrics.average_precision(y, score(model, make_loader(data, masks[2], delay)))
    print(f"test AP {ap:.3f}; by amount {metrics.average_precision(y, amount):.3f}")


if __name__ == "__main__":
    main()
