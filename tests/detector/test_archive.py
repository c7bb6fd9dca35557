import json
import os
import re

import lightgbm
import numpy as np
import pytest
import torch

from torch_bls import BLSDetector
from torch_bls.detector.model.tree_text import checked_text
from torch_bls.detector.model.trees import Trees


@pytest.fixture
def saved(detector, tmp_path):
    detector.save(tmp_path / "detector")
    return tmp_path / "detector"


def rewrite(path, **arrays):
    arrays = dict(np.load(path)) | arrays
    with path.open("wb") as file:
        np.savez(file, **arrays)


def test_a_saved_detector_is_complete(detector, graph, saved):
    loaded = BLSDetector.load(saved)
    assert torch.equal(loaded.predict_proba(graph), detector.predict_proba(graph))
    assert loaded.explain(3, graph).equals(detector.explain(3))
    assert (repr(loaded), loaded.threshold) == (repr(detector), detector.threshold)
    with pytest.raises(ValueError, match="Pass 'data'"):
        loaded.suspects()


def test_loading_runs_no_code(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    rewrite(saved, trees=np.array([Trap()]))
    with pytest.raises(ValueError, match="damaged"):
        BLSDetector.load(saved)
    assert not (tmp_path / "ran").exists()


def as_bytes(text):
    return np.frombuffer(text.encode(), np.uint8)


def header(**changes):
    def change(stored):
        old = json.loads(stored.tobytes())
        new = {k: old[k] | v if isinstance(v, dict) else v for k, v in changes.items()}
        return as_bytes(json.dumps(old | new))

    return "header", change


def trees(pattern, replacement):
    return "trees", lambda stored: as_bytes(
        re.sub(pattern, replacement, stored.tobytes().decode(), count=1, flags=re.S)
    )


def test_another_version(saved):
    rewrite(saved, header=header(version=4)[1](np.load(saved)["header"]))
    with pytest.raises(ValueError, match=r"version 4, but .* versions 1 to 3"):
        BLSDetector.load(saved)


@pytest.mark.parametrize(
    ("entry", "change"),
    [
        trees(r"Tree=3.*", ""),
        trees(r"Tree=3.*?Tree=4", "Tree=4"),
        trees(r"split_feature=\d+", "split_feature=99999"),
        trees(r"split_feature=\d+", "split_feature=-1"),
        trees(r"left_child=\S+", "left_child=0"),
        trees(r"right_child=\S+", "right_child=-999"),
        trees(r"leaf_value=\S+", "leaf_value=nan"),
        trees(r"threshold=\S+ ", "threshold="),
        trees(r"decision_type=\d+", "decision_type=1"),
        trees(r"num_leaves=\d+", "num_leaves=2000000000"),
        trees(r"max_feature_idx=", "max_feature_idx=1"),
        ("network/head.weight", lambda a: a * np.nan),
        ("network/own.weight", lambda a: a[:, 1:]),
        ("network/own.bias", lambda a: a.astype(np.int32)),
        ("network/scale", lambda a: a * 0),
        ("features/knots", lambda a: a[:, :-1]),
        ("features/knots", lambda a: a[:, ::-1]),
        ("features/flagged", lambda a: a + 99),
        ("structure/categorical", lambda a: a[1:]),
        header(settings={"depth": 3}),
        header(settings={"rho": 7}),
        header(layout={"group_of": [0, 5]}),
        header(layout={"timed": True}),
        header(weights=[1.0]),
        header(bias=float("nan")),
        header(threshold="high"),
        header(repeating=[77]),
        header(ratios=[[0, 1]]),
        header(format="other"),
    ],
)
def test_valid_checksums_and_bad_contents(saved, entry, change):
    rewrite(saved, **{entry: change(np.load(saved)[entry])})
    with pytest.raises(ValueError, match=f"{saved} is damaged"):
        BLSDetector.load(saved)


@pytest.mark.parametrize("least", [5, 5000])  # The second allows no split.
def test_checked_trees_predict_as_lightgbm_does(least):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 4))
    y, x[rng.random(x.shape) < 0.1] = x[:, 0] > x[:, 1], np.nan
    y |= np.isnan(x[:, 2])  # This takes an infinite threshold.
    settings = {"objective": "binary", "verbosity": -1, "min_data_in_leaf": least}
    grown = lightgbm.train(settings, lightgbm.Dataset(x, y), 9)
    checked = lightgbm.Booster(model_str=checked_text(grown.model_to_string(), 4))
    assert np.array_equal(checked.predict(x), grown.predict(x))
    other = lightgbm.train(settings, lightgbm.Dataset(x, x[:, 3] > 0), 4)
    both = sum(each.predict(x, raw_score=True) for each in (grown, other))
    logits = Trees.of(grown, other).logits(torch.from_numpy(x))
    assert logits.numpy() == pytest.approx(both, abs=1e-6)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-99], lambda b: b[:9000] + b"?" * 9 + b[9009:]],
)
def test_a_damaged_file(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        BLSDetector.load(saved)


def test_an_interrupted_save_keeps_the_earlier_file(detector, saved, monkeypatch):
    def interrupt(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez_compressed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        detector.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
