"""A score depends on nothing later than its row, and on no young label."""

import copy

import numpy as np
import polars as pl
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.metrics import auc

DELAY, SIZE = 6, 500
SHAPES = ["links", "edges", "undated edges", "transfers"]


def make(shape):
    rng = np.random.default_rng(0)

    def table(size, **keys):
        columns = {name: rng.integers(count, size=size) for name, count in keys.items()}
        return pl.DataFrame(columns).with_columns(
            time=rng.integers(100, size=size), amount=rng.lognormal(size=size)
        )

    nodes = table(SIZE, src=30, dst=30, shop=25).with_row_index("id")
    chance = 0.05 + 0.6 * (nodes["shop"] < 4) + 0.3 * (nodes["amount"] > 2)
    nodes = nodes.with_columns(label=(chance > pl.Series(rng.random(SIZE))).cast(int))
    tables = {
        "nodes": nodes,
        "child": table(900, shop=25),
        "parent": table(25, size_class=3).with_row_index("shop"),
    }
    if shape.endswith("edges"):
        edges = table(4000, src=SIZE + 20, dst=SIZE + 20)
        tables["edges"] = edges if shape == "edges" else edges.drop("time")
    return tables


def read(shape, tables, **options):
    given = [tables["nodes"], tables.get("edges")]
    join = [(tables["child"], "shop"), (tables["parent"], "shop")]
    options = options or {"link": ["shop"], "label_delay": DELAY}
    return read_tables(
        *given[:: -1 if shape == "transfers" else 1], join=join, **options
    )


def until(tables, moment):
    early = {
        name: table.filter(pl.col("time") <= moment) if "time" in table else table
        for name, table in tables.items()
    }
    if "edges" in tables and "time" not in tables["edges"]:
        later = (
            tables["nodes"].filter(pl.col("time") > moment)["id"].cast(int).implode()
        )
        ends = pl.any_horizontal(pl.col("src", "dst").is_in(later))
        early["edges"] = tables["edges"].filter(~ends)
    return early


def flipped(tables, since):
    label = (
        pl.when(pl.col("time") >= since).then(1 - pl.col("label")).otherwise("label")
    )
    return tables | {"nodes": tables["nodes"].with_columns(label=label)}


@pytest.fixture(scope="module", params=SHAPES)
def case(request, tmp_path_factory, _short_training):
    """Also a way to score tables without the stored history, which has every row."""
    shape, tables = request.param, make(request.param)
    detector, folder = (
        BLSDetector().fit(read(shape, tables)),
        tmp_path_factory.mktemp("m"),
    )
    detector.save(folder)
    (folder / "model.history.npz").unlink()
    alone = BLSDetector.load(folder)

    def score(tables, detector=alone):
        return detector.predict_proba(read(shape, tables, schema=detector.schema))

    return shape, tables, detector, score


@pytest.mark.parametrize("moment", [3, 40, 77, 98])
def test_later_rows_and_young_labels_change_no_score(case, moment):
    _, tables, detector, score = case
    full, time = detector.predict_proba(), tables["nodes"]["time"].to_torch()
    assert torch.equal(score(until(tables, moment)), full[time <= moment])
    changed = score(flipped(tables, moment - DELAY))
    assert torch.equal(changed[time <= moment], full[time <= moment])
    assert not torch.equal(changed, full)


def test_young_labels_and_the_order_of_rows_change_no_fit(case):
    shape, tables, detector, _ = case
    other = flipped(tables, tables["nodes"]["time"].max() - DELAY)
    other = {
        name: t.sample(fraction=1, shuffle=True, seed=0) for name, t in other.items()
    }
    score = BLSDetector().fit(read(shape, other)).predict_proba()
    assert torch.equal(score, detector.predict_proba()[other["nodes"]["id"].to_list()])


def test_day_by_day_gives_the_scores_of_the_whole(case):
    shape, tables, detector, score = case
    daily = copy.copy(detector)
    daily._history = detector._history.empty(detector.schema)
    time, start = tables["nodes"]["time"].to_torch(), -1
    for end in (50, 51, 80, 99):
        new = until(tables, end)
        new |= {
            k: t.filter(pl.col("time") > start) for k, t in new.items() if "time" in t
        }
        wanted = detector.predict_proba()[(time > start) & (time <= end)]
        assert torch.equal(score(new, daily), wanted)
        daily.update(read(shape, new, schema=daily.schema))
        start = end
    # Tables that come again replace themselves.
    assert torch.equal(score(tables, daily), detector.predict_proba())


def test_a_card_that_is_blocked_after_its_fraud_gives_nothing_away():
    rng, size = np.random.default_rng(0), 6000
    rows = pl.DataFrame(
        {
            "time": np.arange(size),
            "card": np.arange(size) // 40 + rng.integers(60, size=size),
            "label": (rng.random(size) < 0.06).astype(int),
        }
    )
    rows = rows.filter(
        pl.col("label").cum_sum().shift(1, fill_value=0).over("card") == 0
    )
    data = read_tables(rows, link=["card"], label_delay=50)
    data.test_mask = data.node_time > 3500
    score = BLSDetector().fit(data).predict_proba()
    assert abs(auc(data.y[data.test_mask], score[data.test_mask]) - 0.5) < 0.1


@pytest.fixture(scope="module")
def timed_graph(graph, _short_training):
    rng = torch.Generator().manual_seed(0)
    one_way = torch.rand(graph.num_edges, generator=rng) < 0.7
    data = Data(graph.x, graph.edge_index[:, one_way], y=graph.y)
    data.key, data.categorical = torch.arange(graph.num_nodes), graph.categorical
    data.node_time = torch.randint(100, (data.num_nodes,), generator=rng)
    data.edge_time = torch.randint(60, (data.num_edges,), generator=rng)
    return data, BLSDetector(label_delay=DELAY).fit(data)


@pytest.mark.parametrize("moment", [20, 55, 90])
def test_a_graph_with_times(timed_graph, moment):
    data, detector = timed_graph
    full, is_early = detector.predict_proba(), data.node_time <= moment
    early = data.edge_subgraph(data.edge_time <= moment).subgraph(is_early)
    assert_close(detector.predict_proba(early), full[is_early], rtol=0, atol=1e-6)
    other = copy.copy(data)
    other.y = data.y.where(data.node_time < moment - DELAY, 1)
    changed = detector.predict_proba(other)
    assert torch.equal(changed[is_early], full[is_early])
    assert (changed - full)[~is_early].mean() > 0


def test_young_labels_change_no_fit_of_a_graph(timed_graph):
    data, detector = timed_graph
    other = copy.copy(data)
    other.y = data.y.where(data.node_time < 99 - DELAY, 1 - data.y)
    score = BLSDetector(label_delay=DELAY).fit(other).predict_proba()
    assert torch.equal(score, detector.predict_proba())
    del other.node_time
    with pytest.raises(ValueError, match="needs 'node_time'"):
        detector.predict_proba(other)


def test_the_assumed_delay_is_said(payments):
    data = read_tables(payments, link=["terminal"])
    with pytest.warns(UserWarning, match="assumed to take 10 days"):
        assert BLSDetector().fit(data).label_delay == 10 * 86400
    with pytest.raises(ValueError, match="different label delays"):
        BLSDetector(label_delay="2d").fit(read_tables(payments, label_delay="3d"))
    with pytest.raises(ValueError, match="younger than the label delay do not count"):
        BLSDetector(label_delay="9w").fit(data)
