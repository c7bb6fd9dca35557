"""Which column is the time, how long labels take, and what was filled in later."""

import datetime

import numpy as np
import polars as pl
import pytest
import torch

from torch_bls.detector import read_tables
from torch_bls.detector.features.labels import hold_out
from torch_bls.detector.tables.spans import read_delay, round_down, spell_span

TIME = pl.col("time")
DAY = TIME.dt.date()


@pytest.fixture(scope="module")
def rows(payments):
    seconds = pl.duration(seconds=pl.int_range(pl.len()) * 61 % 3600)
    return payments[::3].with_columns(TIME + seconds)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"paid": TIME}, "dates 'paid'.* --time paid,"),
        ({"a": DAY, "b": TIME}, "dates 'a', 'b'"),
        ({"day": DAY.dt.to_string("%Y%m%d").cast(int)}, "--time day,"),
        ({"created_at": TIME.dt.epoch("ms")}, "--time created_at,"),
        ({"date": TIME.dt.epoch("s") / 86400 + 25569}, "--time date,"),
        ({"date": DAY, "time": TIME.dt.time()}, "--time date,time"),
        ({"date": DAY, "time": TIME.dt.hour()}, "'time' of numbers"),
        ({"time": TIME.dt.to_string("%H:%M")}, "clock times.* --time DAY,time"),
        ({"time": TIME.dt.to_string("%H%M%S").cast(int)}, "clock times"),
    ],
)
def test_an_unnamed_time_is_asked_for(rows, columns, message):
    rows = rows.select(pl.exclude("time"), **columns)
    with pytest.raises(ValueError, match=message):
        read_tables(rows)
    assert "node_time" not in read_tables(rows, time="None")


@pytest.mark.parametrize("day", ["%Y-%m-%d", "%d.%m.%Y", "%Y%m%d"])
@pytest.mark.parametrize("clock", ["%T", "%H%M%S", "%-H%M%S", "%I:%M:%S %p"])
def test_a_day_and_a_clock_make_one_time(rows, day, clock):
    split = rows.with_columns(
        date=TIME.dt.to_string(day), time=TIME.dt.to_string(clock)
    )
    data, whole = read_tables(split, time="Date, Time"), read_tables(rows)
    assert torch.equal(data.node_time, whole.node_time)
    assert data.schema.features == whole.schema.features
    assert read_tables(split[:1], schema=data.schema).node_time == whole.node_time[0]


@pytest.mark.parametrize(
    ("time", "message"),
    [
        ("clock", "--time DAY,CLOCK"),
        ("time,clock", "has a time of day already"),
        ("date,amount", "a clock is written like"),
        ("amount,clock", "must hold dates"),
        ("date,clock,time", "one column, or DAY,CLOCK"),
    ],
)
def test_a_time_that_is_none(rows, time, message):
    with pytest.raises(ValueError, match=message):
        read_tables(rows.with_columns(date=DAY, clock=TIME.dt.time()), time=time)


def test_delays():
    spelt = "7d", " 1W", "168 hours", "10080min", datetime.timedelta(days=7)
    assert {read_delay(each, dates=True) for each in spelt} == {7 * 86400}
    assert [read_delay(each, dates=False) for each in (5000, "2.5", 0)] == [
        5000,
        2.5,
        0,
    ]
    for given, dates, message in (
        (7, True, "needs a unit"),
        ("7d", False, "plain numbers"),
        ("3m", True, "no length of time"),
        (-1, False, "no length of time"),
        (float("nan"), False, "no length of time"),
    ):
        with pytest.raises(ValueError, match=message):
            read_delay(given, dates)
    assert [round_down(x, False) for x in (0, 0.3, 1000, 4999)] == [0, 0.2, 1000, 2000]
    said = [spell_span(x, True) for x in (0, 90, 3600, 17.4 * 86400)]
    assert said == ["0 seconds", "1.5 minutes", "1 hour", "17 days"]


def test_a_delay_needs_times(rows):
    with pytest.raises(ValueError, match="Name them with --time"):
        read_tables(rows.drop("time"), label_delay="7d")


SOME_FRAUDS = (pl.col("label") == 1) & (pl.int_range(pl.len()) % 3 == 0)


@pytest.mark.parametrize("time", ["time", "none"])
@pytest.mark.parametrize(
    "column",
    [
        pl.when(SOME_FRAUDS).then(pl.col("amount")),
        pl.when(SOME_FRAUDS).then(pl.col("terminal")).otherwise(-1),
        pl.when(SOME_FRAUDS).then(pl.lit("stolen")).otherwise(pl.lit("ok")),
        pl.when(SOME_FRAUDS).then(DAY),
    ],
)
def test_a_column_that_is_set_only_for_frauds_stops_the_fit(rows, column, time):
    rows = rows.with_columns(Dispute=column)
    with pytest.raises(ValueError, match=r"'dispute' is set only .* --trust dispute"):
        read_tables(rows, time=time)
    assert "dispute" in read_tables(rows, time=time, trust=["Dispute"]).schema.features
    assert (
        "dispute" not in read_tables(rows, time=time, ignore="dispute").schema.features
    )


@pytest.mark.parametrize("time", ["time", "none"])
@pytest.mark.parametrize("copies", [1, 2])
def test_so_does_a_table_of_chargebacks(rows, time, copies):
    join = [
        (
            pl.concat([rows.filter(SOME_FRAUDS).select("id", fee="amount")] * copies),
            "id",
        )
    ]
    with pytest.raises(ValueError, match="'fee' is set only for frauds"):
        read_tables(rows, time=time, join=join)
    read_tables(rows, time=time, join=join, trust=["fee"])


def test_a_strong_or_a_rare_column_does_not(rows):
    rare = pl.Series([None] * len(rows), dtype=int).scatter(
        (rows["label"] == 1).arg_true()[:2], 1
    )
    rows = rows.with_columns(pl.col("amount") + 1000 * pl.col("label"), rare=rare)
    assert {"amount", "rare"} <= set(read_tables(rows).schema.features)


def test_a_date_after_the_rows_time_stops_the_fit(rows):
    later = rows.with_columns(settled=DAY + pl.duration(days=pl.col("terminal") % 3))
    with pytest.raises(ValueError, match=r"'settled': .* after their rows' 'time'"):
        read_tables(later)
    with pytest.raises(ValueError, match="'settled'"):
        read_tables(
            rows, join=[(later.select("terminal", "time", "settled"), "terminal")]
        )
    read_tables(later, trust=["settled"])
    read_tables(rows.with_columns(time=DAY, entered=TIME))  # within the same day


@pytest.mark.parametrize("has_id", [True, False])
def test_copies_stay_on_one_side(rows, has_id):
    copies = pl.concat([rows.drop("id", "time")] * 3)
    data = read_tables(copies.with_row_index("id") if has_id else copies)
    held_out = hold_out(data, data.y, 0.2, 0).view(3, -1)
    assert (held_out == held_out[0]).all()
    assert 0.18 < held_out.float().mean() < 0.22


def test_rows_that_agree_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    rows = {
        name: rng.integers(size, size=900) for name, size in (("age", 60), ("sex", 2))
    }
    assert "group" not in read_tables(pl.DataFrame(rows | {"label": [0, 0, 1] * 300}))
