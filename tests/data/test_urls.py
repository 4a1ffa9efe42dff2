"""Inputs and embeddings in an object store: a real S3 server on loopback."""

import asyncio
import gzip
import io
import os
import subprocess
import sys
from collections import Counter

import deltalake
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import s3fs
from graphs import edges_of
from harness import TOY, config_of, shardwalk, shardwalk_json, write_config
from jobs import store
from reading import read
from teams import load_on

from shardwalk.data import blocks
from shardwalk.data.files import content_digest, list_files, version_digest
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import (
    Vectors,
    read_vectors,
)
from shardwalk.formats.folders import folder_at
from shardwalk.formats.publishing import Output
from shardwalk.graph import team
from shardwalk.graph.connect import open_local_graph
from shardwalk.ids import Ids


@pytest.mark.slow
def test_a_job_reads_from_s3_and_writes_to_it(s3):
    import pyarrow.csv
    import pyarrow.parquet

    lines = (TOY / "clicks.tsv").read_bytes().splitlines(keepends=True)
    s3.pipe("shop/clicks/day=1/part-0.tsv.gz", gzip.compress(b"".join(lines[:99])))
    s3.pipe("shop/clicks/day=2/part-0.tsv", b"".join(lines[99:]))
    s3.pipe("shop/clicks/_SUCCESS", b"done")
    s3.pipe("shop/held_out.tsv", (TOY / "held_out.tsv").read_bytes())
    buys = pyarrow.csv.read_csv(
        TOY / "buys.tsv",
        pyarrow.csv.ReadOptions(column_names=["user", "item"]),
        pyarrow.csv.ParseOptions(delimiter="\t"),
    )
    with s3.open("shop/buys/part-0.parquet", "wb") as file:
        pyarrow.parquet.write_table(buys, file)
    settings = {
        "etype2files": "user2click2item:s3://shop/clicks/,user2buy2item:s3://shop/b*/*.parquet",
        "eval": {"test": "s3://shop/held_out.tsv", "etype": "user2buy2item"},
        "output_dir": "s3://shop/vectors",
    }
    assert (
        open_local_graph(config_of(**settings)).fingerprint
        == open_local_graph(config_of()).fingerprint
    )
    result = shardwalk_json("run", "--conf", write_config(**settings))
    assert result["embeddings"] == "s3://shop/vectors/job"
    assert result["eval"]["recall"] > 0.2  # Chance is 0.06.
    assert s3.cat("shop/vectors/job/item.tsv").count(b"\n") == 320


@pytest.mark.slow
def test_each_part_costs_two_requests_and_they_overlap(s3, monkeypatch):
    for n in range(30):
        s3.pipe(f"shop/many/day={n:02}/part", f"{n}\t1\n{n}\t2\n".encode())
    calls, running, peaks = Counter(), Counter(), Counter()
    call = s3fs.S3FileSystem._call_s3

    async def counted(system, method, *arguments, **keys):
        calls[keys.get("Key"), method] += 1
        # A part is fetched first for its digest, and then for its rows.
        stage = calls[keys.get("Key"), method] if method == "get_object" else None
        running[stage] += 1
        peaks[stage] = max(peaks[stage], running[stage])
        await asyncio.sleep(0.02)
        running[stage] -= 1
        return await call(system, method, *arguments, **keys)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    graph = open_local_graph(config_of(etype2files={"a2b": "s3://shop/many"}, threads=1))
    assert graph.summary.edges == 60
    assert {key: n for key, n in calls.items() if key[0] == "many/day=29/part"} == {
        ("many/day=29/part", "get_object"): 2
    }
    assert peaks[1] > 1 and peaks[2] > 1
    calls.clear()
    files = list_files("s3://shop/many")
    content_digest(files), version_digest(files)
    assert not any(method == "get_object" for _, method in calls)


