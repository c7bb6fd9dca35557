"""What a mini-batch step costs, and the advice for batches that were cut."""

import copy
import itertools

import pytest
import torch
from pretend_gpu import DEVICE, pretend_gpu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import GAT, MLP, GraphSAGE

from torch_bls import BLSNet, MetaReweighter, select_meta_set, wrap_convs
from torch_bls.data import neighbor_loader, synthetic_fraud_graph
from torch_bls.ops.library import KERNELS


@pytest.fixture(scope="module")
def frauds():
    data = synthetic_fraud_graph(1000, degree=4)
    return data, select_meta_set(data.edge_index, data.y, data.train_mask)


def batches_of(frauds, count, **options):
    data, meta = frauds
    loader = neighbor_loader(data, [3, 3], data.train_mask, 150, True, meta, **options)
    return list(itertools.islice(itertools.cycle(loader), count))


def logits_of(model, batch):
    sizes = batch.num_sampled_nodes, batch.num_sampled_edges
    if isinstance(model, BLSNet):
        return model(batch.x, batch.edge_index, None, *sizes)
    if isinstance(model, MLP):
        return model(batch.x)
    names = "num_sampled_nodes_per_hop", "num_sampled_edges_per_hop"
    return model(batch.x, batch.edge_index, **dict(zip(names, sizes, strict=True)))


def train(model, batches, meta, device, rule="suspicion", **options):
    """Yields each step's loss and weights."""
    reweighter = MetaReweighter(model, rule=rule)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        b = copy.copy(batch).to(device, non_blocking=True)
        optimizer.zero_grad()
        extra = {name: make(b) for name, make in options.items()}
        given = b.y, b.train_mask, meta, b.n_id, b.batch_size
        loss = reweighter(logits_of(model, b), *given, **extra)
        loss.backward()
        optimizer.step()
        yield loss.detach(), reweighter.weights


MODELS = {
    "MLP": lambda: MLP([16, 8, 2], norm=None),
    "GraphSAGE": lambda: wrap_convs(GraphSAGE(16, 8, 2, 2), 0.5),
    "GAT": lambda: wrap_convs(GAT(16, 8, 2, 2), 0.5),
    "BLSNet": lambda: BLSNet(16, 8, conv="sage", rho=0.5),
    "BLSNet of GCN": lambda: BLSNet(16, 8, conv="gcn", rho=0.5),
}
OPTIONS = {
    "default": {},
    "paper": {"rule": "paper"},
    "weights and label_index": {
        "weight": lambda batch: batch.x[:, 0].abs(),
        "label_index": lambda b: torch.arange(b.num_nodes, device=b.x.device),
    },
}


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, "default") for name in MODELS), *(("MLP", o) for o in [*OPTIONS][1:])],
)
def test_a_step_waits_for_the_device_once(frauds, name, options):
    model, batches, options = MODELS[name](), batches_of(frauds, 8), OPTIONS[options]
    for batch in batches[3::2]:
        batch.y = batch.y.float().index_fill(0, torch.tensor([1]), torch.nan)
    expected = list(train(copy.deepcopy(model), batches, frauds[1], "cpu", **options))
    with pretend_gpu() as waits:
        steps = train(model.to(DEVICE), batches, frauds[1], DEVICE, **options)
        for number, wanted in enumerate(expected):
            waits.clear()
            found = next(steps)
            assert number == 0 or waits == ["_to_copy in _fetch"]
            assert_close([part.cpu() for part in found], list(wanted))


@pytest.mark.skipif("cpu" not in KERNELS, reason="needs the kernels")
def test_the_bookkeeping_takes_few_operators(frauds):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.extend([] if op.is_view else [op])
            return op(*args, **kwargs or {})

    model, ops = MODELS["MLP"](), []
    reweighter, [b] = MetaReweighter(model), batches_of(frauds, 1)
    for _ in range(2):
        logits = model(b.x)
        ops.clear()
        with Count():
            reweighter(logits, b.y, b.train_mask, frauds[1], b.n_id, b.batch_size)
    assert len(ops) <= 20, ops


def test_a_meta_node_is_read_where_the_loader_put_it(frauds):
    """As a seed of a disjoint batch, it may have another time and so other logits."""
    [b], model = batches_of(frauds, 1, disjoint=True), MODELS["MLP"]()
    meta, reweighter = frauds[1], MetaReweighter(model)
    assert torch.isin(b.n_id[: b.batch_size], meta).any()
    logits = model(b.x + torch.randn_like(b.x))
    reweighter(logits, b.y, b.train_mask, meta, b.n_id, b.batch_size)
    rows = slice(b.batch_size, b.batch_size + len(meta))
    wanted = torch.nn.functional.cross_entropy(logits[rows], b.y[rows])
    assert_close(reweighter.diagnostics()["meta_loss"], wanted)


@pytest.mark.parametrize(
    "cut",
    [
        "logits",
        "logits y index",
        "logits y index n_id",
        "all, with no size",
        "all, with no ids",
    ],
)
def test_cutting_to_the_seeds_gets_the_right_advice(frauds, cut):
    [b], model = batches_of(frauds, 1), wrap_convs(GraphSAGE(16, 8, 2, 2), 0.5)
    reweighter, size = MetaReweighter(model), b.batch_size
    given = {"y": b.y, "index": b.train_mask, "n_id": b.n_id}
    given["logits"] = model(b.x, b.edge_index)
    given |= {name: given[name][:size] for name in given if name in cut or "all" in cut}
    if "no ids" in cut:
        del given["n_id"]
    with pytest.raises((ValueError, IndexError), match=r"cut nothing to \[:batch_size"):
        reweighter(**given, meta=frauds[1], batch_size=None if "no" in cut else size)
