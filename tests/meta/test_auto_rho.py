import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch.nn import BatchNorm1d, Linear, Sequential
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.nn import (
    GATConv,
    GCNConv,
    GINConv,
    HeteroConv,
    SAGEConv,
    SGConv,
)

from torch_bls import (
    BLSConv,
    MetaReweighter,
    inspect_selection,
    pseudo_loss,
    wrap_convs,
)
from torch_bls.data import neighbor_loader
from torch_bls.meta import readout


def make_graph(evidence="own", size=600):
    """Random edges. A label follows from a node's features, or its neighbours'."""
    x, edge_index = torch.randn(size, 4), torch.randint(size, (2, 20 * size))
    signal = x[:, 0]
    if evidence == "neighbours":
        signal = torch.zeros(size).index_add_(0, edge_index[1], x[edge_index[0], 0])
    y = (signal > signal.quantile(0.7)).long()
    return Data(x, edge_index, y=y, train_mask=torch.ones(size, dtype=torch.bool))


class Net(torch.nn.Module):
    def __init__(self, conv=None, skip=False):
        super().__init__()
        self.conv = GCNConv(4, 8) if conv is None else conv
        self.skip, self.head = Linear(4, 8) if skip else None, Linear(8, 2)
        self.checkpointed = False

    def forward(self, x, edge_index):
        if self.checkpointed:
            h = checkpoint(self.conv, x, edge_index, use_reentrant=False)
        else:
            h = self.conv(x, edge_index)
        return self.head((h if self.skip is None else h + self.skip(x)).relu_())


class Training:
    def __init__(self, model, data, reweight=True, run=None):
        self.model, self.data, self.run = model, data, model if run is None else run
        self.reweighter = MetaReweighter(model) if reweight else None
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def loss(self, data, *batch):
        logits = self.run(data.x, data.edge_index)
        if self.reweighter:
            return self.reweighter(logits, data.y, data.train_mask, None, *batch)
        own = F.cross_entropy(logits, data.y)
        return own + pseudo_loss(self.model, data.y, data.train_mask)

    def step(self, *args):
        self.optimizer.zero_grad()
        self.loss(*args or [self.data]).backward()
        self.optimizer.step()
        return self.model.conv.rho

    def steps(self, count=20):
        return [self.step() for _ in range(count)]


CONVS = {
    "fused": lambda: GCNConv(4, 8),
    "general": lambda: SGConv(4, 8),
    "dropout": lambda: GATConv(4, 8, dropout=0.5),
}


@pytest.mark.parametrize("reweight", [False, True])
@pytest.mark.parametrize("name", CONVS)
def test_it_drops_the_neighbours_that_only_blur_a_node(device, name, reweight):
    data, model = make_graph().to(device), wrap_convs(Net(CONVS[name]()).to(device))
    training = Training(model, data, reweight)
    assert model.conv.rho == 1
    rho = training.steps()[-1]
    assert rho <= 0.25
    assert inspect_selection(model, data.x, data.edge_index)[0].rho == rho
    if reweight:
        assert training.reweighter.diagnostics()["rho/conv"] == rho


CASES = {
    "the neighbours hold the evidence": lambda: ("neighbours", Net()),
    "a root weight": lambda: ("own", Net(SAGEConv(4, 8))),
    "a skip path": lambda: ("own", Net(skip=True)),
    "dropout": lambda: ("neighbours", Net(GATConv(4, 8, dropout=0.5))),
    "batch norm": lambda: (
        "neighbours",
        Net(GINConv(Sequential(Linear(4, 8), BatchNorm1d(8)))),
    ),
}


@pytest.mark.parametrize("reweight", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_where_selection_cannot_help_it_changes_nothing(device, case, reweight):
    results = []
    for rho in ("auto", 1):
        torch.manual_seed(0)
        evidence, model = CASES[case]()
        data = make_graph(evidence).to(device)
        assert set(
            Training(wrap_convs(model.to(device), rho), data, reweight).steps(30)
        ) == {1}
        results.append(model.conv.conv.state_dict())
    assert_close(*results, rtol=0, atol=0 if device.type == "cpu" else 1e-5)


def test_it_goes_back_when_the_dropped_neighbours_come_to_matter(device):
    model = wrap_convs(Net().to(device))
    assert Training(model, make_graph().to(device), False).steps()[-1] <= 0.25
    assert (
        Training(model, make_graph("neighbours").to(device), False).steps(60)[-1] == 1
    )


def test_mini_batches():
    data, model = make_graph(size=2000), wrap_convs(Net())
    training = Training(model, data)
    for _ in range(2):
        for batch in neighbor_loader(data, [15], batch_size=100, shuffle=True):
            training.step(batch, batch.n_id, batch.batch_size)
    assert model.conv.rho <= 0.45


def test_each_relation_has_its_own(device):
    data = make_graph().to(device)
    alike = data.x[:, 0].argsort()  # Neighbours in this order have the same label.
    edges = {
        ("n", "random", "n"): data.edge_index,
        ("n", "alike", "n"): torch.cat(
            [torch.stack([alike[k:], alike[:-k]]) for k in (1, 2, 3)], 1
        ),
    }
    model = wrap_convs(HeteroConv({t: GCNConv(4, 4) for t in edges}).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(12):
        optimizer.zero_grad()
        [layer(data.x, edges[t]) for t, layer in model.convs.items()]
        pseudo_loss(model, data.y, data.train_mask).backward()
        optimizer.step()
    assert [model.convs[t].rho < 1 for t in edges] == [True, False]


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "mixed precision"])
def test_rho_takes_the_same_values_however_the_model_runs(device, compiler, how):
    data, plain = make_graph().to(device), wrap_convs(Net().to(device))
    model = run = copy.deepcopy(plain)
    if how == "compiled":
        run = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif how == "mixed precision":
        run = torch.autocast(device.type, torch.bfloat16)(model)
    model.checkpointed = how == "checkpointed"
    wanted = Training(plain, data).steps(12)
    assert Training(model, data, run=run).steps(12) == wanted
    assert len(set(wanted)) > 2
    if how != "mixed precision":
        assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("stop", range(2, 8))
