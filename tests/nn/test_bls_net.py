import pytest
import torch
from helpers import activate, make_edges
from torch.testing import assert_close

from torch_bls import BLSNet


@pytest.mark.parametrize("conv", ["gcn", "sage", "gat"])
def test_it_joins_the_bare_convs_of_each_relation(device, conv):
    x, edge_index = (
        torch.randn(20, 4, device=device),
        make_edges(20, count=300, device=device),
    )
    edge_type = torch.randint(
        2, edge_index.shape[1:], device=device
    )  # The third is empty.
    model = activate(BLSNet(4, 8, conv=conv, num_relations=3).to(device))
    for _ in range(2):
        h = x
        for layers, join in ((layer.convs, layer.join) for layer in model.layers):
            assert len({layer.classifier for layer in layers}) == 1
            parts = [h]
            for relation, layer in enumerate(layers):
                edges = edge_index[:, edge_type == relation]
                parts.append(layer.conv(h, edges[:, layer.select(h, edges)]))
            h = join(torch.cat(parts, dim=1)).relu()
        assert_close(model(x, edge_index, edge_type), model.head(h))
        edge_type[:50] = 2  # An edit must reach the next pass.


def test_bad_input(device):
    x, edge_index = torch.randn(20, 4, device=device), make_edges(20, device=device)
    model = BLSNet(4, num_relations=2).to(device)
    with pytest.raises(ValueError, match="needs an 'edge_type'"):
        model(x, edge_index)
    with pytest.raises(ValueError, match="between 0 and 1"):
        model(x, edge_index, edge_index[0])
    with pytest.raises(ValueError, match="'conv' must be one of"):
        BLSNet(4, conv="gin")


def test_compile(device, compiler):
    x, edge_index = torch.randn(20, 4, device=device), make_edges(20, device=device)
    model = activate(BLSNet(4, 8, 1, "sage", num_relations=2).to(device))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    inputs = x, edge_index, edge_index[0] % 2
    assert_close(compiled(*inputs), model(*inputs))
