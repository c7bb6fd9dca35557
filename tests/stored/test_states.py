from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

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
    logits = model(then.x, then.edge_index)
    assert_close(logits, then.logits)
    assert_close(reweighter(logits, then.y, then.train_mask, then.meta), then.next_loss)
    assert_close(reweighter.weights, then.next_weights)
