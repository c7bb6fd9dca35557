import functools
import http.server
import threading
import zipfile

import numpy as np
import pytest
import torch
from scipy.io import loadmat, savemat
from scipy.sparse import csc_array, random_array

from torch_bls.data import Amazon, YelpChi


def write_mat(path, cls, size=40, **changes):
    rng = np.random.default_rng(0)
    content = {
        f"net_{r}": random_array((size, size), density=5 / size, rng=rng).tocsc()
        for r in cls.relations
    }
    content |= {
        "features": csc_array(rng.random((size, 3))),
        "label": np.arange(size) % 2,
    }
    path.parent.mkdir(exist_ok=True)
    savemat(path, {key: v for key, v in (content | changes).items() if v is not None})
    return path


def assert_is_the_file(dataset, path):
    data, mat = dataset[0], loadmat(path, spmatrix=False)
    rows = data.original_id.numpy()
    assert sorted(rows) == list(range(len(rows))) != list(rows)
    assert np.array_equal(data.x, mat["features"].toarray()[rows].astype(np.float32))
    assert np.array_equal(data.y, mat["label"][0, rows])
    for number, name in enumerate(dataset.relations):
        edges = rows[data.edge_index[:, data.edge_type == number]]
        assert sorted(zip(*edges, strict=True)) == sorted(
            zip(*mat[f"net_{name}"].nonzero(), strict=True)
        )
    assert (data.train_mask.int() + data.val_mask + data.test_mask == 1).all()


@pytest.mark.parametrize(("cls", "name"), [(YelpChi, "Yelp"), (Amazon, "Amazon")])
def test_real_subsets(real_data, tmp_path, cls, name):
    path = tmp_path / f"raw/{cls.__name__}.mat"
    path.parent.mkdir()
    with zipfile.ZipFile(real_data / f"mat/{name}_demo.mat.zip") as archive:
        path.write_bytes(archive.read(f"{name}_demo.mat"))
    dataset = cls(tmp_path)
    assert_is_the_file(dataset, path)
    assert (dataset[0].num_nodes, int(dataset[0].y.sum()), dataset.num_classes) == (
        900,
        100,
        2,
    )


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The path of the archive that YelpChi downloads."""
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=tmp_path
    )
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            YelpChi, "url", f"http://127.0.0.1:{server.server_port}/a.zip"
        )
        yield tmp_path / "a.zip"
        server.shutdown()


def test_download(served, tmp_path):
    path = write_mat(tmp_path / "source.mat", YelpChi)
    with zipfile.ZipFile(served, "w") as archive:
        archive.write(path, "folder/YelpChi.mat")
        archive.writestr("__MACOSX/._YelpChi.mat", "junk")
    assert_is_the_file(YelpChi(tmp_path / "root"), path)
    served.unlink()
    assert_is_the_file(YelpChi(tmp_path / "root", force_reload=True), path)


@pytest.mark.parametrize("content", [None, b"<html>Moved</html>"])
def test_a_failed_download_leaves_nothing(served, tmp_path, content):
    if content:
        served.write_bytes(content)
    with pytest.raises(OSError, match="put it at"):
        YelpChi(tmp_path / "root")
    assert not list((tmp_path / "root/raw").iterdir())


def test_amazons_first_nodes_have_no_label(tmp_path):
    write_mat(tmp_path / "raw/Amazon.mat", Amazon, size=11_944)
    data = Amazon(tmp_path)[0]
    assert torch.equal(data.y == -1, data.original_id < 3305)
    assert torch.equal(data.y >= 0, data.train_mask | data.val_mask | data.test_mask)


def test_dense_features_and_a_column_of_float_labels(tmp_path):
    changes = {"features": np.eye(40), "label": np.arange(40.0)[:, None] % 2}
    write_mat(tmp_path / "raw/YelpChi.mat", YelpChi, **changes)
    data = YelpChi(tmp_path)[0]
    assert torch.equal(data.x.argmax(dim=1), data.original_id)
    assert torch.equal(data.y, data.original_id % 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"net_rtr": None}, "lacks net_rtr"),
        ({"label": np.arange(40)}, "label of 0 or 1"),
        ({"net_rur": np.eye(3)}, "not 40 x 40"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, changes, message):
    path = write_mat(tmp_path / "raw/YelpChi.mat", YelpChi, **changes)
    with pytest.raises(ValueError, match=message):
        YelpChi(tmp_path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match="no readable MATLAB file"):
        YelpChi(tmp_path)
