from pathlib import Path

import polars as pl
from torch.testing import assert_close

from torch_bls import BLSDetector
from torch_bls.detector import read_tables

V1 = Path(__file__).with_name("v1")


def test_version_1_gives_the_scores_that_it_gave():
    detector = BLSDetector.load(V1 / "detector.npz")
    data = read_tables(V1 / "nodes.csv", V1 / "edges.csv", schema=detector.schema)
    wanted = pl.read_csv(V1 / "scores.csv")["score"].to_torch()
    assert_close(detector.predict_proba(data).double(), wanted, rtol=0, atol=1e-5)
