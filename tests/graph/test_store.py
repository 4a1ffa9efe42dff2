"""Ids, loading and the packed store."""

import gzip
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from graphs import edges_of, load_edges, names_of, weighted_edges
from harness import config_of, write_edges
from hypothesis import given
from hypothesis import strategies as st

from shardwalk import _native
from shardwalk.data import blocks
from shardwalk.errors import UserError
from shardwalk.graph.connect import open_local_graph
from shardwalk.graph.loader import ShardLoader
from shardwalk.sizing import limits

AWKWARD_IDS = [
    *("0", "7", "007", "-7", "-0", "+7", "7.0", "1e3", "NA", "null", "ü", "商品", "a b"),
    *("-1", "18446744073709551615", "18446744073709551616", "-9223372036854775808"),
    *("12345678", "1234567890123456", "99999999999999999999", "1" * 24, "1" * 30),
]
ids = st.sampled_from(AWKWARD_IDS) | st.integers(-(2**64), 2**65).map(str)
edge_lists = st.lists(st.tuples(ids, ids), min_size=1, max_size=60)


def test_ids_come_back_exactly_as_written():
    edges = [(a, b) for a in AWKWARD_IDS for b in AWKWARD_IDS]
    assert edges_of(load_edges(edges)) == Counter(edges)


@given(edge_lists)
def test_any_edges_load_as_themselves_both_ways(edges):
    graph = load_edges(edges, header=False)
    assert edges_of(graph, "a2b") == Counter(edges)
    assert edges_of(graph, "b2a") == Counter((b, a) for a, b in edges)


@given(edge_lists, st.randoms(), st.integers(1, 4))
def test_the_graph_ignores_line_order_and_threads(edges, rng, threads):
    edges = [(*edge, rng.choice([1, 2, 0.5])) for edge in edges]
    first = load_edges(edges, threads=1, header=False)
    rng.shuffle(edges)
    second = load_edges(edges, threads=threads, header=False)
    assert first.fingerprint == second.fingerprint
    assert names_of(first) == names_of(second)
    assert weighted_edges(first) == weighted_edges(second)


def test_the_fingerprint_tells_graphs_apart():
    graphs = [
        [(1, 2), (3, 4)],
        [(1, 4), (3, 2)],
        [(2, 1), (4, 3)],
        [(1, 2, 2), (3, 4, 1)],
        [(1, 2)],
    ]
    assert len({load_edges(edges).fingerprint for edges in graphs}) == len(graphs)


@pytest.mark.parametrize("destinations", [1, 3, 200, 70_000])
def test_lists_of_every_length_survive_many_blocks_and_bins(destinations, monkeypatch):
    monkeypatch.setattr(limits, "BIN_EDGES", 500)
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 3000)
    rng = random.Random(destinations)
    degrees = [1, 2, 55, 56, 57, 63, 64, 65, 128, 129, 1000, 5000]
    edges = [(d, rng.randrange(destinations)) for d in degrees for _ in range(d)]
    edges += [(0, n) for n in range(destinations)]
    graph = load_edges(edges, threads=3)
    expected = Counter((str(a), str(b)) for a, b in edges)
    assert edges_of(graph) == expected

    shard = graph.servers[0]._loader.store.shard
    row_of = {name: row for row, name in enumerate(names_of(graph))}
    asked = [(d, n) for d in degrees for n in range(min(destinations, 3000))]
    found = shard.answer(
        _native.Ask.HAS_EDGE,
        np.array([row_of[f"a:{a}"] for a, _ in asked], np.uint32),
        np.zeros(len(asked), np.uint16),
        np.array([row_of[f"b:{b}"] for _, b in asked], np.uint32),
    )
    assert found.tolist() == [int((str(a), str(b)) in expected) for a, b in asked]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=200))
def test_weights_come_back_from_the_alias_table(weights):
    stored = weighted_edges(load_edges([(0, n, weight) for n, weight in enumerate(weights)]))
    found = [weight for _, _, weight in sorted(stored, key=lambda edge: int(edge[1]))]
    assert found == pytest.approx(weights, rel=1e-5, abs=1e-5)