@pytest.mark.parametrize("form", ["file", "parts", "parquet"])
def test_four_servers_fetch_each_byte_about_once(s3, form, monkeypatch):
    ends = np.random.default_rng(0).integers(0, 5000, (2, 200_000)) * 10**15
    table, url = pa.table(list(ends), ["user", "item"]), f"s3://shop/shared-{form}"
    for part in range(parts := 5 if form == "parts" else 1):
        rows = table.slice(part * len(table) // parts, len(table) // parts)
        data = io.BytesIO()
        if form == "parquet":
            pq.write_table(rows, data, 4000, compression="none", use_dictionary=False)
        else:
            pyarrow.csv.write_csv(rows, data)
        s3.pipe(f"{url}/{part}", data.getvalue())
    # What each server reads of a file's start is scaled down with the files.
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 20_000)
    monkeypatch.setattr("shardwalk.data.files._SKIM_BYTES", 40_000)
    monkeypatch.setattr("shardwalk.data.parquet.BATCH_ROWS", 1000)
    monkeypatch.setattr(team, "patience", lambda _: 120)
    fetched, call = [], s3fs.S3FileSystem._cat_file

    async def counted(*arguments, **keys):
        fetched.append(len(data := await call(*arguments, **keys)))
        return data

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", counted)
    s3fs.S3FileSystem.clear_instance_cache()
    config = config_of(etype2files={"user2item": url})
    graph = load_on(4, config)
    assert 1 <= sum(fetched) / s3.du(url) < 1.4
    assert graph.summary == open_local_graph(config).summary


def test_a_copy_in_s3_has_the_same_digest_and_a_delta_table_is_read_there(s3):
    for user in (1, 2):
        deltalake.write_deltalake("t", pa.table({"user": [user], "item": [9]}), mode="overwrite")
    s3.put("t", "shop/delta", recursive=True)
    assert read("s3://shop/delta") == ["2 9"]
    assert content_digest(list_files("s3://shop/delta")) == content_digest(list_files("t"))


def test_an_object_that_is_replaced_is_seen(s3):
    versions = set()
    for line in (b"1\t2\n", b"1\t3\n"):
        s3.pipe("shop/replaced/part", line)
        versions.add(version_digest(list_files("s3://shop/replaced")))
    assert len(versions) == 2
    graph = open_local_graph(config_of(etype2files={"a2b": "s3://shop/replaced"}))
    assert edges_of(graph) == {("1", "3"): 1}


def test_a_wrong_place_is_refused_and_nothing_is_made_or_lost(s3):
    s3.pipe("shop/mine/job/notes.txt", b"keep")
    with pytest.raises(UserError, match="is not an embeddings folder"):
        Output(folder_at("s3://shop/mine", "job")).check_writable()
    with pytest.raises(UserError, match="s3://shop/absent: no such file"):
        list_files("s3://shop/absent")
    assert s3.find("shop/mine") == ["shop/mine/job/notes.txt"]


def test_wrong_keys_are_named_with_no_traceback(s3):
    s3.pipe("shop/locked.tsv", b"1\t2\n")
    conf = write_config(etype2files={"a2b": "s3://shop/locked.tsv"})
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "credentials" in shardwalk("walk", "--conf", conf, code=2, env=wrong).stderr


def test_any_other_file_system_of_fsspec_serves():
    fsspec.filesystem("memory").pipe("/logs/a.csv", b"1,2\n")
    graph = open_local_graph(config_of(etype2files={"a2b": "memory://logs/*.csv"}))
    assert edges_of(graph) == {("1", "2"): 1}
    store(folder_at("memory://out", "job"), [Vectors("u", Ids.of("ab"), np.eye(2, dtype="f4"))])
    assert list(read_vectors(folder_at("memory://out", "job"), "u").ids) == ["a", "b"]
    with pytest.raises(UserError, match="Protocol not known"):
        list_files("nothing://a")


def test_a_missing_extra_is_named():
    script = (
        "import sys; sys.modules['s3fs'] = None\n"
        "from shardwalk.data.files import list_files; list_files('s3://shop/a')"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "needs s3fs, which is not installed. Install Shardwalk with its `s3` extra" in said
