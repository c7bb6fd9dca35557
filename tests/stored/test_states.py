from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE, to_hetero

from torch_bls import MetaReweighter, wrap_convs


def load(name):
    return torch.load(Path(__file__).with_name("v1") / name, weights_only=True)


@pytest.fixture
def then():
    outputs = Data(**load("outputs.pt"))
    outputs.edge_index = outputs.edge_index.long()
    return outputs


def test_version_1_of_a_model_and_its_reweighter_resume(then):
    model = wrap_convs(GraphSAGE(4, 8, 2, 2), rho=0.3)
    model.load_state_dict(load("model.pt"))
    reweighter = MetaReweighter(model)
    reweighter.load_state_dict(load("reweighter.pt"))
    assert_close(reweighter.suspects(), then.suspects)
    assert model.convs[0].rho == 0.3
    logits = model(then.x, then.edge_index)
    assert_close(logits, then.logits)
    assert_close(reweighter(logits, then.y, then.train_mask, then.meta), then.next_loss)
    assert_close(reweighter.weights, then.next_weights)


def test_version_1_gives_an_automatic_layer_the_default_of_its_time():
    model = wrap_convs(GraphSAGE(4, 8, 2, 2))
    model.load_state_dict(load("model.pt"))
    assert [(conv.rho, conv.is_auto) for conv in model.convs] == [(0.5, False)] * 2


def test_version_1_of_a_heterogeneous_model_opens_whole(then):
    x, uses = {"account": then.x, "device": then.devices}, then.uses.long()
    edges = {
        ("account", "uses", "device"): uses,
        ("device", "of", "account"): uses.flip(0),
    }
    model = to_hetero(GraphSAGE(-1, 8, 2, 2), (list(x), list(edges)))
    stored = load("hetero_model.pt")
    wrap_convs(model, rho=1).load_state_dict(stored)
    assert_close(model(x, edges)["account"], then.hetero_logits_on_all_edges)
    for key, value in stored.items():
        if not key.endswith("joins_types"):
            assert torch.equal(model.state_dict()[key], value)