def test_weights_cost_memory_only_when_they_differ_from_one():
    def size(*weight):
        path = write_edges("edges.tsv", [(n % 10, n, *weight) for n in range(1000)])
        return ShardLoader(config_of(etype2files={"a2b": path})).load().adjacency_bytes

    assert size() == size(1) == size(2) - 2 * 1000 * 8


def test_a_type_keeps_its_ids_apart_and_a_relation_within_one_type_goes_both_ways():
    assert sorted(names_of(load_edges([(5, 5)]))) == ["a:5", "b:5"]
    both_ways = edges_of(load_edges([(1, 2)], "a2a"))
    assert both_ways == Counter([("1", "2"), ("2", "1")])
    assert edges_of(load_edges([(1, 2)], "a2a", symmetry=False)) == Counter([("1", "2")])


@pytest.mark.parametrize("servers", [2, 3, 7])
def test_shards_split_the_edges_evenly_around_a_hub(servers):
    edges = [(n % 5000, n % 4999) for n in range(40_000)] + [("hub", n) for n in range(5000)]
    config = config_of(etype2files={"a2b": write_edges("edges.tsv", edges)})
    held = [ShardLoader(config, i, servers).load().stored_edges for i in range(servers)]
    assert sum(held) == 2 * len(edges)
    assert max(held) < 2 * len(edges) / servers + 2600


@pytest.mark.parametrize("separator", ["\t", ",", " ", "   ", ", "])
@pytest.mark.parametrize("weighted", [False, True])
def test_separators_and_gzip_give_the_same_graph(separator, weighted):
    edges = [(n % 7, n, n + 0.5)[: 2 + weighted] for n in range(100)]
    lines = "".join(separator.join(map(str, edge)) + "\n" for edge in edges)
    Path("edges.txt.gz").write_bytes(gzip.compress(lines.encode()))
    graph = open_local_graph(config_of(etype2files={"a2b": "edges.txt.gz"}))
    assert graph.fingerprint == load_edges(edges).fingerprint


def test_a_folder_is_its_parts_without_the_markers():
    write_edges("parts/day=1/part-0", [(1, 2)])
    write_edges("parts/_day=2/part-0", [(3, 4)])
    write_edges("parts/empty", [])
    for marker in ("_SUCCESS", ".part-0.crc", "part-1._COPYING_", "_temporary/part-2"):
        write_edges(f"parts/{marker}", [(5, 6)])
    graph = open_local_graph(config_of(etype2files={"a2b": "parts"}))
    assert edges_of(graph) == Counter([("1", "2"), ("3", "4")])


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ((1, 2), (1,), "expected two ids"),
        ((1, 2), (1, 2, 3), "expected two ids"),
        ((1, 2, 3), (1, 2), "two ids and a weight"),
        *[((1, 2, 3), (1, 2, weight), "the weight") for weight in ("x", "nan", "inf", "1e99")],
    ],
)
def test_a_bad_line_is_named_by_file_and_number(good, bad, cause, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 700)
    with pytest.raises(UserError, match=rf"edges\.tsv, line 500: .*{cause}"):
        load_edges([good] * 499 + [bad] + [good] * 400 + [bad] + [good] * 99)


def test_empty_missing_and_truncated_inputs_are_errors():
    with pytest.raises(UserError, match=r"edges\.tsv: there is no edge"):
        load_edges([])
    with pytest.raises(UserError, match=r"nowhere\.tsv: no such file"):
        open_local_graph(config_of(etype2files={"a2b": "nowhere.tsv"}))
    whole = gzip.compress("".join(f"{n}\t{n}\n" for n in range(9999)).encode())
    Path("cut.gz").write_bytes(whole[:-100])
    with pytest.raises(UserError, match=r"cut\.gz: cannot be read"):
        open_local_graph(config_of(etype2files={"a2b": "cut.gz"}))
