from pathlib import Path

import polars as pl
from torch.testing import assert_close

from torch_bls import BLSDetector
from torch_bls.detector import read_tables

V1, V2 = (Path(__file__).with_name(name) for name in ("v1", "v2"))


def assert_scores(detector, data, folder):
    wanted = pl.read_csv(folder / "scores.csv")["score"].to_torch()
    assert_close(detector.predict_proba(data).double(), wanted, rtol=0, atol=1e-5)


def test_version_1_gives_the_scores_that_it_gave(tmp_path):
    migrated = BLSDetector.load(V1 / "detector.npz")
    migrated.save(tmp_path / "version_2.npz")
    for detector in (migrated, BLSDetector.load(tmp_path / "version_2.npz")):
        data = read_tables(V1 / "nodes.csv", V1 / "edges.csv", schema=detector.schema)
        assert data.schema.features == ["amount", "country", "device", "opened", "risk"]
        assert_scores(detector, data, V1)


def test_version_2_gives_the_scores_that_it_gave():
    detector = BLSDetector.load(V2 / "detector.npz")
    join = [(V2 / "lines.csv", "order=id")]
    data = read_tables(V2 / "nodes.csv", join=join, schema=detector.schema)
    assert_scores(detector, data, V2)
