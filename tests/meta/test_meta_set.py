import pytest
import torch
from helpers import make_edges

from torch_bls import select_meta_set
from torch_bls.data import synthetic_fraud_graph


def brute_force(edge_index, y, mask, size):
    links = [[] for _ in y]
    for a, b in edge_index.t().tolist():
        if a != b:
            links[a].append(b)
            links[b].append(a)

    def merit(i):
        voters = [j for j in links[i] if mask[j]]
        voters = voters or [k for j in links[i] for k in links[j] if mask[k] and k != i]
        agreeing = sum(y[j] == y[i] for j in voters)
        return (agreeing / len(voters) if voters else -1), agreeing, -i

    classes = [[i for i in range(len(y)) if mask[i] and y[i] == c] for c in (0, 1)]
    return sorted(i for nodes in classes for i in sorted(nodes, key=merit)[-size:])


@pytest.mark.parametrize("num_edges", [100, 300, 2000])
def test_against_brute_force(device, num_edges):
    edge_index = make_edges(200, count=num_edges, device=device)
    y, mask = (torch.rand(200) < 0.4).long(), torch.rand(200) < 0.5
    meta = select_meta_set(edge_index, y.to(device), mask.to(device))
    assert meta.tolist() == brute_force(edge_index, y.tolist(), mask.tolist(), 10)


def test_it_reads_only_training_labels(device):
    data = synthetic_fraud_graph(3000, fraud_rate=0.4, hidden=0).to(device)
    meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    assert data.y[meta].bincount().tolist() == [24, 24]
    other = data.y.where(data.train_mask, 1 - data.y)
    assert torch.equal(meta, select_meta_set(data.edge_index, other, data.train_mask))


def test_the_default_size_has_a_limit():
    nodes, edge_index = torch.arange(6000), make_edges(6000)
    assert len(select_meta_set(edge_index, nodes % 2, nodes)) == 256
    assert len(select_meta_set(edge_index, nodes % 2, nodes, ratio=0.05)) == 300


def test_accounts_linked_only_through_devices(device):
    edges = torch.stack([torch.randint(100, (150,)), torch.randint(40, (150,))]).to(
        device
    )
    y, mask = torch.arange(100, device=device) % 2, torch.rand(100, device=device) < 0.8
    meta = select_meta_set({("user", "has", "phone"): edges}, y, mask, node_type="user")
    merged = torch.stack([edges[0], edges[1] + 100])
    assert meta.tolist() == brute_force(
        merged, y.tolist() + [0] * 40, mask.tolist() + [0] * 40, 10
    )
    with pytest.raises(ValueError, match="node_type"):
        select_meta_set({("user", "has", "phone"): edges}, y, mask)


def test_few_frauds_or_none(device):
    edge_index, nodes = make_edges(20, device=device), torch.arange(20, device=device)
    y = (nodes < 2).long()
    assert y[select_meta_set(edge_index, y, nodes)].tolist() == [1, 1, 0, 0]
    with pytest.raises(ValueError, match="both benign and fraud"):
        select_meta_set(edge_index, y, nodes[2:])
