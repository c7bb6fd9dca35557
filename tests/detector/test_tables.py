import bz2
import datetime
import gzip
import itertools
import math

import polars as pl
import pytest
import torch
from torch.testing import assert_close

from torch_bls.detector import read_tables
from torch_bls.detector.tables import cells
from torch_bls.detector.tables.links import REACH, link_rows
from torch_bls.detector.tables.table import Table


@pytest.fixture(scope="module")
def clean(tables):
    return read_tables(*tables)


def assert_same(actual, expected):
    assert actual.schema == expected.schema
    assert actual.ids.equals(expected.ids)
    for key in ("x", "y", "edge_index", "edge_type"):
        assert_close(actual[key], expected[key], rtol=0, atol=0, equal_nan=True)


def test_what_a_table_becomes(tables, clean):
    nodes, edges = tables
    assert clean.schema.features == ["age", "amount", "country", "device", "opened"]
    assert clean.categorical.tolist() == [False, False, True, True, False]
    assert clean.y.tolist() == nodes["label"].fill_null(-1).to_list()
    opened = datetime.datetime(2024, 2, 2, tzinfo=datetime.UTC).timestamp()
    assert clean.x[1, [0, 1, 4]].tolist() == [19, nodes["amount"][1], opened]
    assert math.isnan(clean.x[0, 0])
    assert clean.x[0, 2] == clean.x[4, 2] != clean.x[1, 2]
    assert clean.edge_index.t().tolist() == [[int(a), int(b)] for a, b in edges.rows()]


def csv(frame, **options):
    return frame.write_csv(**options).encode()


def spelled(frame, pattern):
    return frame.with_columns(pl.col("opened").str.to_datetime().dt.strftime(pattern))


def amounts(frame, spell):
    return frame.with_columns(amount=pl.Series([spell(v) for v in frame["amount"]]))


SAVED = {
    "plain.csv": csv,
    "[odd] *name.csv": csv,
    "packed.csv.gz": lambda f: gzip.compress(csv(f)),
    "packed.csv.bz2": lambda f: bz2.compress(csv(f)),
    "tabs.txt": lambda f: f.write_csv(separator="\t").encode("utf-16"),
    "excel.csv": lambda f: f.write_csv(line_terminator="\r\n").encode("cp1252"),
    "bom.csv": lambda f: csv(f, include_bom=True, quote_style="always"),
    "europe.csv": lambda f: csv(
        spelled(f, "%d.%m.%Y"), separator=";", decimal_comma=True
    ),
    "usa.csv": lambda f: csv(
        spelled(amounts(f, "${:,.2f}".format), "%-m/%-d/%y %I:%M %p")
    ),
    "words.csv": lambda f: csv(spelled(f, "%b %-d, %Y"), null_value="N/A"),
    "zone.csv": lambda f: csv(spelled(f, "%Y-%m-%dT02:00:00+02:00")),
    "title.csv": lambda f: (
        b"Export, May,,,,,\n\n" + csv(f).replace(b"\n", b"\n,,\n\n", 3)
    ),
    "case.csv": lambda f: (
        csv(f.select(pl.col(f.columns[::-1]))).decode().upper().encode()
    ),
    "truths.csv": lambda f: csv(f.with_columns(pl.col("label") == 1)),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tables, clean, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name](tables[0]))
    assert_same(read_tables(tmp_path / name, tables[1]), clean)


def test_parquet_and_pandas(tables, clean, tmp_path):
    nodes, edges = tables
    typed = nodes.with_columns(
        pl.col("opened").str.to_datetime(time_zone="UTC"),
        pl.col("country").cast(pl.Categorical),
        pl.col("label").cast(pl.Float32).fill_null(math.nan),
    )
    typed.write_parquet(tmp_path / "nodes.parquet")
    assert_same(read_tables(tmp_path / "nodes.parquet", edges), clean)
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(nodes.to_dict(as_series=False))
    assert_same(read_tables(frame, edges), clean)
    assert_same(read_tables(frame.set_index("id"), edges), clean)


def put(frame, name, row, value):
    return frame.with_columns(frame[name].cast(pl.String).scatter(row, value))


@pytest.mark.parametrize(
    ("table", "column", "value", "message"),
    [
        (0, "id", "0001", "'0001' is the id of an earlier row"),
        (0, "id", None, "a blank is no id"),
        (0, "label", "maybe", "'maybe' is no label"),
        (0, "label", "2", "'2' is no label"),
        (0, "amount", "#DIV/0!", "'#DIV/0!' is not a number"),
        (0, "opened", "2024-02-30", "'2024-02-30' is not a date"),
        (1, "dst", "7", "'7' is not an id in .*0.csv"),
    ],
)
def test_a_mistake_is_named_with_its_place(
    tables, tmp_path, table, column, value, message
):
    paths = [tmp_path / "0.csv", tmp_path / "1.csv"]
    for number, frame in enumerate(tables):
        frame = put(frame, column, [7, 9], value) if number == table else frame
        paths[number].write_bytes(b"A title\n" + csv(frame).replace(b"\n", b"\n\n", 1))
    with pytest.raises(
        ValueError, match=f"{table}.csv, column '{column}', row 11: {message}"
    ):
        read_tables(*paths)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda f: b"", "It is empty"),
        (lambda f: csv(f[:0]), "no rows"),
        (lambda f: csv(f)[:-12], "row 401: 6 fields, but the header has 7"),
        (lambda f: b"PK\x03\x04 a workbook", "not text"),
        (
            lambda f: csv(f.rename({"id": "key"})),
            "no column 'id'. It begins with 'key,",
        ),
        (lambda f: csv(f.drop("label")), "no column 'label'. Its columns are 'id', "),
        (lambda f: csv(f.rename({"age": "AMOUNT"})), "two columns named 'amount'"),
        (
            lambda f: csv(f.with_columns(label=0)),
            "0 frauds and 400 benign rows are too",
        ),
        (lambda f: csv(f.with_columns(opened=pl.lit("1/2/2024"))), "day or the month"),
        (
            lambda f: csv(f.with_columns(amount=pl.lit("1,234"))),
            "decimals or thousands",
        ),
        (lambda f: csv(f.rename({"age": "time"})), "row 2: a blank is no time"),
    ],
)
def test_unusable_files(tables, tmp_path, content, message):
    (tmp_path / "nodes.csv").write_bytes(content(tables[0]))
    with pytest.raises(ValueError, match=f"nodes.csv.*{message}"):
        read_tables(tmp_path / "nodes.csv", tables[1])


