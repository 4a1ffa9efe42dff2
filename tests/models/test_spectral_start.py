"""The spectral start of the walk models, and the subsampling that goes with it."""

import numpy as np
import pytest
from harness import (
    CLUSTER_2_2_2,
    community_hit_rate,
    config_of,
    read_tsv,
    shardwalk_json,
    write_config,
    write_edges,
)
from hypothesis import given
from hypothesis import strategies as st

from shardwalk import _native
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.skipgram.planning import WalkJob
from shardwalk.models.skipgram.spectral import spectral_vectors, start_rounds
from shardwalk.models.walks import crossing_rates
from shardwalk.parallel import Pool


def friends(nodes=600, groups=6, edges=6000):
    rng = np.random.default_rng(0)
    places = (rng.random((2, edges)) ** 2 * (nodes // groups)).astype(int)
    home = rng.integers(groups, size=edges)
    away = np.where(rng.random(edges) < 0.9, home, rng.integers(groups, size=edges))
    return np.stack([places[0] * groups + home, places[1] * groups + away], axis=1)


def start_of(files, columns=16, threads=1):
    graph = open_local_graph(config_of(model="deepwalk", etype2files=files))
    with Pool(threads) as pool:
        return graph, spectral_vectors(graph, crossing_rates(graph, ()), columns, 16, 0, pool)


def test_the_start_spans_the_leading_eigenvectors():
    graph, vectors = start_of({"user2user": write_edges("friends.tsv", friends())})
    lists = graph.lists(graph.summary.directions[0].relation)
    matrix = np.zeros((len(lists), len(lists)))
    np.add.at(matrix, (lists.rows, lists.indices), 1)
    roots = np.sqrt(matrix.sum(axis=1))
    leading = np.linalg.eigh(matrix / np.outer(roots, roots))[1][:, -6:-1] / roots[:, None]
    leading /= np.linalg.norm(leading, axis=1, keepdims=True)
    errors = np.linalg.lstsq(vectors, leading)[1]
    # Random vectors would explain about 3% of them.
    assert errors.sum() < 0.1 * len(leading)


def test_threads_do_not_change_the_start():
    files = {"user2user": write_edges("friends.tsv", friends(nodes=30_000, edges=90_000))}
    assert np.array_equal(start_of(files, 64, 1)[1], start_of(files, 64, 2)[1])


@pytest.mark.parametrize("flags", [[], CLUSTER_2_2_2], ids=["alone", "cluster"])
def test_the_start_alone_finds_the_communities_of_users_and_items(flags):
    conf = write_config(spectral_start=True, embed_size=8, walk_times=1, lr=1e-9)
    shardwalk_json("run", "--conf", conf, *flags)
    assert community_hit_rate() > 0.9


def test_the_start_leaves_out_a_relation_that_no_metapath_has():
    files = {
        "user2buy2item": write_edges("buys.tsv", friends()),
        "user2view2item": write_edges("views.tsv", friends()[:, ::-1] + [0, 1]),
    }
    path = ["user2buy2item-item2buy2user"]
    settings = {"spectral_start": True, "embed_size": 8, "walk_times": 1, "lr": 1e-9}
    shardwalk_json("run", "--conf", write_config(etype2files=files, meta_path=path, **settings))
    users, items = read_tsv("user"), read_tsv("item")
    best = np.array(list(items), int)[
        (np.stack([*users.values()]) @ np.stack([*items.values()]).T).argmax(axis=1)
    ]
    assert np.mean(best % 6 == np.array(list(users), int) % 6) > 0.9


@pytest.mark.parametrize("weight", [1e-40, 1, 3e38])
@pytest.mark.parametrize(
    "edges", [[(0, 0)], [(0, 1)], [(n, 0) for n in range(5)], [(0, 1), (2, 3), (4, 5)]], ids=str
)
@pytest.mark.parametrize("relation", ["user2user", "user2item"])
def test_the_start_of_a_degenerate_graph_is_finite(relation, edges, weight):
    path = write_edges("edges.tsv", [(*edge, weight) for edge in edges])
    assert np.isfinite(start_of({relation: path})[1]).all()


def test_only_jobs_that_can_spare_the_time_get_a_start():
    def rounds(nodes, edges, walks_each, **settings):
        job = WalkJob((nodes,), 64, nodes * walks_each, 24, 5, 0)
        return start_rounds(config_of(**{"spectral_start": True} | settings), job, 2 * edges)

    assert rounds(1000, 5000, 1) == 16
    assert 5 <= rounds(300_000, 3_000_000, 30) <= 16
    assert rounds(300_000, 3_000_000, 1) == 0
    assert rounds(300_000, 3_000_000, 30, max_time=1) == 0
    assert rounds(5_000_000, 50_000_000, 30) == 0
    assert rounds(1000, 5000, 1, symmetry=False) == rounds(1000, 5000, 1, spectral_start=False) == 0


@given(st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=8), st.integers(0, 2**64 - 1))
def test_subsampling_keeps_each_walks_order_and_every_rare_node(walks, key):
    nodes = np.array([node for walk in walks for node in walk], np.uint32)
    chances = np.array([255] * 5 + [100] * 5, np.uint8)
    kept, lengths = _native.subsample(nodes, np.array([*map(len, walks)], np.uint16), chances, key)
    assert len(lengths) == len(walks)
    for walk, left in zip(walks, np.split(kept, np.cumsum(lengths)), strict=False):
        assert [node for node in left if node < 5] == [node for node in walk if node < 5]
        rest = iter(walk)
        assert all(node in rest for node in left)


def test_subsampling_keeps_each_node_by_its_chance():
    nodes, lengths = np.tile(np.arange(3, dtype=np.uint32), 30_000), np.full(9000, 10, np.uint16)
    kept, _ = _native.subsample(nodes, lengths, np.array([0, 63, 255], np.uint8), 1)
    assert np.bincount(kept) / 30_000 == pytest.approx([1 / 256, 1 / 4, 1], abs=0.008)
    with pytest.raises(ValueError, match="names no node"):
        _native.subsample(nodes, lengths, np.zeros(2, np.uint8), 1)


@pytest.mark.slow
def test_one_type_is_subsampled_alike_on_a_cluster_and_a_ranked_type_never():
    def pairs(relation, *flags, start=True):
        files = {relation: write_edges("edges.tsv", friends())}
        conf = write_config(
            model="deepwalk", etype2files=files, walk_times=10, spectral_start=start, gate=None
        )
        return shardwalk_json("run", "--conf", conf, *flags)["pairs"]

    every, some = pairs("user2user", start=False), pairs("user2user")
    assert 0.3 * every < some < 0.5 * every
    assert pairs("user2user", *CLUSTER_2_2_2) == pytest.approx(some, rel=0.02)
    assert pairs("user2item") == pairs("user2item", start=False)
