"""Features of the past, against plain loops over the rows."""

import math
import statistics

import numpy as np
import polars as pl
import pytest

from torch_bls.detector import read_tables
from torch_bls.detector.features.past import as_matrix
from torch_bls.detector.features.past_choice import choose_past
from torch_bls.detector.features.windows import LATEST
from torch_bls.detector.tables.history import History

SIZE, DELAY, NAN = 160, 4, math.nan


@pytest.fixture(params=range(3))
def rows(request):
    rng = np.random.default_rng(request.param)
    return pl.DataFrame(
        {
            "id": range(SIZE),
            "time": rng.integers(60, size=SIZE),
            "src": rng.integers(4, size=SIZE),
            "dst": pl.Series(rng.integers(6, size=SIZE)),
            "amount": pl.Series(rng.lognormal(size=SIZE)).scatter([3, 50], None),
            "label": rng.choice([1, 0, -1], SIZE, p=[0.5, 0.35, 0.15]),
        }
    )


def prob(row):
    return (row * 37 % 101) / 101


def described(data, number):
    """A relation's spans, and its features for every row, in their order."""
    history = History.of(data, data.y)
    past = choose_past(history, DELAY, ["amount"], "all")
    relation = past.relations[number]
    with np.errstate(all="ignore"):
        features = [
            each
            for each in past.features(history, np.arange(SIZE), prob)
            if each.topic.startswith(f"{relation.ours} {relation.title} ")
            and each.facts["title"] == relation.title
        ]
    return relation.spans, features


def mean(values):
    values = [value for value in values if value is not None]
    return statistics.mean(values) if values else NAN


def expected(row, events, spans, has_amount=True):
    """An event has a ``time``, an ``amount``, and the row that it stands for."""
    now, own = row["time"], row["amount"] or NAN
    seen = [e for e in events if e["time"] <= now]
    windows = [[e for e in seen if e["time"] > now - span] for span in spans]
    earlier = [e for e in seen if e["time"] < now]
    found = [*map(len, windows), now - max((e["time"] for e in earlier), default=NAN)]
    usual = mean(e["amount"] for e in earlier)
    found += [usual] + [own / usual] * has_amount
    for window in windows:
        recent = mean(e["amount"] for e in window)
        found += [recent, recent / usual] + [own / recent] * has_amount

    known = [
        (max(e["time"], e["row_time"] + DELAY + 1e-9), e["label"])
        for e in seen
        if e["label"] >= 0 and e["row_time"] + DELAY < now
    ]
    for span in (*spans, math.inf):
        labels = [label for time, label in known if time > now - span]
        found.append(sum(labels) / (len(labels) + 1) if labels else NAN)
    fraud, benign = (
        max((time for time, label in known if label == wanted), default=NAN)
        for wanted in (1, 0)
    )
    run = [time for time, _ in known if not time <= benign]
    found += [now + DELAY - fraud, now + DELAY - benign, len(run) if known else NAN]
    found.append(now + DELAY - min(run, default=NAN))

    others = [e for e in seen if e["id"] != row["id"] and e["row_time"] <= now]
    times = sorted((max(e["time"], e["row_time"]) for e in others), reverse=True)
    for count in LATEST:
        first = min(times[:count], default=0)
        latest = (e for e in others if max(e["time"], e["row_time"]) >= first)
        found.append(mean(prob(e["id"]) for e in latest))
    return found


def assert_matches(features, wanted):
    found = as_matrix(iter(features)).numpy()
    assert found == pytest.approx(np.array(wanted), rel=1e-4, abs=1e-5, nan_ok=True)


def test_linked_rows(rows):
    rows = rows.with_columns(pl.col("dst").replace(5, None))
    spans, features = described(read_tables(rows, link=["dst"], ignore=["src"]), 0)
    events = rows.with_columns(row_time="time").to_dicts()
    wanted = [
        expected(row, [e for e in events if e["dst"] == row["dst"]], spans)
        if row["dst"] is not None
        else [NAN] * len(features)
        for row in events
    ]
    assert len(spans) > 2
    assert_matches(features, wanted)


@pytest.mark.parametrize("number", range(4))
def test_transfers_in_both_roles(rows, number):
    ours, theirs = (("src", "dst")[bit] for bit in divmod(number, 2))
    spans, features = described(read_tables(edges=rows), number)
    events = rows.with_columns(row_time="time").to_dicts()
    wanted = [
        expected(row, [e for e in events if e[theirs] == row[ours]], spans)
        for row in events
    ]
    assert_matches(features, wanted)


@pytest.mark.parametrize("is_dated", [True, False])
def test_edges_stand_for_the_row_at_their_other_end(rows, is_dated):
    rng = np.random.default_rng(0)
    source, target = rng.integers(SIZE, size=(2, 1500))
    edges = pl.DataFrame({"src": source, "dst": target, "amount": rng.random(1500)})
    times = rows["time"][target] if not is_dated else rng.integers(60, size=1500)
    nodes, dated = rows.drop("src", "dst"), edges.with_columns(time=times)
    spans, features = described(read_tables(nodes, dated if is_dated else edges), 0)
    peers = nodes.select("id", "label", row_time="time")
    events = dated.join(peers, left_on="dst", right_on="id", coalesce=False)
    events = events.filter(pl.col("src") != pl.col("dst")).to_dicts()
    wanted = [
        expected(row, [e for e in events if e["src"] == row["id"]], spans, False)
        for row in nodes.to_dicts()
    ]
    assert_matches(features, wanted)


def test_a_huge_amount_leaves_the_other_keys_exact(rows):
    plain = read_tables(rows, link=["dst"])
    rows[0, "amount"] = 1e300
    first, second = (
        as_matrix(iter(described(data, 0)[1]))[
            (rows["dst"] != rows[0, "dst"]).to_torch()
        ]
        for data in (plain, read_tables(rows, link=["dst"]))
    )
    assert np.array_equal(first, second, equal_nan=True)


def test_the_spans_follow_the_data(rows):
    slow = rows.with_columns(pl.col("time") * 1000)
    quick, slow = (described(read_tables(r, link=["dst"]), 0)[0] for r in (rows, slow))
    assert slow == [1000 * span for span in quick]
    assert quick[0] <= 2
    assert 10 <= quick[-1] <= 20


def test_a_phrase_counts_what_was_known(rows):
    spans, features = described(read_tables(rows, link=["dst"]), 0)
    row = rows["time"].arg_max()
    now, span = rows[row, "time"], spans[-1] + DELAY
    age = now - pl.col("time")
    labels = rows.filter(age > DELAY, age <= span, dst=rows[row, "dst"])["label"]
    frauds, known = (labels == 1).sum(), (labels >= 0).sum()
    phrase = (
        f"dst 3: {frauds} fraud{'s' * (frauds != 1)} in {span:g} time units, among "
        f"{known} labelled row{'s' * (known != 1)}"
    )
    said = {each.say(row, False, "dst 3") for each in features}
    assert phrase in said
    every = [each.say(n, False, "") for each in features for n in range(SIZE)]
    assert not [phrase for phrase in every if "nan" in phrase or "inf" in phrase]
