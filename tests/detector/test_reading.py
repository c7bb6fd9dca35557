import bz2
import datetime
import gzip
import io
import math
import sys
import zipfile

import openpyxl
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import run_python
from torch.testing import assert_close

from torch_bls import detector


def read_tables(*tables, **options):
    """The date in ``opened`` is a feature, unless a test says otherwise."""
    return detector.read_tables(*tables, **{"time": "none"} | options)


@pytest.fixture(scope="module")
def clean(tables):
    return read_tables(*tables)


def assert_same(actual, expected):
    assert actual.schema.matches(expected.schema)
    assert actual.ids.equals(expected.ids)
    for key in ("x", "y", "key", "edge_index", "edge_type"):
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


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    book.save(file)
    return file.getvalue()


def rows(frame):
    return [frame.columns, *frame.rows()]


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.csv", content)
    return file.getvalue()


SAVED = {
    "text.xlsx": lambda f: workbook(a=rows(f)),
    "typed.XLSX": lambda f: workbook(
        notes=[["Exported in May"]],
        a=[["Accounts"], [], *rows(f.with_columns(pl.col("opened").str.to_date()))],
    ),
    "months.xlsx": lambda f: workbook(a=rows(f[:70]), b=rows(f[70:])),
    "months.zip": lambda f: zipped(
        a=csv(f[:70]), b=csv(f[70:].select(f.columns[::-1]), separator=";"), _meta=b"\0"
    ),
    "stray.csv": lambda f: csv(f).replace("ñ".encode(), b"\xf1", 1),
    "mac.csv": lambda f: csv(f, line_terminator="\r")[:-1],
    "floats.csv": lambda f: csv(f.with_columns(pl.col("age", "label") * 1.0)),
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
    frame = pd.DataFrame(nodes.to_dict(as_series=False))
    assert_same(read_tables(frame, edges), clean)
    assert_same(read_tables(frame.set_index("id"), edges), clean)
    assert_same(read_tables(frame.set_index("id", drop=False), edges), clean)
    frame = frame.convert_dtypes().astype({"country": "category"})
    frame["opened"] = pd.to_datetime(frame["opened"], utc=True).dt.tz_convert(
        "Asia/Seoul"
    )
    assert_same(data := read_tables(frame.rename_axis("row"), edges), clean)
    assert "index 'row'" in data.notes


def test_several_files_and_a_folder(tables, clean, tmp_path):
    nodes, edges = tables
    nodes[:100].write_csv(tmp_path / "a.csv")
    nodes[100:].write_parquet(tmp_path / "b.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert_same(read_tables(tmp_path, [edges[:5], edges[5:]]), clean)
    put(nodes[100:], "label", 3, "maybe").write_csv(tmp_path / "c.csv")
    with pytest.raises(ValueError, match=r"c.csv, column 'label', row 5: 'maybe'"):
        read_tables([tmp_path / "a.csv", tmp_path / "c.csv"])
    with pytest.raises(ValueError, match="only one of them has the column 'age'"):
        read_tables([nodes[:9], nodes[9:].drop("age")])


@pytest.mark.parametrize("late", [False, True])
def test_quotes_and_blocks(tables, tmp_path, monkeypatch, late):
    monkeypatch.setattr("torch_bls.detector.tables.delimited.MAX_LINE", 997)
    places = [300, 301] if late else [0, 1]
    nodes = tables[0].with_columns(pl.col("country").str.replace(",", ""))
    nodes = put(nodes, "country", places, ['5" disk', 'two\nlines, "quoted"'])
    (tmp_path / "n.csv").write_bytes(csv(nodes).replace(b'"5"" disk"', b'5" disk'))
    assert_same(read_tables(tmp_path / "n.csv"), read_tables(nodes))


def test_ids_follow_a_subgraph(clean):
    nodes = torch.tensor([30, 7, 399])
    assert clean.subgraph(nodes).ids.to_list() == ["0030", "0007", "0399"]
    assert clean.clone().subgraph(nodes).subgraph(torch.tensor([1])).ids[0] == "0007"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv.gz",
            lambda: gzip.compress(b"0,1\n" * 2**18) * 2000,
            "100 times its size",
        ),
        ("a.zip", lambda: zipped(a=bytes(2**26 + 1)), "100 times its size"),
        ("a.xlsx", lambda: zipped(a=bytes(2**26 + 1)), "100 times its size"),
        (
            "a.csv.gz",
            lambda: gzip.compress(b"label" + b"," * 10**6),
            "1,000,001 columns",
        ),
        ("a.csv", lambda: b"id,label\n" + b"1" * 2**21, "line that reaches the limit"),
        ("a.csv", lambda: b'id,label\n1,"0\n2,1\n', "row 2: a cell that opens with a"),
        ("a.csv.gz", lambda: gzip.compress(b"id,label\n")[:-9], "cannot be read"),
        ("a.xlsx", lambda: b"id,label\n", "cannot be read"),
        (
            "a.xlsx",
            lambda: workbook(a=[["key"]]),
            "no column 'label'. It begins with 'key'",
        ),
        ("a.parquet", lambda: b"PAR1", "cannot be read"),
        ("a.zip", zipped, "holds no file"),
    ],
)
def test_limits_and_damage(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content())
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_tables(tmp_path / name)


