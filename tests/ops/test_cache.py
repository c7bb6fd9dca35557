import gc
import weakref

import pytest
import torch
from helpers import make_edges

from torch_bls.ops.graph import graph_of


def build(edge_index):
    return graph_of(edge_index, 20, 20, loops=True)


def assert_current(edge_index):
    assert torch.equal(
        build(edge_index).by_target.col, build(edge_index.clone()).by_target.col
    )


def test_a_graph_is_built_once(device):
    edge_index = make_edges(20, device=device)
    assert build(edge_index) is build(edge_index)
    assert build(edge_index[:, :50]) is build(edge_index[:, :50])
    assert build(edge_index[:, :50]) is not build(edge_index[:, 1:51])


@pytest.mark.parametrize("inference", [False, True])
def test_an_edit_is_noticed(device, inference):
    with torch.inference_mode(inference):
        edge_index = make_edges(20, device=device)
        build(edge_index)
        edge_index[0, 7] = 19
        assert_current(edge_index)


@pytest.mark.parametrize("alias", [torch.Tensor.numpy, lambda tensor: tensor.data])
@pytest.mark.parametrize(
    "view", [lambda e: e, lambda e: e[:, :60], lambda e: e[:, ::2]]
)
def test_an_edit_behind_the_version_counter_is_noticed(alias, view):
    edge_index = make_edges(20)
    build(view(edge_index))
    alias(edge_index)[0, 8] = 19
    assert_current(view(edge_index))


def test_a_new_graph_at_an_old_address(device):
    for _ in range(20):
        assert_current(make_edges(20, device=device))


def test_it_dies_with_its_edges(device):
    edge_index = make_edges(20, device=device)
    graph = weakref.ref(build(edge_index))
    assert graph() is not None
    del edge_index
    gc.collect()
    assert graph() is None


def test_views_of_one_tensor_do_not_pile_up(device):
    edge_index = make_edges(20, device=device)
    graphs = [weakref.ref(build(edge_index[:, i:])) for i in range(100)]
    assert sum(graph() is not None for graph in graphs) <= 16


def test_too_large_a_graph_is_refused(device):
    with pytest.raises(ValueError, match="at most"):
        graph_of(make_edges(20, device=device), 2**31, 2**31, loops=True)
