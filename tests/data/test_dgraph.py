import io
import os
import re
import runpy
import sys
import zipfile

import numpy as np
import pytest
import torch
from helpers import ROOT, run_page
from torch.testing import assert_close
from torch_geometric.datasets import DGraphFin

from torch_bls.data import (
    DGraph,
    observe,
    synthetic_dgraph,
    synthetic_dgraph_arrays,
    write_synthetic_dgraph,
)
from torch_bls.data.transforms import FlagMissing

SMALL = {
    "x": np.array([[0.5, -1], [1, 2], [3, 4], [-1, -1], [5, 6]]),
    "y": np.array([[0], [1], [2], [3], [-100]]),
    "edge_index": np.array([[0, 2], [1, 0], [4, 3]]),
    "edge_type": np.array([1, 11, 4]),
    "edge_timestamp": np.array([821, 1, 30]),
    "train_mask": np.array([1]),
    "valid_mask": np.array([0]),
    "test_mask": np.array([4]),
}


def write_zip(root, **changes):
    npz = io.BytesIO()
    np.savez(npz, **{key: v for key, v in (SMALL | changes).items() if v is not None})
    path = root / "raw/DGraphFin.zip"
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("Readme.md", "")
        archive.writestr("dgraphfin.npz", npz.getvalue())
    return path


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_reads_labels_background_direction_and_time(tmp_path):
    write_zip(tmp_path)
    dataset = DGraph(tmp_path)
    assert {key: value.tolist() for key, value in dataset[0]} == {
        "x": SMALL["x"].tolist(),
        "y": [0, 1, -1, -1, -1],
        "background_mask": [0, 0, 1, 1, 0],
        "edge_index": [[0, 1, 4], [2, 0, 3]],
        "edge_type": [1, 11, 4],
        "edge_time": [821, 1, 30],
        "train_mask": [0, 1, 0, 0, 0],
        "val_mask": [1, 0, 0, 0, 0],
        "test_mask": [0, 0, 0, 0, 1],
    }
    assert (dataset.num_classes, dataset.is_synthetic) == (2, False)
    assert DGraph(tmp_path, None, FlagMissing(), force_reload=True).num_features == 4


def test_a_missing_file_says_where_to_get_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"DGraphFin.zip from https://dgraph"):
        DGraph(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_type": None}, "lacks edge_type"),
        ({"edge_index": SMALL["edge_index"].T}, r"shape \[any, 2\]"),
        ({"edge_index": SMALL["edge_index"] + 1}, "index 5"),
        ({"edge_timestamp": np.arange(2)}, r"'edge_timestamp' must have the shape \[3"),
        ({"y": np.arange(5)}, "label 4"),
        ({"train_mask": np.ones(5, bool)}, "'train_mask' must hold numbers"),
        ({"test_mask": np.array([-1])}, "index -1"),
    ],
)
def test_a_bad_file_is_named(tmp_path, changes, message):
    write_zip(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"DGraphFin.zip is no valid.*{message}"):
        DGraph(tmp_path)
    assert not list((tmp_path / "processed").iterdir())


def test_a_truncated_file_is_named(tmp_path):
    path = write_zip(tmp_path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match="no valid DGraph-Fin file"):
        DGraph(tmp_path)


@pytest.mark.parametrize("place", ["raw", "dgraph_*.pt", "pre_transform.pt"])
def test_loading_runs_no_code(tmp_path, place):
    payload = MakesFolder(tmp_path / "ran")
    if place == "raw":
        write_zip(tmp_path, x=np.array([payload]))
    else:
        write_zip(tmp_path)
        DGraph(tmp_path)
        torch.save(payload, next((tmp_path / "processed").glob(place)))
    with pytest.raises(ValueError, match=r"allow_pickle|more than tensors"):
        DGraph(tmp_path)
    assert not payload.path.exists()


@pytest.mark.parametrize("name", ["DGraphFin.zip", "dgraphfin.npz"])
def test_the_synthetic_file_is_the_synthetic_graph(tmp_path, name):
    write_synthetic_dgraph(tmp_path / "raw" / name, 500, seed=2)
    dataset = DGraph(tmp_path)
    assert dataset.is_synthetic
    assert_close(dataset[0].to_dict(), synthetic_dgraph(500, 2).to_dict())
    assert not torch.equal(dataset[0].x, synthetic_dgraph(500, 3).x)


