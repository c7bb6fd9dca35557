"""Labels on edges and on some of the nodes, and labels that fit no layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import activate, make_edges
from torch.nn import Linear
from torch.testing import assert_close
from torch_geometric.nn import GINEConv, GraphSAGE, SAGEConv, TopKPooling

from torch_bls import MetaReweighter, pseudo_loss, select_meta_set, wrap_convs
from torch_bls.data import synthetic_fraud_graph

RULES = pytest.mark.parametrize("rule", ["suspicion", "paper"])


@pytest.fixture
def data(device):
    return synthetic_fraud_graph(200, 4, 6, fraud_rate=0.3).to(device)


class Gathering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = SAGEConv(4, 8), Linear(8, 2)

    def forward(self, x, edge_index, before=slice(None), after=slice(None)):
        return self.head(self.conv(x, edge_index).relu()[before])[after]


@RULES
@pytest.mark.parametrize("where", ["before", "after"])
def test_gathered_rows_train_as_the_whole_output_does(device, data, rule, where):
    whole = activate(wrap_convs(Gathering(), 0.5).to(device))
    gathering, graph = copy.deepcopy(whole), (data.x, data.edge_index)
    nodes = data.train_mask.nonzero().flatten()
    nodes = nodes[torch.randperm(len(nodes))]
    y, rows = data.y[nodes], torch.arange(len(nodes), device=device)
    meta = select_meta_set(data.edge_index, y, rows, label_index=nodes)
    all_meta = select_meta_set(data.edge_index, data.y, nodes)
    assert_close(nodes[meta].sort().values, all_meta)

    first, second = (MetaReweighter(model, rule=rule) for model in (whole, gathering))
    for _ in range(7):
        wanted = first(whole(*graph), data.y, nodes, all_meta)
        logits = gathering(*graph, **{where: nodes})
        assert_close(second(logits, y, rows, meta, label_index=nodes), wanted)
    assert_close(second.suspects(), first.suspects())

    logits = gathering(*graph, **{where: nodes})
    with pytest.raises(ValueError, match="pass 'label_index'"):
        second(logits, y, rows, nodes[meta], n_id=nodes)


def test_a_permutation_of_all_nodes_cannot_be_matched_to_the_head(device, data):
    model, nodes = wrap_convs(Gathering().to(device)), torch.randperm(200).to(device)
    reweighter, y = MetaReweighter(model), data.y[nodes]
    logits = model(data.x, data.edge_index, nodes)
    with pytest.raises(ValueError, match="which of the head's 200 rows"):
        reweighter(logits, y, y >= 0, y >= 0, label_index=nodes)


class Transfers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = GINEConv(Linear(4, 4), edge_dim=1), Linear(9, 1)

    def forward(self, x, edge_index, amount):
        h = self.conv(x, edge_index, amount)
        return self.head(torch.cat([*h[edge_index], amount], dim=1))


@RULES
def test_each_end_of_an_edge_learns_its_label(device, data, rule):
    edges = data.edge_index
    amount, train = torch.rand(2, edges.size(1), 1, device=device)
    y, train = (amount[:, 0] > 0.7).long(), train[:, 0] < 0.5
    model = activate(wrap_convs(Transfers()).to(device))
    reweighter = MetaReweighter(model, rule=rule)
    meta = select_meta_set(edges, y, train, label_index=edges)
    logits = model(data.x, edges, amount)
    loss = reweighter(logits, y, train, meta, label_index=edges)

    pseudo = model.conv.classifier(data.x)
    own, source, target = (
        F.binary_cross_entropy_with_logits(
            z[train, 0], y[train].float(), reweighter.weights, reduction="sum"
        )
        for z in (logits, *pseudo[edges])
    )
    assert_close(loss, own + (source + target) / 2)
    assert_close(reweighter.suspects()[0].sort()[0], (train & (y == 0)).nonzero()[:, 0])
    with pytest.raises(ValueError, match="labels on edges"):
        reweighter(logits, y, train, meta)
    with pytest.raises(IndexError, match="'label_index' holds the index 2"):
        pseudo_loss(model, y, train, label_index=edges + 50)
    with pytest.raises(ValueError, match="one for each row of 'y'"):
        pseudo_loss(model, y, train, label_index=edges[:, 1:])


def test_the_meta_set_of_edges_against_brute_force(device):
    edges = make_edges(60, count=300, device=device)
    y = (torch.rand(edges.size(1), device=device) < 0.3).long()
    train = torch.rand(len(y), device=device) < 0.8
    ends, rows = edges.t().tolist(), train.nonzero().flatten().tolist()

    def rank(row):
        votes = [
            int(y[other] == y[row])
            for other in rows
            for a in ends[row]
            for b in ends[other]
            if a == b and other != row
        ]
        return -sum(votes) / len(votes) if votes else 1, -sum(votes), row

    ranked = sorted(rows, key=rank)
    wanted = [r for c in (0, 1) for r in [r for r in ranked if y[r] == c][:10]]
    assert select_meta_set(edges, y, train, label_index=edges).tolist() == sorted(
        wanted
    )


@pytest.mark.parametrize("size", [8, 199, 201])
def test_labels_of_other_rows_than_the_nodes_raise(device, data, size):
    model = wrap_convs(GraphSAGE(4, 4, 2).to(device))
    model(data.x, data.edge_index)
    y = torch.arange(size, device=device) % 2
    with pytest.raises(ValueError, match=f"{size} labels, but 'convs.0' ran on 200"):
        pseudo_loss(model, y, y >= 0)
    assert not model.convs[0].supervised


def test_a_layer_after_pooling_is_refused_and_can_be_skipped(device, data):
    class Pooling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = SAGEConv(4, 4), SAGEConv(4, 4)
            self.pool = TopKPooling(4)

        def forward(self, x, edge_index):
            return self.second(*self.pool(self.first(x, edge_index), edge_index)[:2])

    model = wrap_convs(Pooling().to(device))
    model(data.x, data.edge_index)
    with pytest.raises(ValueError, match=r"'second' ran on 100 of the 200.*skip="):
        pseudo_loss(model, data.y, data.train_mask)
    model = wrap_convs(Pooling().to(device), skip="second")
    model(data.x, data.edge_index)
    assert_close(pseudo_loss(model, data.y, data.train_mask).exp().item(), 2.0)


def test_trimmed_layers_learn_from_the_seeds(device):
    edges = torch.tensor([[2, 3, 3, 4, 5, 6], [0, 0, 1, 2, 2, 3]], device=device)
    x, y = torch.randn(7, 4, device=device), torch.arange(7, device=device) % 2
    model = activate(wrap_convs(GraphSAGE(4, 4, 2)).to(device))
    model(x, edges)
    wanted = pseudo_loss(model, y, torch.arange(2))
    model(x, edges, None, None, None, None, [2, 2, 3], [3, 3])
    assert_close(pseudo_loss(model, y, y >= 0, batch_size=2), wanted)
    with pytest.raises(ValueError, match="pass 'batch_size'"):
        pseudo_loss(model, y, y >= 0)
