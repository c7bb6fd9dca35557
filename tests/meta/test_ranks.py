"""Two gloo processes against one. Run as a script, this file is the two."""

import datetime
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import run_python
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_geometric.nn import GCN, GraphSAGE

from torch_bls import BLSNet, MetaReweighter, pseudo_loss, select_meta_set, wrap_convs
from torch_bls.data import neighbor_loader, synthetic_fraud_graph

MODELS = {
    "linear head": lambda: BLSNet(16, 8, conv="sage", rho=0.5),
    "conv head": lambda: wrap_convs(GraphSAGE(16, 8, 2, 2), rho=0.5),
}
CASES = list(itertools.product(["suspicion", "paper"], MODELS))


def train(rule, name, rank=None, **options):
    torch.manual_seed(0)
    data = synthetic_fraud_graph(400, degree=4, fraud_rate=0.3)
    data.x, model = data.x.double(), MODELS[name]().double()
    meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    reweighter = MetaReweighter(model, rule=rule, **options)
    run = model if rank is None else DistributedDataParallel(model)
    optimizer, weights = torch.optim.SGD(model.parameters(), lr=0.2), []
    for step in range(9):
        seeds = data.train_mask.nonzero().flatten()[torch.randperm(160)[:90]]
        shares = [seeds[:30], seeds[30:]]
        if step % 3 == 1:  # The second rank has no fraud.
            shares[1] = shares[1][data.y[shares[1]] == 0]
        if step % 3 == 2:  # The second rank has no training node.
            shares[1] = data.test_mask.nonzero().flatten()[:3]
        seeds = torch.cat(shares) if rank is None else shares[rank]
        [batch] = neighbor_loader(data, [-1, -1], seeds, meta=meta)
        optimizer.zero_grad()
        logits = run(batch.x, batch.edge_index)
        reweighter(
            logits, batch.y, batch.train_mask, meta, batch.n_id, batch.batch_size
        ).backward()
        optimizer.step()
        weights.append(reweighter.weights)
    return model.state_dict(), reweighter.suspects(), weights


def search(rank, reweight):
    """The course of rho, where each rank has a graph of its own. One has no fraud."""
    data = synthetic_fraud_graph(400, degree=20, fraud_rate=0.3, seed=rank)
    data.x[:, 0], mask = data.x[:, 0] + 3 * data.y, data.train_mask & (data.y <= rank)
    data.edge_index = torch.randint(400, data.edge_index.shape)
    model = wrap_convs(GCN(16, 8, 1, 2))
    reweighter, run = MetaReweighter(model), DistributedDataParallel(model)
    optimizer, course = torch.optim.Adam(model.parameters(), lr=0.05), []
    for _ in range(12):
        optimizer.zero_grad()
        logits = run(data.x, data.edge_index)
        if reweight:
            loss = reweighter(logits, data.y, mask, n_id=torch.arange(400) + 400 * rank)
        else:
            loss = 0 * logits.sum() + pseudo_loss(model, data.y, mask)
        loss.backward()
        optimizer.step()
        course.append(model.convs[0].rho)
    return course, model.state_dict()


def raises_on_the_other_rank(rank):
    head, nodes = torch.nn.Linear(1, 1), torch.arange(2)
    reweighter = MetaReweighter(head)
    with pytest.raises(FloatingPointError):
        reweighter(head(torch.ones(2, 1) / rank), nodes, nodes, nodes)


def work(rank, folder):
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, 2, rank)
    results = {case: train(*case, rank) for case in CASES}
    results["search"] = [search(rank, reweight) for reweight in (False, True)]
    raises_on_the_other_rank(rank)
    if rank == 0:  # It must not wait for the other.
        results["alone"] = train(*CASES[0], distributed=False)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = (
        "import runpy, sys; sys.path += ['tests'];"
        "runpy.run_path(sys.argv[1], None, '__main__')"
    )
    result = run_python("-c", script, __file__, folder, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.toolchain
@pytest.mark.parametrize("case", CASES)
def test_two_processes_get_the_update_of_the_joined_batch(ranks, case):
    state, suspects, weights = train(*case)
    for result in ranks:
        assert_close(result[case][:2], (state, suspects), rtol=1e-4, atol=1e-6)
    halves = zip(*(result[case][2] for result in ranks), strict=True)
    assert_close([torch.cat(pair) for pair in halves], weights, rtol=1e-4, atol=1e-7)


@pytest.mark.toolchain
def test_all_processes_learn_the_same_rho(ranks):
    assert_close(ranks[0]["search"], ranks[1]["search"], rtol=0, atol=0)
    assert all(course[-1] < 1 for course, _ in ranks[0]["search"])


@pytest.mark.toolchain
def test_a_process_may_train_a_model_of_its_own(ranks):
    assert_close(ranks[0]["alone"], train(*CASES[0]))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[2],), 2, start_method="fork")
