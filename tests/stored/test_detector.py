from pathlib import Path

import numpy as np
import polars as pl
from torch.testing import assert_close

from torch_bls import BLSDetector
from torch_bls.detector import read_tables

V1, V2, V3 = (Path(__file__).with_name(name) for name in ("v1", "v2", "v3"))
TABLES = "nodes", "edges"


def assert_scores(detector, data, folder):
    wanted = pl.read_csv(folder / "scores.csv")["score"].to_torch()
    assert_close(detector.predict_proba(data).double(), wanted, rtol=0, atol=1e-5)


def test_version_1_gives_the_scores_that_it_gave(tmp_path):
    migrated = BLSDetector.load(V1 / "detector.npz")
    migrated.save(tmp_path / "again.npz")
    for detector in (migrated, BLSDetector.load(tmp_path / "again.npz")):
        data = read_tables(V1 / "nodes.csv", V1 / "edges.csv", schema=detector.schema)
        assert data.schema.features == ["amount", "country", "device", "opened", "risk"]
        assert_scores(detector, data, V1)


def test_version_2_gives_the_scores_that_it_gave():
    detector = BLSDetector.load(V2 / "detector.npz")
    join = [(V2 / "lines.csv", "order=id")]
    data = read_tables(V2 / "nodes.csv", join=join, schema=detector.schema)
    assert_scores(detector, data, V2)


def test_version_1_with_times_scores_without_the_future():
    detector = BLSDetector.load(V1 / "timed_detector.npz")
    nodes, edges = (pl.read_csv(V1 / f"{n}.csv", infer_schema=False) for n in TABLES)
    data = read_tables(nodes, edges, schema=detector.schema)
    score, is_early = (
        detector.predict_proba(data),
        data.node_time <= data.node_time.median(),
    )
    before = pl.read_csv(V1 / "timed_scores.csv")["timed_detector"]
    assert np.corrcoef(score, before)[0, 1] > 0.6

    assert detector.reasons(score.argmax(), data)["reason"].len() == 3

    early = nodes.filter(is_early.numpy())
    ends = pl.col("src", "dst").is_in(early["id"].implode())
    edges = edges.filter(pl.all_horizontal(ends))
    alone = detector.predict_proba(read_tables(early, edges, schema=detector.schema))
    assert_close(alone, score[is_early], rtol=0, atol=1e-6)


def test_version_3_scores_new_rows_after_its_history():
    detector = BLSDetector.load(V3 / "detector.npz")
    assert_scores(detector, read_tables(V3 / "nodes.csv", schema=detector.schema), V3)
