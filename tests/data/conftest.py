import csv
import gzip

import pytest
import torch
from helpers import make_edges
from torch_geometric.data import Data


@pytest.fixture
def timed_graph(device):
    """Has loops, repeated edges, tied times, an isolated node, NaN and -1."""
    edges = make_edges(40, count=90)
    x = torch.rand(40, 1) + 0.1 * torch.rand(40, 4)
    x[torch.rand(40, 4) < 0.15] = -1
    x[torch.rand(40, 4) < 0.1] = torch.nan
    nodes = torch.randperm(40)
    return Data(
        x=x,
        edge_index=edges,
        edge_type=torch.randint(3, edges.shape[1:]),
        edge_time=torch.randint(60, edges.shape[1:]) + 1_600_000_000,
        y=torch.where(nodes < 26, (nodes % 3 == 0).long(), -1),
        train_mask=nodes < 20,
        background_mask=nodes >= 28,
    ).to(device)


@pytest.fixture
def eth_phishing(real_data):
    def read(name):
        with gzip.open(real_data / f"tables/eth_phishing/{name}.csv.gz", "rt") as file:
            return list(csv.reader(file))[1:]

    nodes, edges = read("nodes"), read("edges")
    ids = {row[0]: number for number, row in enumerate(nodes)}
    y = torch.tensor([int(row[-1] or -1) for row in nodes])
    return Data(
        edge_index=torch.tensor([[ids[row[end]] for row in edges] for end in (0, 1)]),
        edge_time=torch.tensor([int(row[3]) for row in edges]),
        y=y,
        background_mask=y < 0,  # No label of this file is held out.
        num_nodes=len(y),
    )