def test_it_resumes_exactly_from_any_step(stop):
    data = make_graph()
    whole = Training(wrap_convs(Net()), data, reweight=False)
    whole.steps(stop)
    file = io.BytesIO()
    torch.save((whole.model.state_dict(), whole.optimizer.state_dict()), file)
    file.seek(0)
    model_state, optimizer_state = torch.load(file, weights_only=True)
    resumed = Training(wrap_convs(Net(), rho=0.3), data, reweight=False)
    resumed.model.load_state_dict(model_state)
    resumed.optimizer.load_state_dict(optimizer_state)
    pickled = pickle.loads(pickle.dumps(whole))
    assert whole.steps(12) == resumed.steps(12) == pickled.steps(12)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_only_training_steps_count():
    data = make_graph()
    model = wrap_convs(Net())
    training = Training(model, data, reweight=False)
    training.steps(3)
    before = copy.deepcopy(model.conv.state_dict())
    for _ in range(9):
        with torch.no_grad():
            training.loss(data)
    model.eval()
    for _ in range(9):
        training.loss(data).backward()
    assert_close(model.conv.state_dict(), before)

    twin = copy.deepcopy(model.train())
    for each, losses in ((model, 1), (twin, 3)):
        each(data.x, data.edge_index)
        [pseudo_loss(each, data.y, data.train_mask) for _ in range(losses)]
    assert_close(twin.state_dict(), model.state_dict())


def test_a_number_fixes_it_and_auto_starts_again():
    training = Training(wrap_convs(Net()), make_graph())
    layer = training.model.conv
    layer.rho = 0.8
    assert set(training.steps()) == {0.8}
    assert not layer.is_auto
    layer.rho = "auto"
    assert repr(layer) == "BLSConv(GCNConv(4, 8), rho=1 (auto))"
    assert training.steps()[-1] < 0.8
    layer.reset_parameters()
    assert (layer.rho, layer.is_auto) == (1, True)
    with pytest.raises(ValueError, match="'auto' or lie in"):
        BLSConv(GCNConv(4, 8), "Auto")


def test_batches_of_one_class_or_none_are_no_evidence():
    data = make_graph()
    for mask in (data.y == 0, data.y > 1):
        data.train_mask = mask
        assert set(Training(wrap_convs(Net()), data).steps(8)) == {1}


def test_the_readout_against_refitting_without_each_row():
    x, targets = (
        torch.randn(30, 5).double() * torch.arange(1, 6),
        torch.randn(30, 2).double(),
    )
    weight = torch.rand(30).double().softmax(0)
    fitted = readout._fit([x[:, :2], x[:, 2:]], targets, weight)
    penalty = 1e-3 + readout._RIDGE * 2 * float(weight.square().sum())
    x = x / (weight @ (x - weight @ x).square()).sqrt()
    for block, columns in enumerate((2, 5)):
        for row in range(30):
            rest = torch.arange(30) != row
            ridge = Ridge(penalty).fit(x[rest, :columns], targets[rest], weight[rest])
            wanted = ridge.predict(x[row, None, :columns])[0]
            assert_close(fitted[block, row], torch.from_numpy(wanted))


def test_a_sample_of_many_rows_stands_for_all_of_them():
    is_fraud = torch.arange(60_000) % 100 == 0
    value, weight = (
        torch.rand(60_000) + is_fraud,
        torch.rand(60_000) * (torch.rand(60_000) < 0.5),
    )
    rows = readout._sample(weight * ~is_fraud, weight * is_fraud, value, 60_000)
    assert len(rows.ids) == 4096
    assert weight[rows.ids].all()
    assert_close((rows.weight @ rows.label).item(), 0.5, rtol=0, atol=0.02)
    assert_close((rows.weight @ rows.score).item(), 1.0, rtol=0, atol=0.03)
