import pytest
import torch

from torch_bls.data import hide_frauds, stratified_split, synthetic_fraud_graph


def test_the_split_is_stratified_and_seeded(device):
    y = torch.tensor([0] * 100 + [1] * 10 + [-1] * 7, device=device)
    masks = stratified_split(y, seed=3)
    assert [y[mask].bincount().tolist() for mask in masks] == [
        [40, 4],
        [20, 2],
        [40, 4],
    ]
    assert torch.equal(sum(masks), (y >= 0).long())
    assert torch.equal(masks[0].cpu(), stratified_split(y.cpu(), seed=3)[0])
    assert not torch.equal(masks[0], stratified_split(y, seed=4)[0])
    with pytest.raises(ValueError, match="shares"):
        stratified_split(y, 0.9, 0.2)


def test_hide_frauds(device):
    nodes = torch.arange(100, device=device)
    y = nodes % 2
    changed = hide_frauds(y, nodes < 40, 0.25) != y
    assert changed.sum() == (changed & (nodes < 40) & (y == 1)).sum() == 5


def test_the_synthetic_graph_has_camouflage_and_hidden_fraud():
    data = synthetic_fraud_graph(2000, camouflage=0.9, hidden=0.5)
    assert data.is_undirected()
    assert (data.y_true.sum(), data.y.sum()) == (200, 140)
    assert torch.equal(data.y[data.test_mask], data.y_true[data.test_mask])
    assert torch.equal(data.x, synthetic_fraud_graph(2000).x)

    def benign_share(graph):
        ends = graph.y_true[graph.edge_index]
        return 1 - ends[1, ends[0] == 1].float().mean()

    assert (
        benign_share(data)
        > 0.85
        > 0.4
        > benign_share(synthetic_fraud_graph(camouflage=0))
    )