def test_pyg_reads_the_synthetic_file(tmp_path):
    write_synthetic_dgraph(tmp_path / "raw/DGraphFin.zip", 500)
    theirs, ours = DGraphFin(str(tmp_path))[0].to_dict(), DGraph(tmp_path)[0]
    assert theirs.pop("y").unique().tolist() == [0, 1, 2, 3]
    assert_close(theirs, {key: ours[key] for key in theirs})
    with np.load(tmp_path / "raw/dgraphfin.npz") as arrays:
        np.testing.assert_equal(dict(arrays), synthetic_dgraph_arrays(500))
        assert arrays["x"].dtype == np.float64


def test_the_real_file_replaces_a_synthetic_one_and_never_the_reverse(tmp_path):
    write_synthetic_dgraph(tmp_path / "raw/DGraphFin.zip", 100)
    assert DGraph(tmp_path)[0].num_nodes == 100
    path = write_zip(tmp_path)
    with pytest.raises(FileExistsError, match="not synthetic"):
        write_synthetic_dgraph(path, 100)
    assert DGraph(tmp_path)[0].num_nodes == 5


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_synthetic_dgraph(path := tmp_path / "graph.npz", 100)
    before = path.read_bytes()
    monkeypatch.setattr(np, "save", None)
    with pytest.raises(TypeError):
        write_synthetic_dgraph(path, 200)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    with pytest.raises(ValueError, match=r"\.zip or \.npz"):
        write_synthetic_dgraph(tmp_path)
    with pytest.raises(ValueError, match="at least 10"):
        write_synthetic_dgraph(path, 9)


@pytest.mark.parametrize("size", [10, 11, 37, 250])
def test_tiny_synthetic_graphs_are_valid(size):
    data = synthetic_dgraph(size)
    assert (data.num_nodes, data.has_self_loops(), data.y.max()) == (size, False, 1)


def test_the_synthetic_graph_has_the_papers_statistics():
    data = synthetic_dgraph(200_000)
    found, known = observe(data), data.y >= 0
    shares = [data.y[known], data.background_mask, data.x == -1, data.train_mask[known]]
    assert [float(share.float().mean()) for share in shares] == pytest.approx(
        [0.01265, 0.668, 0.499, 0.7], rel=0.005
    )
    assert data.num_edges / data.num_nodes == pytest.approx(4_300_999 / 3_700_550, 1e-4)
    assert 1 <= data.edge_time.min() < 10 < 810 < data.edge_time.max() <= 821
    for measure, group, value, tolerance in [
        ("out-degree", "benign", 1.73, 0.01),
        ("out-degree", "fraud", 0.75, 0.01),
        ("in-degree", "fraud", found.table["in-degree"]["benign"], 0.1),
        ("share without missing values", "benign", 0.418, 0.002),
        ("share without missing values", "fraud", 0.19, 0.002),
        ("similarity to out-neighbours", "benign", 0.324, 0.01),
        ("similarity to out-neighbours", "fraud", 0.242, 0.07),
        ("background among in-neighbours", "fraud", 0.46, 0.05),
        ("background among out-neighbours", "fraud", 0.311, 0.05),
    ]:
        assert found.table[measure][group] == pytest.approx(value, abs=tolerance)
    benign, fraud = found.intervals["benign"], found.intervals["fraud"]
    assert fraud[2] < benign[2] > benign[3] > fraud[3]

    # Neither order may give a label away.
    for labels in (data.y, data.y[data.edge_index[0]]):
        place = torch.linspace(0, 1, len(labels))
        for label in (-1, 0, 1):
            assert place[labels == label].mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.filterwarnings("ignore:.*Early stopping criterion")
def test_the_example(monkeypatch, capsys):
    flags = ["--num-nodes", "5000", "--epochs", "3", "--hidden", "16", "--rho", "0.5"]
    monkeypatch.setattr(sys, "argv", ["dgraph.py", *flags])
    runpy.run_path(str(ROOT / "examples/dgraph.py"), run_name="__main__")
    text = capsys.readouterr().out
    assert text.startswith("Synthetic graph of 5,000 nodes")
    rows = re.findall(r"^(\w.*?) +((?:[01]\.\d{3} +){4})", text, re.MULTILINE)
    assert len(rows) == 10 + 8 + 7
    scores = dict(rows)
    for changed in ("GCN + BLS", "GCN 100% removed", "GCN B: flags, 0", "RGCN"):
        assert scores[changed] != scores["GCN"]


@pytest.mark.filterwarnings("ignore:.*Early stopping criterion")
def test_the_code_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("dgraph")
    assert names["train"].x.size(1) == names["test"].x.size(1) > 17
    assert (tmp_path / "observations.png").exists()
