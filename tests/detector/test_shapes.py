"""Links, edge columns, joins and edge tables alone, against plain loops."""

import itertools
import math
import statistics

import numpy as np
import polars as pl
import pytest
import torch
from torch.testing import assert_close

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.tables.links import REACH, link_rows
from torch_bls.detector.tables.read import every_column
from torch_bls.metrics import auc

SIZE = 80


@pytest.fixture(autouse=True)
def _several_parts(monkeypatch):
    monkeypatch.setattr("torch_bls.detector.tables.summaries._PART", 70)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def nodes(rng):
    return pl.DataFrame(
        {
            "id": range(SIZE),
            "label": [0, 1] * (SIZE // 2),
            "at": rng.integers(30, size=SIZE),
            "shop": pl.Series(rng.integers(6, size=SIZE)).replace(5, None),
            "spend": rng.lognormal(size=SIZE),
        }
    )


@pytest.fixture
def edges(rng):
    return pl.DataFrame(
        {
            "src": rng.integers(SIZE, size=300),
            "dst": rng.integers(SIZE - 9, size=300),
            "time": rng.integers(30, size=300),
            "amount": pl.Series(1e9 + rng.normal(size=300)).scatter(
                range(0, 300, 7), None
            ),
            "way": rng.choice(["cash", "card", "wire"], 300),
        }
    )


def column(data, name):
    return next(f.values.tolist() for f in every_column(data) if f.name == name)


def shuffled(frame):
    return frame.sample(fraction=1, shuffle=True, seed=0)


def check_summaries(data, suffix, groups):
    def each(statistic, empty=math.nan):
        amounts = (rows["amount"].drop_nulls().to_list() for rows in groups)
        return [statistic(values) if values else empty for values in amounts]

    expected = {
        "count": [len(rows) for rows in groups],
        "total amount": each(sum, 0),
        "mean amount": each(statistics.mean),
        "least amount": each(min),
        "most amount": each(max),
        "spread of amount": each(statistics.pstdev),
        "distinct way": [len(set(rows["way"])) for rows in groups],
        "share of 'cash' in way": [
            list(rows["way"]).count("cash") / (len(rows) or math.nan) for rows in groups
        ],
    }
    for name, values in expected.items():
        found = column(data, f"{name} {suffix}")
        assert found == pytest.approx(values, rel=1e-12, abs=1e-6, nan_ok=True), name
    kinds = [frozenset(rows["way"]) for rows in groups]
    codes = np.nan_to_num(column(data, f"combination of way {suffix}")).tolist()
    assert (
        len(set(zip(kinds, codes, strict=True))) == len(set(kinds)) == len(set(codes))
    )


@pytest.mark.parametrize("time", [None, "at"])
def test_edges_and_children_are_summarised(nodes, edges, time):
    child = edges.select(pl.exclude("src", "dst"), store=pl.col("src") % 7 * 1.0)
    data = read_tables(nodes, edges, time=time, join=[(child, "Store=shop")])

    def groups(table, theirs, ours):
        until = nodes["at"] if time else [math.inf] * SIZE
        return [
            table.filter(pl.col(theirs).eq_missing(key), pl.col("time") <= moment)
            for key, moment in zip(nodes[ours], until, strict=True)
        ]

    check_summaries(data, "sent", sent := groups(edges, "src", "id"))
    check_summaries(data, "received", groups(edges, "dst", "id"))
    check_summaries(data, "by shop", groups(child, "store", "shop"))
    assert column(data, "distinct accounts sent") == [len(set(g["dst"])) for g in sent]


def test_each_value_against_its_group(nodes):
    expected = [
        math.nan if shop is None else spend / nodes.filter(shop=shop)["spend"].median()
        for *_, shop, spend in nodes.rows()
    ]
    data = read_tables(nodes, link=["shop"])
    found = column(data, "spend over the usual of same shop")
    assert found == pytest.approx(expected, nan_ok=True)


def test_a_parent_is_looked_up(nodes):
    shops = pl.DataFrame({"shop": [3, None, 1, 9], "size": [30, 5, 10, 90], "label": 1})
    data = read_tables(nodes, join=[(shops, "shop")])
    expected = [{3: 30, 1: 10}.get(shop, math.nan) for shop in nodes["shop"]]
    assert column(data, "size of shop") == pytest.approx(expected, nan_ok=True)
    assert "column 'label': it is named like a label" in data.notes
    with pytest.raises(ValueError, match="row 1: '3' is the key of an earlier row"):
        read_tables(nodes, join=[([shops, shops], "shop")], schema=data.schema)
    with pytest.raises(ValueError, match="none of its values is among"):
        read_tables(nodes, join=[(shops[3:], "shop")])


def test_one_row_is_scored_with_empty_further_tables(nodes, edges):
    def read(rows, size, **options):
        join = [(edges[:size], "src=id"), (nodes[:size].select("id", "spend"), "id")]
        return read_tables(rows, edges[:size], join=join, **options)

    fitted = read(nodes, 300, link=["shop"], time="at")
    data = read(nodes[:1], 0, schema=fitted.schema)
    assert column(data, "count sent") == column(data, "total amount by id") == [0]
    assert math.isnan(column(data, "spend of id")[0])


def test_several_dates_in_a_child_are_not_guessed(nodes):
    nodes = nodes.with_columns(time=pl.col("at").cast(pl.Date))
    child = pl.concat([nodes.select("id", sent="time", paid="time")] * 2)
    with pytest.raises(ValueError, match=r"dates 'paid', 'sent'. Name the one"):
        read_tables(nodes, join=[(child, "id")])


@pytest.mark.parametrize("has_id", [True, False])
def test_the_order_of_rows_changes_nothing(nodes, edges, has_id):
    def read(arrange):
        rows = arrange(nodes if has_id else nodes.drop("id"))
        join = [(arrange(edges), "src=shop")]
        data = read_tables(
            rows, arrange(edges) if has_id else None, link=["shop"], join=join
        )
        order = data.key.argsort()
        return data.x[order], data.y[order], data.key[data.edge_index].unique(dim=1)

    assert_close(read(shuffled), read(lambda t: t), rtol=0, atol=0, equal_nan=True)


def test_accounts_that_only_the_edges_name(nodes, edges):
    data = read_tables(nodes[:60], edges)
    assert data.ids[data.edge_index[0].numpy()].cast(int).to_list() == list(
        edges["src"]
    )
    assert torch.equal(data.background_mask, torch.arange(data.num_nodes) >= 60)
    assert f"{data.num_nodes - 60} accounts appear only in the edges" in data.notes
    # A list of frauds says nothing about an account that the others lack.
    frauds = read_tables(nodes.select("id", "label").filter(label=1)[:25], edges)
    assert not frauds.background_mask.any()
    with pytest.raises(ValueError, match=r"No edge of .* has an end among"):
        read_tables(nodes, edges.with_columns(pl.col("src", "dst") + 500))


def test_unused_columns_are_listed(nodes, edges):
    memo = pl.format("paid for order number {}", "id")
    nodes = nodes.with_columns(memo=memo, blank=None, row_id=pl.col("id") + 9)
    data = read_tables(nodes, edges.with_columns(is_fraud=0), ignore=["way", "at"])
    assert data.notes.splitlines() == [
        "Not used in the nodes table, column 'at': ignored",
        "Not used in the nodes table, column 'blank': it is empty",
        "Not used in the nodes table, column 'memo': free text is not read",
        "Not used in the nodes table, column 'row_id': it only identifies the rows",
        "Not used in the edges table, column 'is_fraud': it is named like a label, and "
        "would give the labels away",
        "Not used in the edges table, column 'way': ignored",
    ]
    assert not [
        name for name in data.schema.features if "fraud" in name or "way" in name
    ]


def test_transfers_are_linked_through_their_accounts(edges):
    edges = edges.with_columns(label=pl.col("time") % 2)
    data, ends = (
        read_tables(edges=edges, time="none"),
        edges.select("src", "dst").rows(),
    )
    pairs = list(itertools.permutations(range(300), 2))
    for kind, (theirs, ours) in enumerate([(0, 0), (1, 1), (1, 0), (0, 1)]):
        found = data.edge_index[:, data.edge_type == kind].t().tolist()
        expected = {(j, i) for j, i in pairs if ends[j][theirs] == ends[i][ours]}
        assert {(j, i) for j, i in found if i != j} == expected
    received = [len(edges.filter(dst=sender)) for sender, _ in ends]
    assert column(data, "count received by src") == received


def test_an_edge_table_alone_learns_from_the_other_role(rng):
    # Money that comes from an account which was paid a large sum is fraud.
    source, target = rng.integers(400, size=(2, 1200))
    amount = rng.lognormal(size=1200)
    label = np.isin(source, target[amount > 6])
    edges = pl.DataFrame(
        {"src": source, "dst": target, "amount": amount, "label": label}
    )
    data = read_tables(edges=edges)
    data.test_mask = torch.arange(1200) >= 900
    score = BLSDetector().fit(data).predict_proba()
    assert auc(data.y[900:], score[900:]) > 0.95


def test_labels_on_the_edges_get_the_remedy(nodes, edges):
    edges, accounts = edges.with_columns(label=pl.col("time") % 2), nodes.drop("label")
    with pytest.raises(ValueError, match="--join FILE id=src --join FILE id=dst"):
        read_tables(accounts, edges)
    data = read_tables(edges=edges, join=[(accounts, "id=src"), (accounts, "id=dst")])
    assert column(data, "spend of dst") == nodes["spend"][edges["dst"]].to_list()


def test_small_groups_become_cliques():
    sizes = {0: 1, 1: 2, 2: 7, 3: 2 * REACH, 4: 2 * REACH + 1, -1: 5}
    values = [value for value, size in sizes.items() for _ in range(size)]
    pairs = itertools.permutations(range(len(values)), 2)
    expected = [[i, j] for i, j in pairs if values[i] == values[j] >= 0]
    edges = link_rows(torch.tensor(values), torch.randperm(len(values)))
    assert sorted(edges.t().tolist()) == expected


def test_a_large_group_stays_linear():
    size = 50_000
    order = torch.randperm(size)
    source, target = order.argsort()[link_rows(torch.zeros_like(order), order)]
    assert (target.bincount() == 2 * REACH).all()
    steps = ((source - target + REACH) % size - REACH).unique().tolist()
    assert steps == [step for step in range(-REACH, REACH + 1) if step]
