"""Graph formats, JSON Lines, archives, workbooks, and tables that are folders."""

import datetime
import gzip
import io
import pickle
import shutil
import sqlite3
import sys
import tarfile
import zipfile
from pathlib import Path

import deltalake
import networkx as nx
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from reading import read, read_as_advised, write

from shardwalk.errors import UserError

LISTS = {n: [100 + n + step for step in range(1 + n % 5)] for n in range(10)}
PAIRS = [f"{source} {one}" for source, ones in LISTS.items() for one in ones]


def lines(form, joint):
    return "".join(form.format(n, joint.join(map(str, ones))) for n, ones in LISTS.items())


def zipped(name, members):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return name


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


@pytest.mark.parametrize(
    ("form", "joint"),
    [
        ("{} {}\n", " "),
        ("{},{}\n", ","),
        ("{}\t{}\n", ","),
        ("{}\t{}\n", " "),
        ("{}\t[{}]\n", ", "),
    ],
)
def test_lists_of_neighbours_are_read_only_when_named_so(form, joint):
    assert read_as_advised(write("train.txt", lines(form, joint))) == PAIRS
    assert read(write("g.adjlist.gz", gzip.compress(lines(form, joint).encode()))) == PAIRS


def test_other_spellings_of_an_adjacency_list():
    as_lists = {"format": {"user2item": "adjacency"}}
    for text in (lines("{}: {}\n", " "), "user\titems\n" + lines("{}\t{}\n", "|") + "77\n"):
        assert read(write("a", text), **as_lists) == PAIRS
    assert read_as_advised(write("a", lines("[{}, {}]\n", ", "))) == PAIRS
    assert read(write("a", "a b\tc, d\te\n"), separator="tab", **as_lists) == ["a b c, d", "a b e"]
    assert read(write("a", "u\t1,2,3\n"), format={"user2item": "text"}) == ["u 1,2,3"]


def test_what_networkx_writes():
    graph = nx.DiGraph([("a", "b"), ("b", "c", {"weight": np.float64(2.5), "kind": "x y"})])
    nx.write_edgelist(graph, "g.txt")
    assert read("g.txt") == ["a b 1", "b c 2.5"]
    assert read("g.txt", where={"user2item": "kind=x y"}) == ["b c 2.5"]
    nx.write_adjlist(graph, "g.adjlist")
    assert read("g.adjlist") == ["a b", "b c"]
    with pytest.raises(UserError, match="line 2: expected two ids and a dict"):
        read(write("g.txt", "a b {}\nb c {'weight': 2\n"))


def test_matrix_market():
    matrix = scipy.sparse.coo_array([[0, 2.5, 0], [2.5, 0, 0], [0, 0, 1]])
    scipy.io.mmwrite("m.mtx", matrix, comment="note\n" * 200, symmetry="general")
    assert read("m.mtx") == ["1 2 2.5", "2 1 2.5", "3 3 1"]
    scipy.io.mmwrite("m.mtx", matrix, field="pattern", symmetry="symmetric")
    assert read("m.mtx", "a2a") == ["2 1", "3 3"]
    assert read("m.mtx", "a2a", symmetry=False) == read("m.mtx") == ["2 1", "3 3", "1 2"]
    with pytest.raises(UserError, match="declares 2 entries, but holds 1"):
        read(write("cut", Path("m.mtx").read_text()[:-4]))
    scipy.io.mmwrite("m.mtx", matrix.toarray())
    with pytest.raises(UserError, match="kind of Matrix Market file is not read"):
        read("m.mtx")


def test_json_lines_may_differ_from_line_to_line():
    text = (
        '{"asin": "é", "style": {"a": [1]}, "overall": 5}\n\n'
        '{"overall": 2.5, "reviewerID": 36893488147419103233, "asin": "B\\u00e9", "style": NaN}\n'
    )
    assert read(write("r.json", text)) == ["36893488147419103233 Bé 2.5"]
    for line in (
        '{"asin": "a", "revi',
        "[1, 2]",
        '{"asin": [1]}',
        '{"asin": "\\ud800"}',
        "[" * 9999,
    ):
        with pytest.raises(UserError, match="line 4: expected a JSON object"):
            read(write("r.json", text + line))


def test_a_zip_is_a_folder_of_parts():
    parts = {"d/a.csv": "user,item\n1,2\n", "d/b.tsv.gz": gzip.compress(b"item\tuser\n4\t3\n")}
    zipped("t.zip", parts | {"d/README.txt": "Our data", "__MACOSX/d/._a.csv": "\0"})
    assert read("t.zip") == read(shutil.copy("t.zip", "download")) == ["1 2", "3 4"]
    zipped("t.zip", parts | {"d/items.csv": "item,title\n2,Up\n"})
    with pytest.raises(UserError, match=r"items\.csv: it has 'title'.*t\.zip/d/a\.csv"):
        read("t.zip")
    assert read("t.zip/d/a.csv") == ["1 2"]
    with pytest.raises(UserError, match=r"there is no 'e' in it. It holds 'd/a\.csv'"):
        read("t.zip/e")
    with pytest.raises(UserError, match="cannot be read as a zip file"):
        read(write("cut.zip", Path("t.zip").read_bytes()[:-30]))


