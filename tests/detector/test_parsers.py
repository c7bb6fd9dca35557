import datetime
import random

import pandas as pd
import polars as pl
import pytest
import torch

from torch_bls.detector import read_tables

SIZE = 60


def table(**columns):
    """Repeats each column's cells to fill a labelled table."""
    filled = {name: (list(cells) * SIZE)[:SIZE] for name, cells in columns.items()}
    return {"id": range(SIZE), "label": [0, 1] * (SIZE // 2)} | filled


def fit(**columns):
    return read_tables(pl.DataFrame(table(**columns)), time="none")


def score(fitted, **columns):
    size = max(map(len, columns.values()))
    return read_tables(pl.DataFrame(table(**columns)), schema=fitted.schema).x[:size]


def day(*parts):
    return datetime.datetime(*parts, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("fitted", "scored", "expected"),
    [
        ("1.100,50", "1.100", 1100),
        ("1.100,50", "1,100", 1.1),
        ("1,100.50", "1.100", 1.1),
        ("1,100.50", "1,100", 1100),
        ("1.100,50", "12.5", 12.5),  # It has only one reading.
        ("1.100,50", 1.125, 1.125),
        ("13/03/2024", "03/04/2024", day(2024, 4, 3)),
        ("03/13/2024", "03/04/2024", day(2024, 3, 4)),
        ("13/03/2024", "2024-03-04", day(2024, 3, 4)),
        ("13/03/2024", datetime.date(2024, 3, 4), day(2024, 3, 4)),
        (datetime.time(3, 20), "4:05:06 PM", 16 * 3600 + 306),
    ],
)
def test_scoring_applies_what_fitting_found(fitted, scored, expected):
    assert score(fit(a=[fitted]), a=[scored]).item() == expected


def test_a_column_of_whole_numbers_follows_the_others():
    assert score(fit(a=["7"], b=["1,5"]), a=["1.100"], b=["2"]).tolist() == [[1100, 2]]


@pytest.mark.parametrize(
    ("fitted", "scored"),
    [
        ({"a": ["13/03/2024"]}, {"a": ["03/13/2024", "03/04/2024"]}),
        ({"a": ["1.5"], "b": ["1.5"]}, {"a": ["1,5"], "b": ["1,100"]}),
        ({"a": ["1,5"]}, {"a": ["1.5", "1.100"]}),
        ({"a": ["2024-03-13"]}, {"a": ["03/04/2024"]}),
    ],
)
def test_scoring_refuses_what_it_would_have_to_guess(fitted, scored):
    with pytest.raises(ValueError, match=r"row \d: .* may have"):
        score(fit(**fitted), **scored)


def test_numbers_in_any_spelling():
    rng = random.Random(0)
    values = [
        round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 8), 2) for _ in range(SIZE)
    ]
    spellings = [
        repr,
        "{:,.2f}".format,
        "{:.12E}".format,
        lambda v: f"{v:,.2f} €".translate(str.maketrans(",.", ".,")),
        lambda v: f"(${-v:,})" if v < 0 else f"${v:,}",
    ]
    for spell in spellings:
        assert fit(a=map(spell, values)).x[:, 0].tolist() == values


def test_the_kind_does_not_depend_on_the_order_of_the_rows():
    code = [str(100 + n % 7) if n < 1100 else "abc"[n % 3] for n in range(3999)]
    frame = pl.DataFrame({"code": code, "label": pl.int_range(3999, eager=True) % 2})
    for rows in (frame, frame.reverse()):
        assert read_tables(rows).schema.kinds == {"code": "category"}


@pytest.mark.parametrize(
    "spell", [int, str, lambda n: f"{n % 100}" if n % 3 else f"D{n}"]
)
def test_card_numbers_and_codes_stay_apart(spell):
    data = fit(card=[spell(411111111111111100 + n) for n in range(SIZE)])
    assert data.categorical.tolist() == [True]
    assert len(data.x.unique()) == SIZE


@pytest.mark.parametrize("name", ["^a.*$", "^price in $", "*", "key", "value"])
def test_any_column_name(name):
    frame = pl.DataFrame(table(**{name: range(SIZE), "shop": "abc"}))
    data = read_tables(frame, link=["shop"], join=[(frame.drop("id"), "shop")])
    column = data.schema.features.index(name.replace(" ", "_"))
    assert data.x[:, column].tolist() == list(range(SIZE))


@pytest.mark.parametrize("library", [pl, pd])
def test_frames_keep_their_types(library):
    gaps = [datetime.timedelta(milliseconds=100), None, datetime.timedelta(days=1)]
    columns = table(gap=gaps, at=[datetime.time(3, 1)], list=[[1.0, 0.5]], code=["1.5"])
    data = read_tables(library.DataFrame(columns))
    assert data.x[:3].nan_to_num(-1).t().tolist() == [
        [10860] * 3,
        [1.5] * 3,
        [0.1, -1, 86400],
    ]
    assert "column 'list': lists and other objects are not read" in data.notes


def test_whole_numbers_match_with_or_without_a_point():
    nodes = pl.DataFrame(table(shop=["1208", "1208.0", "7"]))
    edges = pl.DataFrame({"src": ["3.0", "4"], "dst": [5.0, 6.0]})
    data = read_tables(nodes, edges, link=["shop"])
    assert data.num_nodes == SIZE
    assert data.edge_index[:, :2].tolist() == [[3, 4], [5, 6]]
    source, target = data.edge_index[:, 2:] % 3
    assert torch.equal(source == 2, target == 2)
    assert ((source == 0) & (target == 1)).any()


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["0", "1.0", "2"], {"unknown": 2}, [0, 1, -1]),
        ([1, -1], {"fraud": -1, "benign": 1}, [0, 1]),
        (
            ["ok", "Stolen", "lost"],
            {"fraud": "stolen,LOST", "benign": ["OK"]},
            [0, 1, 1],
        ),
        (["no", "TRUE", "n/a"], {}, [0, 1, -1]),
    ],
)
def test_label_values(cells, options, expected):
    frame = pl.DataFrame(table(label=cells))
    fitted = read_tables(frame, **options)
    for data in (fitted, read_tables(frame, schema=fitted.schema)):
        assert data.y[: len(cells)].tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no row is benign, and 40 of 60 are frauds. Say what"),
        ({"fraud": -1}, "'1' is no label. .* --benign"),
        ({"fraud": 1, "benign": "true"}, "two meanings"),
    ],
)
def test_minus_one_is_not_guessed(options, message):
    with pytest.raises(ValueError, match=message):
        read_tables(pl.DataFrame(table(label=[1, 1, -1])), **options)
