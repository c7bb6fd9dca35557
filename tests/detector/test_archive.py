import json
import os

import numpy as np
import pytest
import torch

from torch_bls import BLSDetector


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


def test_another_version(saved):
    header = json.loads(np.load(saved)["header"].tobytes()) | {"version": 2}
    rewrite(saved, header=np.frombuffer(json.dumps(header).encode(), np.uint8))
    with pytest.raises(ValueError, match=r"version 2, but .* version 1"):
        BLSDetector.load(saved)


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