def test_a_workbook_s_sheets():
    day = datetime.datetime(2024, 5, 1)
    rows = [["Sales"], [], ["Date", "Customer ID", "StockCode"], [day, 7, "A,1"], [day, 8, 71053]]
    path = workbook("t.xlsx", May=[*rows, [day, None, 1]], June=rows[:4], About=[["Notes"]])
    assert read(path, encoding="utf-16", separator="tab") == ["7 A,1", "8 71053", "7 A,1"]
    workbook("t.xlsx", Notes=[["By", "me"]], Sales=[*rows, [day, 1e16, 1]], Few=rows)
    with pytest.raises(UserError, match=r"different tables: 'Notes', 'Sales'.*t\.xlsx/Notes"):
        read(path)
    assert read("t.xlsx/Few", where={"user2item": "Date>=2024-05-01"}) == ["7 A,1", "8 71053"]
    with pytest.raises(UserError, match="lost digits"):
        read("t.xlsx/Sales")
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        read(write("bad.xlsx", "1,2\n"))


def test_only_the_live_files_of_a_delta_table_are_read(monkeypatch):
    for user in (1, 2, 3):
        rows = pa.table({"user": [user] * 2, "item": [8, 9], "day": ["a b", "c%"]})
        deltalake.write_deltalake("lake/t", rows, mode="append", partition_by="day")
    table = deltalake.DeltaTable("lake/t")
    table.delete("user = 2")
    table.optimize.compact()
    for path in ("lake", "lake/t", "lake/t/*/*.parquet"):
        assert sorted(read(path)) == ["1 8", "1 9", "3 8", "3 9"]
    assert sorted(read("lake/t/day=a*")) == sorted(read("lake/t", where={"user2item": "day=a b"}))
    assert sorted(read("lake/t/day=a*")) == ["1 8", "3 8"]
    shutil.rmtree(next(Path("lake/t").glob("day=c*")))
    with pytest.raises(UserError, match="which is not there"):
        read("lake/t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match="`delta` extra"):
        read("lake/t")


@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), ("data/.hoodie/a", "Hudi")]
)
def test_other_tables_with_a_log_are_refused(marker, name):
    write(f"t/{marker}", "{}")
    pq.write_to_dataset(pa.table({"user": [1], "item": [2], "day": [3]}), "t/data", ["day"])
    for path in ("t", "t/data", "t/data/day=3"):
        with pytest.raises(UserError, match=name):
            read(path)


def test_partition_columns_are_columns():
    rows = pa.table(
        {"user": [1, 2, 3], "shop": [5] * 3, "item": ["a/b", "c", None], "n": [7, 8, 9]}
    )
    pq.write_to_dataset(rows, "t", ["item", "n"])
    assert read("t") == ["1 a/b 7", "2 c 8"]
    assert read("t", columns=["item", "shop"], where={"user2item": "n>7.5"}) == ["c 5"]
    for content in ("1\n2\n", "user\n1\n2\n", '{"user": 1}\n{"user": 2}\n'):
        assert read(write("text/item=x/part", content)) == ["1 x", "2 x"]
    assert read(write("source=web/part", "1\t2\n")) == ["1 2"]


def test_each_part_is_read_by_its_own_header():
    write("t/0", "who,what\n1,2\n")
    write("t/1", "what,who\n4,3\n")
    assert read("t", "a2a") == read("t", columns=[1, 2]) == ["1 2", "3 4"]


def test_a_folder_s_notes_are_passed_over_and_copies_are_refused():
    for name in ("a.tsv", "README.txt", "b.tsv.tmp", "a.tsv~", "LICENSE"):
        write(f"t/{name}", "1\t2\n")
    assert read("t") == read("t/*") == read("t/README.txt") == ["1 2"]
    write("t/a (1).tsv", "3\t44\n")
    assert len(read("t")) == 2
    write("t/a (1).tsv", "1\t2\n")
    with pytest.raises(UserError, match=r"a \(1\)\.tsv lies beside it"):
        read("t")
    Path("t/a (1).tsv").unlink()
    write("t/a.tsv.gz", gzip.compress(b"1\t2\n"))
    with pytest.raises(UserError, match=r"a\.tsv\.gz: .*a\.tsv lies beside it"):
        read("t")


def test_a_format_that_is_not_read_is_named():
    graph, packed = nx.path_graph(3), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(write("a.csv", "1,2\n"))
    sqlite3.connect("SQLite").execute("create table t (a)").connection.close()
    pyarrow.feather.write_feather(pa.table({"a": [1]}), "Feather")
    np.savez("arrays.npz", [1])
    shutil.move("arrays.npz", "NumPy")
    for name, write_graph in {"GraphML": nx.write_graphml, "GML": nx.write_gml}.items():
        write_graph(graph, name)
    nx.write_pajek(graph, "Pajek")
    write("pickle", pickle.dumps([1]))
    write("tar", packed.getvalue())
    write("each column", '{"user":{"0":1},"item":{"0":2}}')
    write("JSON document", '[\n  {"user": 1, "item": 2}\n]')
    for name in (
        "SQLite",
        "Feather",
        "NumPy",
        "GraphML",
        "GML",
        "Pajek",
        "pickle",
        "tar",
        "JSON document",
        "each column",
    ):
        with pytest.raises(UserError, match=f": this is .*{name}"):
            read(name)
