import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import activate
from torch.func import functional_call
from torch.nn import BatchNorm1d, Linear, ReLU, Sequential
from torch.testing import assert_close
from torch_geometric.nn import GCN, GATConv, GraphSAGE, SAGEConv
from torch_geometric.utils import to_torch_csr_tensor

from torch_bls import (
    BLSConv,
    BLSNet,
    MetaReweighter,
    pseudo_loss,
    select_meta_set,
    wrap_convs,
)
from torch_bls.data import synthetic_fraud_graph

RULES = pytest.mark.parametrize("rule", ["suspicion", "paper"])


class Net(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv, self.head = BLSConv(SAGEConv(16, 8)), head

    def embed(self, x, edge_index):
        h = self.conv(x, edge_index).tanh()
        return (h, edge_index) if hasattr(self.head, "propagate") else (h,)

    def forward(self, x, edge_index):
        return self.head(*self.embed(x, edge_index))


@pytest.fixture
def data(device):
    data = synthetic_fraud_graph(300, degree=6, fraud_rate=0.3).to(device)
    data.meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    return data


def step(reweighter, model, data, **changes):
    args = {"y": data.y, "index": data.train_mask, "meta": data.meta} | changes
    return reweighter(model(data.x, data.edge_index), **args)


def losses(logits, y):
    if logits.size(1) == 1:
        return F.binary_cross_entropy_with_logits(
            logits[:, 0], y.to(logits.dtype), reduction="none"
        )
    return F.cross_entropy(logits, y, reduction="none")


def double_backward_weights(head, inputs, y, train, meta, lr, min_weight):
    """Ren et al.'s algorithm, from uniform weights, by second-order autograd."""
    head, n = copy.deepcopy(head), int(train.sum())
    weights = {k: p for k, p in head.named_parameters() if "classifier" not in k}
    theta = torch.full(
        (n,), 1 / n, dtype=torch.float64, device=y.device, requires_grad=True
    )
    loss = theta @ losses(head(*inputs)[train], y[train])
    grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
    ahead = {k: w - lr * g for (k, w), g in zip(weights.items(), grads, strict=True)}
    meta_loss = losses(functional_call(head, ahead, inputs)[meta], y[meta]).mean()
    worth = (-torch.autograd.grad(meta_loss, theta)[0]).relu()
    theta = (worth / worth.sum()).clamp(min=min_weight / n)
    return theta / theta.sum()


HEADS = {
    "linear": lambda: Linear(8, 2),
    "one logit": lambda: Linear(8, 1),
    "three classes": lambda: Linear(8, 3, bias=False),
    "mlp": lambda: Sequential(Linear(8, 6), BatchNorm1d(6), ReLU(), Linear(6, 2)),
    "conv": lambda: GATConv(8, 2),
    "wrapped conv": lambda: BLSConv(SAGEConv(8, 1)),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_paper_rule_against_double_backward(device, data, name):
    model = activate(Net(HEADS[name]()).to(device, torch.float64))
    data.x = data.x.double()
    if name == "three classes":
        data.y[::7] = 2
    reweighter = MetaReweighter(model, model.head, "paper", lr=0.3, min_weight=0.1)
    step(reweighter, model, data)
    inputs = model.embed(data.x, data.edge_index)
    wanted = double_backward_weights(
        model.head, inputs, data.y, data.train_mask, data.meta, 0.3, 0.1
    )
    assert_close(reweighter.weights, wanted, rtol=1e-5, atol=1e-8)


def test_the_paper_rule_through_a_sparse_conv(device, data):
    model = GraphSAGE(16, 8, 2, out_channels=2).to(device)
    reweighter = MetaReweighter(model, rule="paper")
    step(reweighter, model, data)
    dense = reweighter.weights
    data.edge_index = to_torch_csr_tensor(data.edge_index, size=300)
    step(reweighter, model, data)
    assert_close(reweighter.weights, dense)


@RULES
@pytest.mark.parametrize("name", HEADS)
def test_the_loss_is_eq_7_and_the_model_is_untouched(device, data, rule, name):
    model = Net(HEADS[name]()).to(device)
    reweighter = MetaReweighter(model, rule=rule)
    logits = activate(model)(data.x, data.edge_index)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loss = reweighter(logits, data.y, data.train_mask, data.meta)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(rng, torch.get_rng_state())
    assert all(p.grad is None for p in model.parameters())

    theta, mask = reweighter.weights, data.train_mask
    assert_close(theta.sum().item(), 1.0, rtol=1e-5, atol=0)
    wanted = theta @ losses(logits[mask], data.y[mask]) + pseudo_loss(
        model, data.y, mask, theta
    )
    assert_close(loss, wanted)
    loss.backward()
    assert all(p.grad is not None for p in model.parameters())


def train(model, reweighter, data, steps, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        step(reweighter, model, data).backward()
        optimizer.step()


@pytest.mark.parametrize("last_layer", ["linear", "conv"])
def test_the_default_rule_balances_and_lowers_hidden_frauds(device, last_layer):
    data = synthetic_fraud_graph(4000, degree=6, fraud_rate=0.3, hidden=0.4).to(device)
    data.meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    model = (
        BLSNet(16, 8, 1, "sage")
        if last_layer == "linear"
        else wrap_convs(GraphSAGE(16, 8, 2, 2))
    )
    reweighter = MetaReweighter(model.to(device))
    train(model, reweighter, data, 50)
    theta, y, truth = (
        reweighter.weights,
        data.y[data.train_mask],
        data.y_true[data.train_mask],
    )
    assert_close(theta[y == 1].sum().item(), 0.5, rtol=1e-5, atol=0)
    assert_close(theta[y == 0].sum().item(), 0.5, rtol=1e-5, atol=0)
    assert theta[y != truth].mean() < 0.9 * theta[truth == 0].mean()


@RULES
def test_state_resumes_to_the_same_weights(device, data, rule):
    model = Net(Linear(8, 2)).to(device)
    reweighter = MetaReweighter(model, rule=rule)
    train(model, reweighter, data, 25)
    file = io.BytesIO()
    torch.save(reweighter.state_dict(), file)
    file.seek(0)
    twin = pickle.loads(pickle.dumps(model))
    resumed = MetaReweighter(twin, rule=rule)
    resumed.load_state_dict(torch.load(file, "cpu", weights_only=True))
    train(model, reweighter, data, 3)
    train(twin, resumed, data, 3)
    assert_close(resumed.weights, reweighter.weights)
    with pytest.raises(ValueError, match="version"):
        resumed.load_state_dict(reweighter.state_dict() | {"version": 99})


def test_a_copy_that_is_made_with_the_model_works_on(device, data):
    model = Net(Linear(8, 2)).to(device)
    reweighter = MetaReweighter(model)
    train(model, reweighter, data, 6)
    twin, copied = pickle.loads(pickle.dumps((model, reweighter)))
    assert_close(step(copied, twin, data), step(reweighter, model, data))


@RULES
def test_masks_indices_and_unlabelled_nodes(device, data, rule):
    model = activate(Net(Linear(8, 2)).to(device))
    reweighter = MetaReweighter(model, rule=rule)
    wanted, theta = step(reweighter, model, data), reweighter.weights
    index = data.train_mask.nonzero().flatten()
    unknown = data.test_mask.nonzero().flatten()[:5]
    y = (
        data.y.float()
        .index_fill(0, unknown[:2], torch.nan)
        .index_fill(0, unknown[2:], -1)
    )
    loss = step(
        reweighter, model, data, y=y, index=torch.cat([unknown, index.flip(0)]).int()
    )
    assert_close(loss, wanted)
    assert_close(reweighter.weights, torch.cat([theta.new_zeros(5), theta.flip(0)]))


@RULES
def test_a_batch_with_one_class_or_none(device, data, rule):
    model = Net(Linear(8, 2)).to(device)
    reweighter = MetaReweighter(model, rule=rule)
    for label in (0, 1):
        assert step(
            reweighter, model, data, index=data.train_mask & (data.y == label)
        ).isfinite()
        assert_close(reweighter.weights.sum().item(), 1.0, rtol=1e-5, atol=0)
    loss = step(reweighter, model, data, index=data.meta[:0])
    loss.backward()
    assert loss == 0


def test_no_positive_weight_gives_uniform_weights(device):
    model = Linear(1, 1, bias=False).to(device)
    x, y = torch.tensor([[1.0, 2, -1, -1, 1], [1, 1, 0, 1, 0]], device=device)
    reweighter = MetaReweighter(model, rule="paper")
    nodes = torch.arange(5, device=device)
    reweighter(model(x[:, None]), y, nodes[:3], nodes[3:])  # The meta set disagrees.
    assert_close(reweighter.weights, torch.full((3,), 1 / 3, device=device))


@RULES
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_raise_and_change_nothing(device, data, rule, value):
    model = Sequential(Linear(16, 2)).to(device)
    reweighter = MetaReweighter(model, rule=rule)
    data.x[data.test_mask] = value  # These do not matter.
    assert reweighter(model(data.x), data.y, data.train_mask, data.meta).isfinite()
    before = reweighter.state_dict()
    data.x[data.meta[0]] = value
    with pytest.raises(FloatingPointError, match="not finite"):
        reweighter(model(data.x), data.y, data.train_mask, data.meta)
    after = reweighter.state_dict()
    assert before.pop("rule") == after.pop("rule")
    assert_close(after, before)


@RULES
def test_only_training_and_trusted_labels_are_read(device, data, rule):
    results, trusted = [], data.val_mask
    for y in (data.y, data.y.where(~data.test_mask, 1 - data.y)):
        torch.manual_seed(0)
        data.y, data.meta, model = y, trusted, Net(Linear(8, 2)).to(device)
        train(model, MetaReweighter(model, rule=rule), data, 25)
        results.append(model(data.x, data.edge_index))
    assert_close(*results)


@RULES
def test_a_mini_batch_equals_the_same_nodes_in_the_full_graph(device, data, rule):
    model = activate(Net(Linear(8, 2)).to(device))
    n_id = torch.randperm(300, device=device)
    seeds = n_id[:100][data.train_mask[n_id[:100]]]
    twin = copy.deepcopy(model)
    full, batched = MetaReweighter(twin, rule=rule), MetaReweighter(model, rule=rule)
    for _ in range(22):
        wanted = step(full, twin, data, index=seeds)
        logits = model(data.x[n_id], n_id.argsort()[data.edge_index])
        args = logits, data.y[n_id], data.train_mask[n_id], data.meta
        assert_close(batched(*args, n_id=n_id, batch_size=100), wanted)
    assert_close(batched.suspects(), full.suspects())
    with pytest.raises(ValueError, match="not in this batch"):
        batched(*args, n_id=n_id + 300, batch_size=100)
    with pytest.raises(ValueError, match="whole output"):  # as PyG's examples cut it
        batched(logits[:100], *args[1:], n_id=n_id, batch_size=100)


def test_validation_between_the_pass_and_its_loss(device, data):
    model = activate(Net(Linear(8, 2)).to(device))
    reweighter = MetaReweighter(model, rule="paper")
    wanted = step(reweighter, model, data)
    logits = model(data.x, data.edge_index)
    with torch.no_grad():
        model(-data.x, data.edge_index)
    model.eval()(-data.x, data.edge_index)
    model.train()
    assert_close(reweighter(logits, data.y, data.train_mask, data.meta), wanted)


def test_misuse_is_named(device, data):
    model = activate(Net(Linear(8, 2)).to(device))
    logits = model(data.x, data.edge_index)
    reweighter = MetaReweighter(model)
    with pytest.raises(RuntimeError, match="before the forward pass"):
        reweighter(logits, data.y, data.train_mask, data.meta)
    logits = model(data.x, data.edge_index)
    model(-data.x, data.edge_index)
    with pytest.raises(ValueError, match="before the next pass"):
        reweighter(logits, data.y, data.train_mask, data.meta)
    with pytest.raises(ValueError, match="both classes"):
        step(reweighter, model, data, meta=data.y == 0)
    with pytest.raises(ValueError, match="holds the label 2"):
        step(reweighter, model, data, y=data.y * 2)
    with pytest.raises(IndexError, match="'index' holds the index 300"):
        step(reweighter, model, data, index=torch.tensor([300]))
    with pytest.raises(ValueError, match="module of 'model'"):
        MetaReweighter(model, Linear(8, 2))
    with pytest.raises(ValueError, match="'rule'"):
        MetaReweighter(model, rule="other")


@RULES
def test_log_softmax_autocast_and_an_unwrapped_model(device, data, rule):
    model = GCN(16, 8, 2, out_channels=2).to(device)
    reweighter = MetaReweighter(model, rule=rule)
    with torch.autocast(device.type, torch.bfloat16):
        out = model(data.x, data.edge_index).log_softmax(dim=1)
        loss = reweighter(out, data.y, data.train_mask, data.meta)
    assert_close(
        loss, reweighter.weights @ losses(out.float(), data.y)[data.train_mask]
    )


def test_its_hook_leaves_with_it():
    model = Net(Linear(8, 2))
    MetaReweighter(model)
    gc.collect()
    assert not model.head._forward_hooks


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.toolchain)]
)
def test_compiled_training_equals_eager(device, data, compiler, backend):
    models = [Net(Linear(8, 2)).to(device)]
    models.append(copy.deepcopy(models[0]))
    runs = models[0], torch.compile(models[1], fullgraph=True, backend=backend)
    for model, run in zip(models, runs, strict=True):
        reweighter, optimizer = (
            MetaReweighter(model),
            torch.optim.SGD(model.parameters(), lr=0.1),
        )
        for epoch in range(12):  # more values than torch.compile would recompile for
            model.conv.rho = 1 - epoch / 20
            train(run, reweighter, data, 1, optimizer)
    assert_close(models[0].state_dict(), models[1].state_dict())
