import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import activate, make_edges
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_geometric.nn import GCNConv, GraphSAGE, SAGEConv

from torch_bls import BLSConv, BLSNet, MetaReweighter, pseudo_loss, wrap_convs
from torch_bls.nn import PseudoClassifier

N = 20


@pytest.fixture
def task(device):
    nodes = torch.arange(N, device=device)
    return (
        torch.randn(N, 4, device=device),
        make_edges(N, device=device),
        nodes % 2,
        nodes < 12,
    )


def bce(layer, x, y, mask):
    return F.binary_cross_entropy_with_logits(
        layer.classifier(x)[mask, 0], y[mask].float()
    )


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = GCNConv(4, 4)
        wrap_convs(self, rho=0.5)

    def forward(self, x, edge_index):
        return self.layer(self.layer(x, edge_index).relu_(), edge_index)


def test_it_sums_the_layers_and_trains_only_their_classifiers(device, task):
    x, edge_index, y, mask = task
    model = activate(wrap_convs(GraphSAGE(4, 8, 2).to(device)))
    h = model.convs[0](x, edge_index).relu()
    model(-x, edge_index)
    model(x, edge_index)
    loss = pseudo_loss(model, y, mask)
    assert_close(
        loss, bce(model.convs[0], x, y, mask) + bce(model.convs[1], h, y, mask)
    )
    loss.backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == ("classifier" in name)


def by_hand(layer, x, y):
    """Each node's loss, from the classifier's parameters alone."""
    weight, bias = layer.classifier.weight[0, : x.size(1)], layer.classifier.bias[0]
    prob = (x @ weight + bias).sigmoid()
    return -torch.where(y == 1, prob, 1 - prob).log()


@pytest.mark.parametrize("rule", ["suspicion", "paper"])
def test_the_reweighter_weighs_every_term_of_eq_7_alike(device, task, rule):
    x, edge_index, y, mask = task
    model = activate(wrap_convs(GraphSAGE(4, 8, 2, 2).to(device)))
    reweighter, h = MetaReweighter(model, rule=rule), model.convs[0](x, edge_index)
    logits = model(x, edge_index)
    loss = reweighter(logits, y, mask, ~mask, weight=x[:, 0].exp())
    each = F.cross_entropy(logits, y, reduction="none")
    each += by_hand(model.convs[0], x, y) + by_hand(model.convs[1], h.relu(), y)
    assert len(reweighter.weights.unique()) > 2
    assert_close(loss, reweighter.weights @ each[mask])


def test_a_trimmed_pass_gives_the_loss_of_the_seeds_each_time(device):
    edges = torch.tensor([[2, 3, 3, 4, 5, 6], [0, 0, 1, 2, 2, 3]], device=device)
    x, y = torch.randn(7, 4, device=device), torch.arange(7, device=device) % 2
    model = activate(wrap_convs(GraphSAGE(4, 4, 2)).to(device))
    with torch.no_grad():
        h = model.convs[0](x, edges).relu()
    each = by_hand(model.convs[0], x, y) + by_hand(model.convs[1], h, y)
    model(x, edges, None, None, None, None, [2, 2, 3], [3, 3])
    for _ in range(2):
        assert_close(pseudo_loss(model, y, y >= 0, batch_size=2), each[:2].mean())


def test_weights_and_many_classes(device, task):
    x, edge_index, _, mask = task
    y, weight = torch.arange(N, device=device) % 3, torch.rand(12, device=device)
    layer = activate(
        BLSConv(SAGEConv(4, 4), classifier=PseudoClassifier(4, 3)).to(device)
    )
    layer(x, edge_index)
    each = F.cross_entropy(layer.classifier(x)[mask], y[mask], reduction="none")
    assert_close(pseudo_loss(layer, y, mask, weight), weight @ each / weight.sum())
    for ones in (torch.ones_like(weight), torch.ones_like(y)):
        assert_close(pseudo_loss(layer, y, mask, ones), each.mean())
    with pytest.raises(ValueError, match="not negative"):
        pseudo_loss(layer, y, mask, -weight)
    with pytest.raises(ValueError, match="one value for each"):
        pseudo_loss(layer, y, mask, weight[:3])


def test_a_classifier_shared_by_relations_counts_once(device, task):
    x, edge_index, y, mask = task
    model = activate(BLSNet(4, 8, 1, num_relations=3).to(device))
    model(x, edge_index, edge_index[0] % 3)
    assert_close(pseudo_loss(model, y, mask), bce(model.layers[0].convs[0], x, y, mask))


def test_a_validation_loss_switches_nothing_on(device, task):
    x, edge_index, y, mask = task
    layer = BLSConv(GCNConv(4, 4)).to(device)
    with torch.no_grad():
        layer(x, edge_index)
        assert_close(pseudo_loss(layer, y, mask), bce(layer, x, y, mask))
    assert not layer.supervised
    with pytest.raises(RuntimeError, match="Call the model first"):
        pseudo_loss(layer, y, mask)


def test_it_says_when_nobody_supervises(device, task):
    layer = BLSConv(GCNConv(4, 4)).to(device)
    with pytest.warns(UserWarning, match="Nothing trains.*pseudo_loss") as caught:
        [layer(*task[:2]).sum().backward() for _ in range(20)]
    assert len(caught) == 1


def test_it_says_when_the_optimizer_lacks_the_classifier(device, task):
    x, edge_index, y, mask = task
    model = GraphSAGE(4, 8, 1).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    wrap_convs(model)

    def step():
        (model(x, edge_index).sum() + pseudo_loss(model, y, mask)).backward()
        optimizer.step()

    with pytest.warns(UserWarning, match="after wrapping"):
        [step() for _ in range(5)]


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("supervise", [False, True])
def test_distributed_data_parallel(device, task, tmp_path, find_unused, supervise):
    x, edge_index, y, mask = task
    plain = Twice().to(device)
    twin = copy.deepcopy(plain)
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        for model in (
            plain,
            DistributedDataParallel(twin, find_unused_parameters=find_unused),
        ):
            for _ in range(3):
                loss = model(x, edge_index).square().sum()
                (loss + pseudo_loss(model, y, mask) if supervise else loss).backward()
    finally:
        model = loss = None
        # Freed last, the reducer would join gloo's threads while holding the GIL.
        gc.collect()
        torch.distributed.destroy_process_group()
    assert_close(*([p.grad for p in model.parameters()] for model in (plain, twin)))
