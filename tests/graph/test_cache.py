"""The shard cache, and min_count."""

import errno
import fcntl
import os
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from graphs import edges_of, load_edges, names_of, weighted_edges
from harness import config_of, shardwalk, write_config, write_edges
from hypothesis import given
from hypothesis import strategies as st

from shardwalk.errors import JobError, UserError
from shardwalk.graph import cache, loader
from shardwalk.graph.connect import open_local_graph
from shardwalk.graph.loader import ShardLoader, graph_settings

SHARD = Path("cache/job/shard-0-of-1.bin")
FIXTURES = Path(__file__).parents[1] / "fixtures"
EDGES = [(f"u{n % 7}", n % 50, 1 + n % 3) for n in range(500)]


def cached(**settings):
    return config_of(**{"etype2files": {"a2b": "edges.tsv"}, "cache_dir": "cache"} | settings)


@pytest.fixture
def loads(monkeypatch):
    """Has an entry for each time that the files are really read."""
    calls, real = [], loader.Scanner
    monkeypatch.setattr(loader, "Scanner", lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.mark.parametrize("columns", [2, 3])
def test_a_restart_maps_the_same_graph_without_reading(columns, loads):
    plain = load_edges([edge[:columns] for edge in EDGES])
    for _ in range(2):
        graph = open_local_graph(cached())
        assert graph.summary == plain.summary
        assert weighted_edges(graph, "b2a") == weighted_edges(plain, "b2a")
    assert len(loads) == 2


def test_each_server_has_a_file_of_its_own_even_with_no_edges(loads):
    write_edges("edges.tsv", [(1, 2)])
    for _ in range(2):
        assert sum(ShardLoader(cached(), i, 3).load().stored_edges for i in range(3)) == 2
    assert len(loads) == 3


def test_a_shard_with_only_its_own_ids_is_made_anew_when_features_need_all():
    write_edges("edges.tsv", EDGES)
    nodes = {"ntype2files": {"b": write_edges("b.tsv", [("b", n, "s tag:x") for n in range(50)])}}
    assert len(ShardLoader(cached(**nodes), 1, 2).load().ids) < 57
    store = ShardLoader(cached(**nodes, slots=["tag"], model="gin"), 1, 2).load()
    assert (len(store.ids), store.summary.features.types["b"].loose) == (57, 0)


def test_walks_from_the_cache_are_those_from_the_files():
    write_config(walk_times=1)
    words = ("walk", "--conf", "job.yaml", "--set", "cache_dir=cache")
    plain, first, second = shardwalk(*words[:3]), shardwalk(*words), shardwalk(*words)
    assert plain.stdout == first.stdout == second.stdout != ""
    assert f"mapped from {SHARD.absolute()}" in second.stderr


def test_a_change_in_the_middle_with_the_same_size_and_date_is_seen():
    edges = [(n, n) for n in range(10_000, 50_000)]
    before = os.stat(write_edges("edges.tsv", edges))
    open_local_graph(cached())
    edges[20_000] = (99_999, 99_999)
    write_edges("edges.tsv", edges)
    os.utime("edges.tsv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat("edges.tsv").st_size == before.st_size
    assert "a:99999" in names_of(open_local_graph(cached()))
    assert [path.name for path in SHARD.parent.glob("shard*")] == [SHARD.name]


@pytest.mark.parametrize(
    "change",
    [
        {"symmetry": False},
        {"shard_num": 7},
        {"min_count": 2},
        {"encoding": "cp1252"},
        {"etype2files": {"b2a": "edges.tsv"}},
    ],
)
def test_a_setting_that_shapes_the_graph_makes_it_anew(change, loads):
    write_edges("edges.tsv", EDGES)
    open_local_graph(cached())
    open_local_graph(cached(embed_size=8, model="deepwalk"))
    assert len(loads) == 1
    open_local_graph(cached(**change))
    assert len(loads) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:-1],
        lambda data: data[100:],
        lambda data: data.replace(b"u3", b"u9", 1),
        lambda data: bytes([data[0] ^ 1]) + data[1:],
        lambda data: data[:-16] + b"\1" + data[-15:],
        lambda data: data.replace(b'"server_id":0', b'"server_id":1'),
        lambda data: data[:-16] + bytes([cache.FORMAT_VERSION + 1]) + data[-15:],
    ],
)
def test_a_cut_damaged_or_foreign_file_is_made_anew(damage, loads):
    write_edges("edges.tsv", EDGES)
    expected = weighted_edges(open_local_graph(cached()))
    data = SHARD.read_bytes()
    SHARD.unlink()
    SHARD.write_bytes(damage(data))
    assert weighted_edges(open_local_graph(cached())) == expected
    assert len(loads) == 2


def test_what_a_killed_writer_left_is_never_used(processes):
    write_edges("edges.tsv", EDGES)
    cached()
    Path("dying.py").write_text(
        "import os\nfrom shardwalk.graph import cache\nfrom shardwalk.cli.main import main\n"
        "cache.ShardWriter.commit = lambda *_: os.kill(os.getpid(), 9)\nmain()"
    )
    processes.start("dying", "walk", "--conf", "job.yaml").ends_with(-9)
    assert list(SHARD.parent.glob("*.partial")) and not SHARD.exists()
    assert edges_of(open_local_graph(cached())) == Counter((a, str(b)) for a, b, _ in EDGES)
    assert not list(SHARD.parent.glob("*.partial"))


