"""Graph servers that load together get the graph of one server, whatever happens on the way."""

import csv
import gzip
import io
import json
import os
import random
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphs import names_of
from harness import config_of, network, wait_until, write_edges
from reading import write
from teams import Cluster, Stub, load_on

from shardwalk.config.schema import Relation
from shardwalk.data import blocks, holdout, shares, tables
from shardwalk.errors import JobError, UserError
from shardwalk.graph import loader, team
from shardwalk.graph.connect import connect_graph, open_held_out_graph, open_local_graph
from shardwalk.graph.loader import ShardLoader
from shardwalk.sizing import limits


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Small files have many cuts, blocks, segments and bins, and no server gives up on another."""
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 1500)
    monkeypatch.setattr(shares, "MIN_CUT_BYTES", 2000)
    monkeypatch.setattr(holdout, "_MAX_TIMES", 200)
    for name, value in {"BIN_EDGES": 200, "BLOCK_IDS": 150, "SEGMENT_IDS": 100}.items():
        monkeypatch.setattr(limits, name, value)
    monkeypatch.setattr(team, "MESSAGE_BYTES", 1000)
    monkeypatch.setattr(team, "patience", lambda _: 120)
    monkeypatch.setattr(team, "_POLL_SECONDS", 0.002)


@pytest.fixture
def parsed(monkeypatch):
    """Has the number of edges in each batch that any server has parsed."""
    counts, real = [], tables.BadRowCounter._add

    def add(counter, number, piece):
        counts.append(len(piece.edges))
        return real(counter, number, piece)

    monkeypatch.setattr(tables.BadRowCounter, "_add", add)
    return counts


def refusals_on(servers, config):
    cluster = Cluster(servers)
    return {str(load.exception()) for load in [cluster.start(n, config) for n in range(servers)]}


def everything_in(graph):
    found = [graph.summary, graph.inputs, names_of(graph)]
    for direction in (one.relation for one in graph.summary.directions):
        lists = graph.lists(direction, times=True)
        arrays = [lists.offsets, lists.indices, lists.weights, lists.times]
        arrays += [graph.weighted_degrees(direction, incoming) for incoming in (False, True)]
        found += [None if array is None else array.tolist() for array in arrays]
    return found


def random_rows(rng, count, notes):
    spell = rng.choice([str, lambda n: f"é{n}", lambda n: str(n * 7919 - 50), lambda n: f"{n}.0"])
    nodes = rng.choice([5, 60, 900])
    return [
        [
            rng.choice(notes),
            spell(rng.randrange(nodes)) if rng.random() > 0.02 else "",
            spell(int(nodes * rng.random() ** 3)),
            rng.choice([1, 1, 1, 1, 2, 0.5, 0, -1]),
            1_700_000_000 + rng.randrange(500),
        ]
        for _ in range(count)
    ]


def write_table(rng, name, rows):
    names, kind = ["note", "source", "target", "weight", "time"], rng.random()
    if kind < 0.15:
        table = pa.table(list(zip(*rows, strict=True)), names)
        Path(name).parent.mkdir(exist_ok=True)
        return pq.write_table(table, f"{name}.parquet", row_group_size=rng.choice([30, 10**6]))
    text = io.StringIO(newline="")
    if kind < 0.3:
        text.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
    else:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        end = rng.choice(["\n", "\r\n"])
        csv.writer(text, quoting=quoting, lineterminator=end).writerows([names, *rows])
    return text.getvalue()


def random_config(rng):
    encoding = rng.choice(["utf-8", "utf-8", "cp1252", "utf-16"])
    notes = rng.choice([["a"], ["a", "b\n1,2,3,4,5\nc", 'say "x",\n"y"', "", "\n", "z,"]])
    relations = rng.choice([["a2b"], ["a2a"], ["a2b", "b2a"], ["a2b", "a2x2b", "b2c"]])
    for relation in relations:
        rows, parts = random_rows(rng, rng.choice([300, 1200]), notes), rng.choice([1, 1, 2, 9])
        for part in range(parts):
            if text := write_table(rng, name := f"{relation}/{part}", rows[part::parts]):
                data = text.encode(encoding)
                write(name, gzip.compress(data) if rng.random() < 0.15 else data)
    write("nodes.tsv", "".join(f"a\t{n}\n" for n in range(0, 3000, 3)).encode(encoding))
    held = {"hold_out": 0.2, "etype": relations[0]}
    return config_of(
        etype2files={relation: relation for relation in relations},
        ntype2files=rng.choice([{}, {"a": "nodes.tsv"}]),
        model="deepwalk",
        encoding=encoding,
        columns=["source", "target", "weight"][: rng.choice([2, 3])],
        time_column=rng.choice(["time", "none"]),
        symmetry=rng.random() < 0.7,
        shard_num=rng.choice([7, 1000]),
        min_count=rng.choice([1, 1, 2]),
        weighting=rng.choice(["raw", "raw", "log", "none"]),
        eval=rng.choice([None, held, held | {"time_column": "time"}]),
        threads=rng.choice([1, 3]),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOADING_SEEDS", "25"))))
def test_the_graph_is_the_same_on_any_number_of_servers(seed):
    rng = random.Random(seed)
    config = random_config(rng)
    alone = open_local_graph(config)
    assert everything_in(load_on(rng.choice([2, 3, 7]), config)) == everything_in(alone)
    if config.eval:
        scored = Relation.parse(config.eval.etype)
        held, read = (open_held_out_graph(config, scored, kept) for kept in (alone.kept_scan, None))
        assert held.fingerprint == read.fingerprint
        assert names_of(held) == names_of(read)
        whole = open_local_graph(config, whole=True, kept_scan=alone.kept_scan)
        assert everything_in(whole) == everything_in(open_local_graph(config, whole=True))


ROWS = [(n % 300, n * 7 % 1100) for n in range(4000)]
LINES = [f"{a},{b}\n" for a, b in ROWS]


def config_for(path, **settings):
    return config_of(etype2files={"a2b": str(path)}, **settings)


@pytest.mark.parametrize("form", ["one file", "parts", "quoted line ends", "parquet", "gzip"])
def test_each_row_is_parsed_once_and_a_server_keeps_only_its_own_ids(form, parsed):
    Path("in").mkdir()
    if form == "parquet":
        table = pa.table(list(zip(*ROWS, strict=True)), ["source", "target"])
        pq.write_table(table, "in/0.parquet", row_group_size=250)
    elif form == "quoted line ends":
        write("in/0", "source,target,note\n" + "".join(f'{a},{b},"x\n1,2,y\nz"\n' for a, b in ROWS))
    elif form == "gzip":
        write("in/0", gzip.compress("".join(LINES).encode()))
    else:
        for part in range(parts := 10 if form == "parts" else 1):
            write(f"in/{part}", "".join(LINES[part::parts]))
    graph = load_on(4, config_for("in"))
    assert sum(parsed) == graph.summary.edges == len(ROWS)
    held = [len(server._loader.store.ids) for server in graph.servers]
    assert sum(held) == graph.summary.nodes > 3 * max(held)


def test_with_a_hold_out_one_process_parses_the_files_once_for_all_three_graphs(parsed):
    config = config_for(write("in.csv", "".join(LINES)), eval={"hold_out": 0.2})
    training = open_local_graph(config)
    held = open_held_out_graph(config, Relation.parse("a2b"), training.kept_scan)
    whole = open_local_graph(config, whole=True, kept_scan=training.kept_scan)
    assert training.summary.edges + held.summary.edges == whole.summary.edges == sum(parsed) == 4000
    write("in.csv", "".join(LINES[:100]))
    kept = open_local_graph(config).kept_scan
    write("in.csv", "".join(LINES[:200]))
    assert open_local_graph(config, whole=True, kept_scan=kept).summary.edges == 200


def test_a_cut_that_is_guessed_wrongly_is_noticed(monkeypatch, caplog):
    write(
        "in.csv",
        "source,target,note\n"
        + "".join(f'{a},{b},"{9 * "1,2,y "}"\n' for a, b in ROWS[:200]).replace(" ", "\n"),
    )
    real = blocks._first_row
    monkeypatch.setattr(blocks, "_first_row", lambda window, _: real(window, b""))
    with caplog.at_level("INFO", "shardwalk"):
        graph = load_on(3, config_for("in.csv"))
    assert "A cut fell within quotes" in caplog.text
    assert everything_in(graph) == everything_in(open_local_graph(config_for("in.csv")))


@pytest.mark.parametrize("lines", [[7], [1500], [2500, 3900], [4000]])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_server_names_the_first_bad_line_by_its_number_in_the_file(lines, end):
    rows = ["oops\n" if number in lines else line for number, line in enumerate(LINES, 1)]
    write("in/a.csv", "".join(LINES[:1000]))
    write("in/b.csv", "".join(rows).replace("\n", end))
    with pytest.raises(UserError, match=rf"b\.csv, line {lines[0]}: ") as alone:
        open_local_graph(config_for("in"))
    assert refusals_on(4, config_for("in")) == {str(alone.value)}


def test_max_bad_lines_holds_for_the_whole_input(caplog):
    write("in.csv", "".join("oops\n" if n % 1000 == 500 else one for n, one in enumerate(LINES, 1)))
    assert load_on(4, config_for("in.csv", max_bad_lines=4)).summary.edges == 3996
    for line in (500, 1500, 2500, 3500):
        assert caplog.text.count(f"in.csv, line {line}:") == 4
    (refusal,) = refusals_on(4, config_for("in.csv", max_bad_lines=3))
    assert "line 3500" in refusal and "more bad lines than max_bad_lines" in refusal


def test_copies_are_shared_if_they_are_equal_and_refused_if_one_byte_differs(parsed):
    lines = "".join(f"{n}\t{n % 999}\n" for n in range(10_000, 30_000))
    for changed in (lines, lines.replace("20001\t", "20002\t")):
        cluster, files = Cluster(2), [write("0/e.tsv", lines), write("1/e.tsv", changed)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, "SEGMENT_IDS", 10**6)
            patch.setattr(limits, "BLOCK_IDS", 10**6)
            patch.setattr(team, "MESSAGE_BYTES", 10**6)
            for load in [cluster.start(n, config_for(file)) for n, file in enumerate(files)]:
                load.result()
        if changed == lines:
            assert cluster.graph().summary.edges == sum(parsed) == 20_000
    with pytest.raises(UserError, match="Every graph server must read the same edge files"):
        cluster.graph()


def test_a_file_that_changes_on_one_server_fails_the_load_on_all(monkeypatch):
    files = [write(f"{n}/in.csv", "".join(LINES)) for n in range(2)]
    real = loader.ShardBuilder
    monkeypatch.setattr(
        loader, "ShardBuilder", lambda *given: write(files[1], "1,2") and real(*given)
    )
    cluster = Cluster(2)
    for load in [cluster.start(n, config_for(file)) for n, file in enumerate(files)]:
        with pytest.raises(JobError, match="changed while"):
            load.result()


@pytest.mark.parametrize("fetches", [0, 1, 3, 6, 10, 20, 35, 60])
def test_a_server_that_is_lost_during_the_load_comes_back(fetches):
    config = config_for(write("in.csv", "".join(LINES)))
    cluster, calls, again = Cluster(3), iter(range(10**9)), []

    def lose(server):
        if server == 1 and next(calls) == fetches:
            # The old one goes on unheard, as a process behind a broken link does.
            again.append(cluster.start(1, config))

    cluster.on_fetch = lose
    loads = [cluster.start(server, config) for server in range(3)]
    wait_until(lambda: again, "the loss")
    for load in (loads[0], loads[2], *again, loads[1]):
        load.result()
    assert everything_in(cluster.graph()) == everything_in(open_local_graph(config))


def test_a_late_server_is_waited_for_and_an_absent_one_is_not(parsed, monkeypatch):
    config, cluster = config_for(write("in.csv", "".join(LINES))), Cluster(3)
    asked, real = threading.Event(), Stub.roll_call
    monkeypatch.setattr(Stub, "roll_call", lambda *given: asked.set() or real(*given))
    first = cluster.start(2, config)
    assert asked.wait(120)
    for load in (cluster.start(1, config), cluster.start(0, config), first):
        load.result()
    assert sum(parsed) == len(ROWS)
    together, cluster = everything_in(cluster.graph()), Cluster(3)
    monkeypatch.setattr(team, "patience", lambda _: 0)
    for server in (1, 2, 0):
        cluster.start(server, config).result()
    assert everything_in(cluster.graph()) == together


def test_servers_without_a_cache_share_the_reading_beside_those_that_have_one(parsed):
    config = config_for(write("in.csv", "".join(LINES)), cache_dir="cache", min_count=2)
    first = everything_in(load_on(4, config))
    for server in (0, 2):
        Path(f"cache/job/shard-{server}-of-4.bin").unlink()
    assert everything_in(load_on(4, config)) == first
    assert sum(parsed) == 2 * len(ROWS)
    assert everything_in(load_on(4, config)) == first
    assert sum(parsed) == 2 * len(ROWS)


def test_a_team_needs_only_its_share_of_the_disk(monkeypatch):
    config = config_for(write("in.csv", "".join(f"{n % 20},{n % 23}\n" for n in range(8000))))
    monkeypatch.setattr("shardwalk.graph.scan._CHECK_STEP", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40_000))
    assert load_on(4, config).summary.edges == 8000
    with pytest.raises(UserError, match="of disk"):
        ShardLoader(config, 0, 4).load()


def test_real_servers_reload_changed_files(processes):
    config = config_for(write_edges("edges.tsv", ROWS[:50]))
    processes.cluster(graph_servers=3)
    shutil.move(write_edges("new.tsv", ROWS), "edges.tsv")
    with connect_graph(config, network(), refresh=True) as graph:
        assert everything_in(graph) == everything_in(open_local_graph(config))