@pytest.mark.toolchain
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_reading_takes_at_most_five_times_the_text(tmp_path):
    number = pl.int_range(500_000, eager=True)
    pl.select(
        id=number,
        label=number % 2,
        time=(number * 10**7).cast(pl.Datetime),
        shop="shop " + (number % 5000).cast(str),
        **{name: number.hash(seed) % 10**6 / 100 for seed, name in enumerate("abcdef")},
    ).write_csv(path := tmp_path / "big.csv")
    script = """
import pathlib, re, sys
from torch_bls.detector import read_tables
status = pathlib.Path("/proc/self/status")
def memory(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", status.read_text())[1])
before = memory("VmRSS")
read_tables(sys.argv[1])
print(memory("VmHWM") - before)
"""
    peak = int(
        run_python("-c", script, path, POLARS_MAX_THREADS="2").stdout.split()[-1]
    )
    assert peak < 5 * path.stat().st_size + 2**26  # Polars' code and threads take some.


def test_a_far_cell_in_a_workbook_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for cell in ("A1", "NTP1", "A1048576"):
        book.active[cell] = "label" if cell == "A1" else "far"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(ValueError, match=r"far.xlsx unpacks to more than the limit"):
        read_tables(tmp_path / "far.xlsx")


def put(frame, name, row, value):
    return frame.with_columns(frame[name].cast(pl.String).scatter(row, value))


@pytest.mark.parametrize(
    ("table", "column", "value", "message"),
    [
        (0, "id", "0001", "'0001' is the id of an earlier row"),
        (0, "id", None, "a blank is no id"),
        (0, "label", "maybe", "'maybe' is no label"),
        (0, "id", "4.1E+17", "'4.1E\\+17' is an id that has lost digits"),
        (0, "label", "2", "'2' is no label"),
        (0, "amount", "#DIV/0!", "'#DIV/0!' is not a number"),
        (0, "opened", "2024-02-30", "'2024-02-30' is not a date"),
        (1, "dst", "7", "'7' is not an id in .*0.csv, but .* leading zeros"),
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
            "no column 'id'. .* Edges need ids",
        ),
        (lambda f: csv(f.drop("label")), "no column 'label'. Its columns are 'id', "),
        (
            lambda f: csv(f.rename({"age": "AMOUNT"})),
            "two columns named 'amount' .* Rename",
        ),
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
        read_tables(
            tmp_path / "nodes.csv",
            tables[1],
            time="time" if "no time" in message else "none",
        )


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
            "time": ["1970-01-01 00:00:05", "1970-01-01 00:00:09"],
        }
    )
    data = read_tables(tables[0], edges, link=["device"])
    assert data.schema.relations == ["calls", "pays", "same device"]
    assert data.edge_type[:3].tolist() == [1, 0, 2]
    assert data.edge_time[:3].nan_to_num(-1).tolist() == [5, 9, -1]
    data = read_tables(tables[0], edges, link=["device"], time="opened")
    assert data.node_time[12] - data.node_time[0] == 12 * 86400
    assert "opened" not in data.schema.features
    with pytest.raises(ValueError, match="row 2: 'owes' is a relation that"):
        read_tables(tables[0], put(edges, "Relation", 1, "owes"), schema=data.schema)
    with pytest.raises(ValueError, match="'time': it must hold a date"):
        read_tables(tables[0], edges.with_columns(time=5), time="opened")
    with pytest.raises(ValueError, match="labels cannot also be"):
        read_tables(tables[0], link=["label"])


def test_real_tables(real_data):
    folder = real_data / "tables"
    eth = read_tables(
        *(folder / f"eth_phishing/{n}.csv.gz" for n in ("nodes", "edges"))
    )
    assert (eth.num_nodes, eth.num_edges) == (100_599, 219_786)
    ours, theirs = map(eth.schema.features.index, ("most eth received", "in_eth_max"))
    assert_close(eth.x[:, ours].nan_to_num(), eth.x[:, theirs], rtol=1e-4, atol=1e-6)
    assert (eth.y + 1).bincount().tolist() == [97_239, 1_700, 1_660]
    yelp = read_tables(folder / "yelpchi/reviews.csv", link=["user"])
    assert (
        90_000 < yelp.num_edges <= 98_630
    )  # the published relation, less large groups
