import gc
import weakref
from unittest import mock

import pytest
import torch
from helpers import make_edges
from torch_geometric import EdgeIndex

from torch_bls.ops import kernels, streams
from torch_bls.ops.graph import declare_sorted, graph_of, relations_of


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


def sorted_edges(device):
    edge_index = make_edges(20, device=device)
    return edge_index[:, edge_index[1].argsort(stable=True)]


def with_pointer(edge_index):
    nodes = torch.arange(21, device=edge_index.device)
    return declare_sorted(edge_index, torch.searchsorted(edge_index[1], nodes))


HANDED_OVER = [declare_sorted, with_pointer, lambda e: EdgeIndex(e, sort_order="col")]


@pytest.mark.parametrize("hand_over", HANDED_OVER)
@pytest.mark.parametrize(("nodes", "whole_rows"), [(20, True), (9, True), (9, False)])
def test_sorted_edges_are_read_where_they_lie(device, hand_over, nodes, whole_rows):
    plain = sorted_edges(device)
    count = int((plain[1] < (nodes if whole_rows else 4)).sum())
    wanted = graph_of(plain[:, :count].clone(), 20, nodes, loops=True).by_target
    edges = hand_over(plain)[:, :count]
    with mock.patch.multiple(kernels, compress=None, fingerprint=None):
        graph = graph_of(edges, 20, nodes, loops=True)
        assert graph is graph_of(edges, 20, nodes, loops=True)
    assert graph.by_target.col.data_ptr() == plain.data_ptr()
    assert graph.by_target.ptr.tolist() == wanted.ptr.tolist()
    assert graph.by_target.col.tolist() == wanted.col.tolist()


def test_a_declaration_ends_with_an_edit_and_covers_only_prefixes(device):
    edge_index = with_pointer(sorted_edges(device))
    assert_current(edge_index[:, 5:])
    edge_index[1, 0] = 19
    assert_current(edge_index)


@pytest.mark.parametrize("hand_over", HANDED_OVER)
def test_sorted_edges_beyond_the_targets_are_refused(hand_over):
    with pytest.raises(IndexError, match="out of range"):
        graph_of(hand_over(sorted_edges("cpu")), 20, 9, loops=True)


def test_relations_are_views_of_one_copy(device):
    edge_index = make_edges(20, device=device)
    edge_type = torch.randint_like(edge_index[0], -1, 4)
    graphs = relations_of(build(edge_index), edge_type, 3)
    assert graphs is relations_of(build(edge_index), edge_type, 3)
    assert len({graph.by_target.col.data_ptr() for graph in graphs}) == 1
    for kind, graph in enumerate(graphs):
        for (ptr, col, id), side in ((graph.by_target, 0), (graph.by_source, 1)):
            own = slice(ptr[0], ptr[-1])
            assert (
                id[own].sort()[0].tolist()
                == (edge_type == kind).nonzero()[:, 0].tolist()
            )
            assert col[own].tolist() == edge_index[side, id[own]].tolist()


def test_another_stream_waits_once_and_a_capture_keeps_the_memory(monkeypatch):
    first, second, tensor = (
        mock.Mock(),
        mock.Mock(),
        mock.Mock(spec=["is_cuda", "device", "record_stream"]),
    )
    cuda = mock.Mock()
    cuda.is_current_stream_capturing.return_value = False
    monkeypatch.setattr(streams.torch, "cuda", cuda)
    monkeypatch.setattr(streams, "_captured", {})
    cuda.current_stream.return_value = first
    kept = streams.Kept([tensor])
    for cuda.current_stream.return_value in (first, second, second):
        assert kept.get() == [tensor]
    first.wait_event.assert_not_called()
    second.wait_event.assert_called_once_with(first.record_event.return_value)
    tensor.record_stream.assert_called_once_with(second)

    cuda.is_current_stream_capturing.return_value = True
    kept.get()
    alive = weakref.ref(kept)
    del kept
    assert alive() is not None


@pytest.mark.parametrize("form", [lambda e: e, *HANDED_OVER])
def test_it_dies_with_its_edges(device, form):
    edge_index = form(sorted_edges(device))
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
