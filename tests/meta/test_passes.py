"""Which calls of a layer a loss takes, eager and compiled."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import activate, make_edges
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GCNConv, GraphSAGE

from torch_bls import BLSConv, MetaReweighter, pseudo_loss, wrap_convs

N = 20
COMPILED = pytest.mark.parametrize("compiled", [False, True])


@pytest.fixture
def task(device):
    nodes = torch.arange(N, device=device)
    x, edge_index = torch.randn(N, 2, device=device), make_edges(N, device=device)
    return x, edge_index, nodes % 2, nodes < 12


def bce(layer, x, y, mask):
    logits = layer.classifier(x)[mask, 0]
    return F.binary_cross_entropy_with_logits(logits, y[mask].float())


def compile_if(compiled, model):
    if not compiled:
        return model
    return torch.compile(model, fullgraph=True, backend="aot_eager")


class Shared(torch.nn.Module):
    """One conv, after itself or beside itself."""

    def __init__(self, parallel):
        super().__init__()
        self.layer, self.parallel = BLSConv(GCNConv(2, 2), rho=0.5), parallel

    def second_input(self, x, first):
        return -x if self.parallel else first.relu()

    def forward(self, x, edge_index):
        first = self.layer(x, edge_index)
        return first + self.layer(self.second_input(x, first), edge_index)


@COMPILED
@pytest.mark.parametrize("parallel", [False, True])
def test_every_call_of_the_last_pass_counts(device, task, compiler, compiled, parallel):
    x, edge_index, y, mask = task
    model = activate(wrap_convs(Shared(parallel)).to(device))
    h = model.second_input(x, model.layer(x, edge_index))
    wanted = bce(model.layer, x, y, mask) + bce(model.layer, h, y, mask)
    run = compile_if(compiled, model)
    for _ in range(3):
        run(3 * x, edge_index)
        run(x, edge_index)
        assert_close(pseudo_loss(model, y, mask), wanted)


@COMPILED
def test_repeated_calls_outside_a_known_model_raise(device, task, compiler, compiled):
    x, edge_index, y, mask = task
    model = Shared(parallel=True).to(device)
    compile_if(compiled, model)(x, edge_index)
    with pytest.raises(RuntimeError, match=r"'layer' ran more.*wrap_convs\(model\)"):
        pseudo_loss(model, y, mask)
    assert not model.layer.supervised


@pytest.mark.parametrize("rule", ["suspicion", "paper"])
def test_the_reweighter_agrees_when_compiled(device, task, compiler, rule):
    x, edge_index, y, mask = task
    losses = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = activate(Shared(parallel=True).to(device))
        reweighter, run = MetaReweighter(model, rule=rule), compile_if(compiled, model)
        losses.append(
            [reweighter(run(x, edge_index), y, mask, ~mask) for _ in range(7)]
        )
    assert_close(*losses)


def test_training_and_scoring_compile_once_each(device, task, compiler):
    x, edge_index, y, mask = task
    model, graphs = wrap_convs(GraphSAGE(2, 4, 2, 2).to(device), rho=0.5), []
    reweighter = MetaReweighter(model)
    run = torch.compile(model, backend=lambda g, _: graphs.append(g) or g.forward)
    for _ in range(4):
        reweighter(run(x, edge_index), y, mask, ~mask).backward()
        with torch.no_grad():
            run(x, edge_index)
    assert len(graphs) == 2


@COMPILED
def test_of_nested_models_the_outer_makes_the_pass(device, task, compiler, compiled):
    class Siamese(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = wrap_convs(GraphSAGE(2, 2, 1))

        def forward(self, x, edge_index):
            return self.net(x, edge_index) - self.net(-x, edge_index)

    x, edge_index, y, mask = task
    model = activate(wrap_convs(Siamese()).to(device))
    compile_if(compiled, model)(x, edge_index)
    wanted = sum(bce(model.net.convs[0], sign * x, y, mask) for sign in (1, -1))
    assert_close(pseudo_loss(model, y, mask), wanted)


def test_two_passes_and_then_two_losses_raise(device, task):
    x, edge_index, y, mask = task
    model = wrap_convs(GraphSAGE(2, 2, 1).to(device))
    model(x, edge_index)
    assert_close(pseudo_loss(model, y, mask), pseudo_loss(model, y, mask))
    model(x, edge_index), model(-x, edge_index)
    pseudo_loss(model, y, mask)
    with pytest.raises(RuntimeError, match="before the next pass"):
        pseudo_loss(model, y, mask)


def test_a_pass_that_fails_leaves_nothing_behind(device, task):
    x, edge_index, y, mask = task
    model = activate(wrap_convs(Shared(parallel=True)).to(device))
    with pytest.raises(IndexError):
        model(x[:3], edge_index)
    model(x, edge_index)
    wanted = sum(bce(model.layer, sign * x, y, mask) for sign in (1, -1))
    assert_close(pseudo_loss(model, y, mask), wanted)


def test_a_layer_that_did_not_run_in_this_pass_adds_nothing(device, task):
    x, edge_index, y, mask = task
    layers = torch.nn.ModuleList(BLSConv(GCNConv(2, 2)) for _ in range(2))
    for layer in activate(layers.to(device)):
        layer(x, edge_index)
        loss = pseudo_loss(layers, y, mask)
        assert_close(loss, bce(layer, x, y, mask))
        loss.backward()


class Checkpointed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(2, 4), GCNConv(4, 2)

    def forward(self, x, edge_index, reentrant=None):
        h = self.first(x, edge_index).tanh()
        if reentrant is None:
            return self.second(h, edge_index)
        return checkpoint(self.second, h, edge_index, use_reentrant=reentrant)


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "whole model"])
def test_checkpointing_changes_nothing_from_the_first_step(device, task, how):
    x, edge_index, y, mask = task
    plain = wrap_convs(Checkpointed().to(device), rho=0.5)
    saving = copy.deepcopy(plain)
    runs = {
        plain: lambda: plain(x, edge_index),
        saving: lambda: saving(x, edge_index, how == "reentrant"),
    }
    if how == "whole model":
        runs[saving] = lambda: checkpoint(saving, x, edge_index, use_reentrant=False)
    for model, run in runs.items():
        for parameter in model.parameters():
            torch.manual_seed(0)
            torch.nn.init.normal_(parameter)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (run().square().mean() + pseudo_loss(model, y, mask)).backward()
            optimizer.step()
    assert saving.second.supervised
    assert_close(saving.state_dict(), plain.state_dict())


def test_a_reentrant_checkpoint_outside_a_model_call_raises(device, task):
    x, edge_index, y, mask = task
    model = wrap_convs(Checkpointed().to(device))
    model.forward(x, edge_index, reentrant=True)
    with pytest.raises(RuntimeError, match=r"'second'.*use_reentrant=False"):
        pseudo_loss(model, y, mask)
