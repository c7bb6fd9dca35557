import copy
import pickle

import pytest
import torch
from helpers import activate, make_edges
from torch.nn import Linear, ModuleDict, ModuleList
from torch.testing import assert_close
from torch_geometric.nn import GAT, GATConv, GCNConv, MessagePassing, SignedConv
from torch_geometric.utils import get_num_hops

from torch_bls import BLSConv, inspect_selection, unwrap_convs, wrap_convs

N, F = 20, 4


@pytest.fixture
def graph(device):
    return torch.randn(N, F, device=device), make_edges(N, device=device)


def test_it_is_all_or_nothing():
    model = ModuleList([GCNConv(F, F), SignedConv(F, F, first_aggr=True)])
    with pytest.raises(TypeError, match="SignedConv"):
        wrap_convs(model)
    with pytest.raises(ValueError, match="'rho'"):
        wrap_convs(model, 2, skip="1")
    assert type(model[0]) is GCNConv
    with pytest.raises(ValueError, match="no MessagePassing"):
        wrap_convs(Linear(2, 2))


def test_a_second_call_sets_the_rho_that_it_is_given():
    model = wrap_convs(GAT(F, F, 2), 0.3)
    assert [conv.rho for conv in wrap_convs(model).convs] == [0.3, 0.3]
    assert [c.rho for c in wrap_convs(model, 0.8, skip="convs.0").convs] == [0.3, 0.8]
    assert len(model._forward_pre_hooks) == 1


def test_skipping_by_name_class_or_module():
    def wrapped(choose):
        convs = {"a": GCNConv(F, F), "ab": GATConv(F, F)}
        model = ModuleDict(convs | {"c": ModuleList([GCNConv(F, F)])})
        modules = wrap_convs(model, skip=choose(model)).named_modules()
        return [name for name, module in modules if isinstance(module, BLSConv)]

    assert wrapped(lambda _: "a") == ["ab", "c.0"]
    assert wrapped(lambda _: GCNConv) == ["ab"]
    assert wrapped(lambda model: ["c", model["ab"]]) == ["a"]
    assert wrapped(lambda model: model["c"]) == ["a", "ab"]
    with pytest.raises(ValueError, match=r"the convs are \['a', 'ab', 'c.0'\]"):
        wrapped(lambda _: "b")


class Amounts(MessagePassing):
    def forward(self, x, edge_index, amount, own):
        return own + self.propagate(edge_index, x=x, amount=amount)

    def message(self, x_j, amount):
        return x_j * amount


def test_per_edge_arguments(device, graph):
    x, edge_index = graph
    amount = torch.rand(edge_index.size(1), 1, device=device)
    model = wrap_convs(ModuleList([Amounts(), GCNConv(F, F)]).to(device), 0.5)
    model[0](x, edge_index, amount, x)
    layer = activate(model)[0]
    with pytest.raises(ValueError, match=r"edge_args=\['amount'\]"):
        layer(x, edge_index, amount, x)
    with pytest.raises(ValueError, match="No conv takes 'fee'"):
        wrap_convs(model, edge_args=["fee"])
    wrap_convs(model, edge_args="amount")
    kept = layer.select(x, edge_index)
    wanted = layer.conv(x, edge_index[:, kept], amount[kept], x)
    assert_close(layer(x, edge_index, amount, x), wanted)


def test_a_wrapped_conv_is_one_hop_and_keeps_its_parameters():
    bare = GAT(F, F, 3)
    model = wrap_convs(copy.deepcopy(bare))
    assert get_num_hops(model) == 3
    names = [n.replace(".conv.", ".") for n, _ in model.named_parameters()]
    assert [n for n in names if "classifier" not in n] == list(bare.state_dict())


def test_unwrapping_gives_the_bare_model_back(device, graph):
    bare = GAT(F, F, 2).to(device)
    model = activate(wrap_convs(copy.deepcopy(bare), 0.5))
    with pytest.raises(ValueError, match=r"\['convs.0', 'convs.1'\] drop edges"):
        unwrap_convs(model)
    assert isinstance(model.convs[0], BLSConv)
    for same in (
        unwrap_convs(copy.deepcopy(model), force=True),
        unwrap_convs(wrap_convs(model, 1)),
    ):
        assert_close(same.state_dict(), bare.state_dict())
        assert_close(same(*graph), bare(*graph))
        assert b"torch_bls" not in pickle.dumps(same)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_inspection_tells_what_each_layer_kept(device, graph, flow):
    x, edge_index = graph
    model = activate(wrap_convs(GAT(F, F, 2, dropout=0.5, flow=flow), 0.4).to(device))
    y = torch.arange(N, device=device) % 4 - 1
    report = inspect_selection(model, x, edge_index=edge_index, y=y)
    assert model.training

    source, target = edge_index if flow == "source_to_target" else edge_index.flip(0)
    for row, layer in zip(report, model.eval().convs, strict=True):
        p, mask = layer.classifier(x).sigmoid()[:, 0], layer.select(x, edge_index)
        assert_close(row.affinity, 1 - (p[source] - p[target]).abs())
        assert torch.equal(row.mask, mask)
        assert (row.rho, row.kept) == (0.4, mask.sum().item() / len(mask))
        share = mask[(y[source] > 0) & (y[target] == 0)].float().mean()
        assert_close(row.kept_by_class[1, 0], share.cpu())
        x = layer(x, edge_index).relu()

    header, _, line = (line.split() for line in str(report).splitlines())
    cells = dict(zip(header, line, strict=True))
    assert (cells["layer"], cells["fraud>benign"]) == ("convs.1", f"{share:.0%}")
    assert str(inspect_selection(model, *graph)).endswith("-")
