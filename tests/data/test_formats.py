"""Compression, Parquet, folders of parts and globs."""

import bz2
import csv
import gzip
import importlib
import io
import lzma
import os
import shutil
import struct
import sys
import uuid
from collections import Counter
from decimal import Decimal
from itertools import pairwise, product
from pathlib import Path

import lz4.block
import lz4.frame
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphs import edges_of, weighted_edges
from harness import config_of, write_edges
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardwalk.data import parquet
from shardwalk.errors import UserError
from shardwalk.graph.connect import open_local_graph

zstd = importlib.import_module(
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
)
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".lz4": lz4.frame.compress,
    ".zst": zstd.compress,
}
UUIDS = [uuid.UUID(int=2**128 - 1), uuid.UUID(int=7)]
LINES = "".join(f"{n}\t{n * n}\n" for n in range(5000)).encode()


def load(path, **keys):
    return open_local_graph(config_of(**{"etype2files": {"user2item": str(path)}} | keys))


def write_parquet(path="edges.parquet", **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


ids = (
    st.integers(-(2**64), 2**65).map(str)
    | st.sampled_from(["007", "NA", "7.5", "商品", "#tag", "a b", "x,y", "p;q", "a|b", '5"'])
    | st.text("ab01 ,;'\"-é", min_size=1, max_size=6)
)


@st.composite
def spellings(draw):
    """A function that writes edges to a path with no suffix, in one of the supported ways."""
    if draw(st.integers(0, 3)) == 0:
        group_rows = draw(st.integers(1, 9))

        def write_as_parquet(path, names, edges):
            table = pa.table({name: [e[at] for e in edges] for at, name in enumerate(names)})
            pq.write_table(table, path, row_group_size=group_rows)

        return write_as_parquet

    separator, end = draw(st.sampled_from("\t,;| ")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    above = draw(st.sampled_from([None, "", "# a remark, or two" + end, "Clicks" + end + end]))
    mark, trailing = draw(st.sampled_from(["", "\ufeff"])), draw(st.sampled_from(["", separator]))
    suffix, ends_line = draw(st.sampled_from(["", *COMPRESSORS])), draw(st.booleans())
    member_share = draw(st.floats(0, 1))

    def write_as_text(path, names, edges):
        text = io.StringIO(newline="")
        text.write(mark + (above or ""))
        rows = csv.writer(
            text, delimiter=separator, lineterminator=trailing + end, quoting=csv.QUOTE_NONNUMERIC
        )
        # Two words over numbers are taken for a header, with a warning.
        is_like_names = edges and all(end[0].isalpha() for end in edges[0][:2])
        rows.writerows(edges if above is None and not is_like_names else [names, *edges])
        data = (text.getvalue() if ends_line else text.getvalue().removesuffix(end)).encode()
        cut, compress = int(len(data) * member_share), COMPRESSORS.get(suffix, bytes)
        Path(f"{path}{suffix}").write_bytes(compress(data[:cut]) + compress(data[cut:]))

    return write_as_text


# Shrinking writes files for minutes.
@settings(max_examples=100, phases=[Phase.generate])
@given(
    st.lists(st.tuples(ids, ids, st.sampled_from([1.0, 0.5, 3.0])), min_size=1, max_size=25),
    st.booleans(),
    st.data(),
)
def test_any_graph_in_any_spelling_split_anywhere_is_the_same_graph(edges, weighted, data):
    shutil.rmtree("parts", ignore_errors=True)
    names = ["user_id", "item_id", "weight"][: 2 + weighted]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(edges)), max_size=3)))
    for number, (begin, end) in enumerate(pairwise([0, *cuts, len(edges)])):
        Path(f"parts/day={number}").mkdir(parents=True)
        part = [edge[: len(names)] for edge in edges[begin:end]]
        data.draw(spellings())(f"parts/day={number}/part-0", names, part)
    found = Counter((a, b, round(weight, 3)) for a, b, weight in weighted_edges(load("parts")))
    assert found == Counter((a, b, weight if weighted else 1) for a, b, weight in edges)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_or_misnamed_is_an_error(suffix):
    whole = COMPRESSORS[suffix](LINES)
    for data in (whole[:-1], whole[: len(whole) // 2], whole + whole[:-20], LINES):
        Path(f"edges{suffix.upper()}").write_bytes(data)
        with pytest.raises(UserError, match=r"cannot be read.*compressed as its name says"):
            load(f"edges{suffix.upper()}")
    Path("edges").write_bytes(whole)
    assert load("edges").summary.edges == 5000


# Past their first bytes, lz4 and zstd frames have no checksum by default.
@pytest.mark.parametrize(
    ("suffix", "place"),
    [*((one, 0) for one in COMPRESSORS), *product([".gz", ".bz2", ".xz"], [12, 200])],
)
def test_damage_in_a_later_member_is_an_error(suffix, place):
    first, second = (bytearray(COMPRESSORS[suffix](LINES)) for _ in range(2))
    second[place] ^= 0xFF
    Path(f"edges{suffix}").write_bytes(first + second)
    with pytest.raises(UserError, match=r"cannot be read|not utf-8|line \d"):
        load(f"edges{suffix}")


def test_xz_padding_and_a_long_zstd_window_are_read():
    Path("edges.xz").write_bytes((lzma.compress(LINES) + bytes(1 << 17)) * 2)
    assert load("edges.xz").summary.edges == 10_000
    frame = bytearray(b"\x28\xb5\x2f\xfd\x00")
    frame += bytes([(31 - 10) << 3]) + (4 << 3 | 1).to_bytes(3, "little") + b"1\t2\n"
    Path("edges.zst").write_bytes(frame)
    assert edges_of(load("edges.zst")) == {("1", "2"): 1}


def test_hadoops_lz4_is_told_from_a_frame():
    chunk = lz4.block.compress(LINES, store_size=False)
    Path("part.lz4").write_bytes(struct.pack(">II", len(LINES), len(chunk)) + chunk)
    with pytest.raises(UserError, match=r"Hadoop's \.lz4 is not an lz4 frame.*gzip or Parquet"):
        load("part.lz4")


def test_a_header_in_some_parts_serves_the_others():
    write_edges("parts/0", [("what", "who")])
    write_edges("parts/1", [("what", "who"), (10, 1), (11, 2)])
    write_edges("parts/2", [(12, 3)])
    write_edges("parts/3", [("who", "what"), (4, 13)])
    graph = load("parts", columns=["who", "what"])
    assert edges_of(graph) == Counter((str(n), str(n + 9)) for n in (1, 2, 3, 4))


def test_parts_must_agree_on_weights():
    write_edges("parts/0", [(1, 2), (3, 4)])
    write_edges("parts/1", [(1, 2, 3)])
    with pytest.raises(UserError, match=r"parts/1: it has weights, unlike .*parts/0"):
        load("parts")


def test_a_glob_takes_files_and_folders_but_no_markers():
    for number, name in enumerate(["day=1/a", "day=2/deep/b", "day=2/_SUCCESS", "other/c"]):
        write_edges(f"logs [copy]/{name}", [(number, 9)])
    for pattern in ("day=*", "day=[12]/*", "day=?/**"):
        assert edges_of(load(f"logs [copy]/{pattern}")) == {("0", "9"): 1, ("1", "9"): 1}
    with pytest.raises(UserError, match="no such file"):
        load("logs [copy]/*.tsv")


def test_links_are_followed_once_and_a_pipe_is_refused():
    write_edges("elsewhere/a", [(1, 2)])
    Path("parts").mkdir()
    Path("parts/day=1").symlink_to("../elsewhere")
    Path("parts/back").symlink_to(".")
    assert edges_of(load("parts")) == {("1", "2"): 1}
    os.mkfifo("parts/pipe")
    with pytest.raises(UserError, match="this is a pipe"):
        load("parts")


def test_where_picks_a_partition_that_is_no_column():
    write_parquet("events/kind=add%20on/day=1/000000_0", user=[1], item=[2])
    write_parquet("events/kind=buy/day=1/000000_0", user=[3], item=[4])
    assert edges_of(load("events", where={"user2item": "kind=add on"})) == {("1", "2"): 1}


@pytest.mark.parametrize(
    ("column", "written"),
    [
        (pa.array([-1, -(2**63)], pa.int64()), ["-1", str(-(2**63))]),
        (pa.array([2**64 - 1, 0], pa.uint64()), [str(2**64 - 1), "0"]),
        (pa.array([-7, 7], pa.int8()), ["-7", "7"]),
        (pa.array(["007", " 商品 "]).dictionary_encode(), ["007", " 商品 "]),
        (pa.array([b"NA", b"7"]), ["NA", "7"]),
        (pa.array([Decimal(2**64), Decimal(5)], pa.decimal128(20, 0)), [str(2**64), "5"]),
        (pa.array([123.0, 5.0]), ["123", "5"]),
        (pa.array(["123.0", "5"]), ["123", "5"]),
        (pa.array([1.5, 5.0]), ["1.5", "5.0"]),
        (pa.array([one.bytes for one in UUIDS], pa.uuid()), list(map(str, UUIDS))),
        (pa.array([one.bytes for one in UUIDS], pa.binary(16)), list(map(str, UUIDS))),
    ],
)
def test_parquet_ids_come_back_as_written(column, written):
    graph = load(write_parquet(item=["a", "b"], user=column))
    assert edges_of(graph) == Counter(zip(written, "ab", strict=True))


def test_parquet_text_that_is_not_utf8_matters_only_in_a_column_that_is_used():
    broken = pa.array([b"\xff", b"b"]).view(pa.string())
    assert load(write_parquet(user=[1, 2], item=[3, 4], note=broken)).summary.edges == 2
    with pytest.raises(UserError, match="UTF8"):
        load(write_parquet(user=[1, 2], item=broken))


def test_parquet_takes_the_same_columns_rows_and_rules(caplog, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    path = write_parquet(
        at=pa.array(range(7), pa.timestamp("ms")),
        kind=[1, 2, 1, 1, 1, 1, None],
        who=["a", None, "c", "", "e", "f", "g"],
        what=[1, 2, None, 4, 5, 6, 7],
        n=[2.0, 1, 1, 1, float("nan"), 0, 1],
    )
    keys = {"columns": ["who", "what", "n"], "where": {"user2item": "kind=1"}}
    with pytest.raises(UserError, match=r"edges\.parquet, row 5: the weight is not a finite"):
        load(path, **keys)
    assert weighted_edges(load(path, max_bad_lines=1, **keys)) == [("a", "1", 2)]
    assert "skipped 1 bad line" in caplog.text and "row 5: the weight" in caplog.text


def test_parquet_nodes_and_times():
    times = pa.array([1], pa.timestamp("s"))
    nodes = write_parquet("nodes.parquet", type=["user", "item", "user"], id=[1, 2, 9])
    graph = load(write_parquet(**{"0": [1], "1": [2], "2": times}), ntype2files={"user": nodes})
    assert graph.summary.type("user").without_edges == 1
    assert not graph.summary.relations[0].weighted


def test_parquet_that_cannot_be_read_is_named(monkeypatch):
    with pytest.raises(UserError, match=r"'item' holds 'list<.*not ids"):
        load(write_parquet(user=[1], item=[[2]]))
    for lists in ([[2, 3]], ["2,3,4"]):
        with pytest.raises(UserError, match="'item' holds lists"):
            load(write_parquet(user=[1], item=lists))
    Path("cut").write_bytes(Path("edges.parquet").read_bytes()[:-9])
    with pytest.raises(UserError, match="cut: cannot be read as Parquet"):
        load("cut")
    monkeypatch.delitem(sys.modules, "shardwalk.data.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"needs pyarrow.*`parquet` extra"):
        load("edges.parquet")