def test_scoring_keeps_the_kinds_and_checks_the_columns(tables):
    nodes, edges = tables
    fitted = read_tables(nodes, edges, categorical=["Age"])
    schema, some = fitted.schema, nodes[1:3].drop("label")
    data = read_tables(some.with_columns(pl.col("age") * 1.0), edges[:0], schema=schema)
    assert torch.equal(data.x, fitted.x[1:3])
    with pytest.raises(ValueError, match=r"column 'age': .* it is missing"):
        read_tables(nodes.drop("age"), edges, schema=schema)
    with pytest.raises(ValueError, match=r"column 'new': .* fitted without it"):
        read_tables(nodes.with_columns(new=1), edges, schema=schema)
    read_tables(nodes.with_columns(new=1), edges, schema=schema, ignore=["new"])
    with pytest.raises(ValueError, match="fitted with a table of edges"):
        read_tables(nodes, schema=schema)


def test_relations_times_and_links(tables):
    edges = pl.DataFrame(
        {
            "src": ["0001", "0002"],
            "dst": "0003",
            "Relation": ["Pays", "calls"],
            "time": [5, 9],
        }
    )
    data = read_tables(tables[0], edges, link=["device"], time="opened")
    assert data.schema.relations == ["calls", "pays", "same device"]
    assert data.edge_type[:3].tolist() == [1, 0, 2]
    assert data.edge_time[:3].nan_to_num(-1).tolist() == [5, 9, -1]
    assert data.node_time[12] - data.node_time[0] == 12 * 86400
    assert "opened" not in data.schema.features
    with pytest.raises(ValueError, match="row 2: 'owes' is a relation that"):
        read_tables(tables[0], put(edges, "Relation", 1, "owes"), schema=data.schema)
    with pytest.raises(ValueError, match="labels cannot also be"):
        read_tables(tables[0], link=["label"])


def test_small_groups_become_cliques():
    sizes = {"a": 1, "b": 2, "c": 7, "d": 2 * REACH, "e": 2 * REACH + 1, None: 5}
    values = [value for value, size in sizes.items() for _ in range(size)]
    pairs = itertools.permutations(range(len(values)), 2)
    expected = [[i, j] for i, j in pairs if values[i] == values[j] is not None]
    edges = link_rows(pl.Series(values), torch.randperm(len(values)))
    assert sorted(edges.t().tolist()) == expected


def test_a_large_group_stays_linear():
    size = 50_000
    order = torch.randperm(size)
    source, target = order.argsort()[link_rows(pl.Series(["x"] * size), order)]
    assert (target.bincount() == 2 * REACH).all()
    steps = ((source - target + REACH) % size - REACH).unique().tolist()
    assert steps == [step for step in range(-REACH, REACH + 1) if step]


def test_links_do_not_follow_the_order_of_rows(tables):
    def links(nodes):
        data = read_tables(nodes, link=["country"])
        return set(
            zip(*(data.ids[end.numpy()] for end in data.edge_index), strict=True)
        )

    assert links(tables[0]) == links(tables[0].sort("label"))


def test_real_tables(real_data):
    folder = real_data / "tables"
    eth = read_tables(
        *(folder / f"eth_phishing/{n}.csv.gz" for n in ("nodes", "edges"))
    )
    assert (eth.x.shape, eth.num_edges) == ((100_599, 14), 219_786)
    assert (eth.y + 1).bincount().tolist() == [97_239, 1_700, 1_660]
    yelp = read_tables(folder / "yelpchi/reviews.csv", link=["user"])
    assert (
        90_000 < yelp.num_edges <= 98_630
    )  # the published relation, less large groups


@pytest.mark.parametrize(
    "values",
    [
        ["1.5", "NA", "-2e3", "", "nan", "+.5", "inf"],
        ["1", "-", "20"],
        ["1.234", "12.000"],
        ["1.234", "1,5"],
        ["1.5", "$3"],
        ["", "null"],
    ],
)
def test_plain_numbers_are_read_as_all_others(monkeypatch, values):
    table = Table(pl.DataFrame({"id": range(len(values)), "a": values}), "nodes", "id")

    def read():
        found = cells._readings(table, "a", "number")
        return {way: column.to_list() for way, column in found.items()}

    quick = read()
    monkeypatch.setattr(cells, "_plain_readings", lambda _: {})
    assert quick == read()
