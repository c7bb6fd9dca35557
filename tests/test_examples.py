import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, run_page, run_python
from sklearn.metrics import average_precision_score, roc_auc_score

from torch_bls.data import synthetic_fraud_graph


def assert_finds_frauds(logits, data):
    """A random ranking has an AUC of 0.5, and an AP of 0.1."""
    y, score = data.y[data.test_mask], logits.detach().diff()[data.test_mask, 0]
    assert roc_auc_score(y, score) > 0.8
    assert average_precision_score(y, score) > 0.4


@pytest.mark.toolchain
def test_quickstart():
    result = run_python("examples/quickstart.py")
    scores = re.findall(r"AUC (\S+)", result.stdout)
    assert len(scores) == 2, result.stdout
    assert min(map(float, scores)) > 0.8


@pytest.mark.toolchain
def test_distributed_training_resumes_to_the_same_result(tmp_path):
    def train(name, epochs):
        result = run_python(
            *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
            *("--nproc-per-node=2", "examples/distributed_training.py"),
            *("--epochs", epochs, "--checkpoint", tmp_path / name),
            CUDA_VISIBLE_DEVICES="",
        )
        assert result.returncode == 0, result.stdout
        # A random ranking has an AP of 0.1.
        assert float(re.search(r"test AP (\S+)", result.stdout)[1]) > 0.3
        saved = torch.load(tmp_path / name, weights_only=True)
        return saved["model"], saved["reweighter"]["total"]

    train("interrupted", 2)
    torch.testing.assert_close(train("interrupted", 3), train("whole", 3))


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_lightning_model_learns():
    lightning = pytest.importorskip("lightning")
    example = runpy.run_path(ROOT / "examples/lightning_training.py")
    data = synthetic_fraud_graph(3000, degree=12)
    model = example["FraudModel"](data)
    lightning.Trainer(accelerator="cpu", max_epochs=3, barebones=True).fit(model)
    assert_finds_frauds(model.net.inference(data.x, data.edge_index), data)


def test_selection_helps_on_accounts_and_devices(device):
    example = runpy.run_path(ROOT / "examples/accounts_and_devices.py")
    data = example["make_graph"](seed=0).to(device)
    everyone, selected = (example["run"](data, "GAT", rho, seed=0) for rho in (1, 0.5))
    assert selected > everyone + 0.05


def test_the_subgraph_of_the_serving_page_gives_the_whole_graph_s_score():
    page = run_page("serving")
    whole = page["model"](*page["inputs"])
    assert len(page["nodes"]) < 1000
    torch.testing.assert_close(page["score"][0], whole[7])
    torch.testing.assert_close(page["program"].module()(*page["inputs"]), whole)


def test_transfers_are_scored_by_more_than_their_amounts(capsys):
    runpy.run_path(ROOT / "examples/transfers.py", run_name="__main__")
    amount, model = map(float, re.findall(r"AP (\S+)", capsys.readouterr().out))
    assert model > amount + 0.3


@pytest.mark.parametrize("page", ["../README", "guide", "batches"])
def test_the_code_in_the_docs_runs_and_its_training_loop_learns(page):
    text, names, loops = (ROOT / f"docs/{page}.md").read_text(), {}, 0
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
        if "reweighter(" in block and "optimizer.step()" in block:
            model, data, loops = names["model"], names["data"], loops + 1
            with torch.no_grad():
                assert_finds_frauds(model(data.x, data.edge_index), data)
    assert loops > 0


def test_the_loss_on_the_hetero_page_trains_its_model():
    page = SimpleNamespace(**run_page("hetero"))
    optimizer = torch.optim.Adam(page.model.parameters(), lr=0.01)
    for _ in range(15):
        optimizer.zero_grad()
        logits = page.model(page.x, page.edges)["account"]
        page.reweighter(logits, page.y, page.mask, page.meta).backward()
        optimizer.step()
    assert_finds_frauds(logits, page.accounts)