def test_without_locks_two_writers_each_get_a_whole_graph_and_leave_one_cache(loads, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    expected = weighted_edges(load_edges(EDGES))
    commit, graphs = cache.ShardWriter.commit, []

    def overtaken(*given):
        monkeypatch.setattr(cache.ShardWriter, "commit", commit)
        graphs.append(open_local_graph(cached()))
        return commit(*given)

    monkeypatch.setattr(cache.ShardWriter, "commit", overtaken)
    graphs += [open_local_graph(cached()), open_local_graph(cached())]
    assert [weighted_edges(graph) for graph in graphs] == [expected] * 3
    assert len(loads) == 3
    assert not list(SHARD.parent.glob("*.partial"))


def test_files_that_change_during_the_load_leave_no_cache(monkeypatch):
    write_edges("edges.tsv", EDGES)
    real = loader.ShardBuilder
    monkeypatch.setattr(
        loader, "ShardBuilder", lambda *given: (real(*given), write_edges("edges.tsv", [(1, 2)]))[0]
    )
    with pytest.raises(JobError, match="changed while"):
        open_local_graph(cached())
    assert not list(SHARD.parent.iterdir())


def test_spills_go_to_the_cache_folder_and_a_bad_one_is_named(monkeypatch):
    write_edges("edges.tsv", EDGES)
    Path("file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(Path("file").absolute()))
    assert open_local_graph(cached()).summary.edges == len(EDGES)
    with pytest.raises(UserError, match="Set TMPDIR"):
        open_local_graph(cached(cache_dir=None))
    with pytest.raises(UserError, match="Set cache_dir"):
        open_local_graph(cached(cache_dir="file"))


@pytest.mark.parametrize("version", range(1, cache.FORMAT_VERSION + 1))
def test_each_stored_format_still_reads_and_is_what_a_load_packs(version):
    stored = cache.read_shard(FIXTURES / f"shard-format-{version}.bin", "fixture")
    write_edges("edges.tsv", EDGES)
    place = stored.server_id, stored.ownership.servers
    fresh = ShardLoader(cached(cache_dir=None), *place).load()
    assert (stored.summary, list(stored.ids)) == (fresh.summary, list(fresh.ids))
    for direction, of_type in enumerate(fresh.summary.types):
        rows = fresh.ownership.rows(of_type, fresh.server_id)
        old, new = (s.shard.lists(direction, rows.start, rows.stop, 999) for s in (stored, fresh))
        assert [part.tolist() for part in old] == [part.tolist() for part in new] != [[]] * 3


pairs = st.lists(st.tuples(*[st.integers(0, 9).map(str)] * 2), min_size=8, max_size=50)


@given(pairs, pairs, st.integers(2, 6), st.booleans())
def test_min_count_keeps_the_edges_between_common_nodes(within, across, least, symmetry):
    typed = {
        "a2a": [(f"a:{a}", f"a:{b}") for a, b in within],
        "a2b": [(f"a:{a}", f"b:{b}") for a, b in across],
    }
    counts = Counter(node for edges in typed.values() for edge in edges for node in set(edge))
    kept = {
        name: [edge for edge in edges if min(map(counts.get, edge)) >= least]
        for name, edges in typed.items()
    }
    files = {"a2a": write_edges("a.tsv", within), "a2b": write_edges("b.tsv", across)}
    config = config_of(etype2files=files, min_count=least, symmetry=symmetry, model="deepwalk")
    if not all(kept.values()):
        with pytest.raises(UserError, match=r"min_count: no a2. edge joins"):
            open_local_graph(config)
        return
    graph = open_local_graph(config)
    assert [one.edges for one in graph.summary.relations] == list(map(len, kept.values()))
    assert edges_of(graph, "a2b") == Counter((a[2:], b[2:]) for a, b in kept["a2b"])
    assert set(names_of(graph)) == {n for edges in kept.values() for edge in edges for n in edge}


def test_min_count_keeps_weights_says_what_it_left_out_and_is_in_the_fingerprint(caplog):
    edges = [*EDGES, ("rare", 1, 9), ("stranded", "x", 9), ("stranded", "y", 9)]
    random.Random(0).shuffle(edges)
    with caplog.at_level("INFO", "shardwalk"):
        graph = load_edges(edges, min_count=2)
    assert weighted_edges(graph) == weighted_edges(load_edges(EDGES))
    assert "left out 3 a2b edges of 503" in caplog.text
    assert "left out 1 a node in fewer than 2 edges, and 1 that then had no edge" in caplog.text
    assert len({load_edges(edges, min_count=n).fingerprint for n in (1, 2, 3)}) == 3
    assert graph_settings(config_of(min_count=2)) != graph_settings(config_of())


def test_a_store_that_cannot_show_a_change_is_always_read_again(loads, monkeypatch):
    write_edges("edges.tsv", EDGES)
    real = loader.list_files
    monkeypatch.setattr(
        loader, "list_files", lambda path: [replace(f, version="") for f in real(path)]
    )
    assert open_local_graph(cached()).summary == open_local_graph(cached()).summary
    assert len(loads) == 2
