import random
from collections import Counter
from itertools import pairwise

import pytest
from graphs import walks_of
from harness import shardwalk, shardwalk_json, write_config, write_edges
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

small_edges = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=30)


def assert_frequencies(observed, weights):
    assert set(observed) <= set(weights)
    total, whole = observed.total(), sum(weights.values())
    assert total > 5 * len(weights)
    expected = [total * weight / whole for weight in weights.values()]
    assert chisquare([observed[key] for key in weights], expected).pvalue > 1e-4


@given(small_edges, small_edges, st.booleans(), st.sampled_from(["deepwalk", "node2vec"]))
def test_every_step_is_an_edge_in_its_direction(follows, likes, symmetry, model):
    files = {"u2u": write_edges("f.tsv", follows), "u2i": write_edges("l.tsv", likes)}
    edges = {(f"u:{a}", f"u:{b}") for a, b in follows} | {(f"u:{a}", f"i:{b}") for a, b in likes}
    edges |= {(b, a) for a, b in edges if symmetry}
    walks = walks_of(model=model, etype2files=files, symmetry=symmetry, walk_times=3, q=0.5, p=2)
    sources = {a for a, _ in edges}
    assert Counter(walk[0] for walk in walks) == dict.fromkeys(sources, 3)
    for walk in walks:
        assert set(pairwise(walk)) <= edges
        assert len(walk) == 24 or walk[-1] not in sources


@given(small_edges, small_edges)
def test_a_metapath_takes_its_relations_in_turn(clicks, buys):
    files = {"u2click2i": write_edges("c.tsv", clicks), "u2buy2i": write_edges("b.tsv", buys)}
    turns = [{(f"u:{u}", f"i:{i}") for u, i in clicks}, {(f"i:{i}", f"u:{u}") for u, i in buys}]
    walks = walks_of(etype2files=files, meta_path="u2click2i-i2buy2u", walk_times=2)
    assert len(walks) == 2 * len({u for u, _ in clicks})
    for walk in walks:
        assert all(step in turns[i % 2] for i, step in enumerate(pairwise(walk)))


def test_a_metapath_that_does_not_return_is_walked_once():
    files = {"u2i": write_edges("a.tsv", [(1, 2)]), "i2shop": write_edges("b.tsv", [(2, 3)])}
    walks = walks_of(etype2files=files, meta_path="u2i-i2shop", walk_times=1)
    assert walks == [["u:1", "i:2", "shop:3"]]


def test_walks_end_where_a_chain_does():
    files = {"n2n": write_edges("chain.tsv", [(1, 2), (2, 3)])}
    conf = write_config(
        model="deepwalk", etype2files=files, symmetry=False, walk_len=10, walk_times=1
    )
    assert sorted(shardwalk("walk", "--conf", conf).stdout.splitlines()) == [
        "n:1 n:2 n:3",
        "n:2 n:3",
    ]


@pytest.mark.parametrize("degree", [3, 300])
@pytest.mark.parametrize("weighted", [False, True])
def test_steps_follow_the_weights(degree, weighted):
    weights = {f"i:{n}": 1 + weighted * (n % 7) ** 2 for n in range(degree)}
    edges = [(0, name[2:], weight)[: 2 + weighted] for name, weight in weights.items()]
    files = {"u2i": write_edges("star.tsv", edges)}
    walks = walks_of(etype2files=files, meta_path="u2i-i2u", walk_len=100, walk_times=4000)
    assert_frequencies(Counter(node for walk in walks for node in walk[1::2]), weights)


def test_deepwalk_treats_several_relations_as_one_list():
    files = {
        "u2i": write_edges("a.tsv", [(0, 1), (0, 1), (0, 2)]),
        "u2tag": write_edges("b.tsv", [(0, 1, 0.5), (0, 2, 4)]),
    }
    walks = walks_of(model="deepwalk", etype2files=files, walk_times=500)
    steps = Counter(b for walk in walks for a, b in pairwise(walk) if a == "u:0")
    assert_frequencies(steps, {"i:1": 2, "i:2": 1, "tag:1": 0.5, "tag:2": 4})


@pytest.mark.parametrize(("p", "q"), [(0.25, 4), (4, 0.25), (1, 0.5), (2, 2)])
def test_node2vec_steps_follow_p_q_and_the_weights(p, q):
    edges = [(0, 1, 1), (1, 2, 2), (0, 2, 1), (1, 3, 3), (1, 4, 1)]
    files = {"n2n": write_edges("edges.tsv", edges)}
    walks = walks_of(model="node2vec", etype2files=files, p=p, q=q, walk_times=3000)
    triples = (triple for walk in walks for triple in zip(walk, walk[1:], walk[2:], strict=False))
    after = Counter(c for a, b, c in triples if (a, b) == ("n:0", "n:1"))
    assert_frequencies(after, {"n:0": 1 / p, "n:2": 2, "n:3": 3 / q, "n:4": 1 / q})


def test_no_walk_takes_an_edge_of_weight_zero():
    files = {"n2n": write_edges("edges.tsv", [(1, 2, 0), (1, 3, 2), (5, 1, 0), (5, 3, 0)])}
    walks = walks_of(model="deepwalk", etype2files=files)
    assert {node for walk in walks for node in walk} == {"n:1", "n:3"}


@pytest.mark.parametrize("servers", [1, 2, 3])
def test_one_seed_gives_the_same_walks_on_any_cluster(servers, processes):
    rng = random.Random(0)
    pairs = [(rng.randrange(200), rng.randrange(200)) for _ in range(1500)]
    files = {
        "u2u": write_edges("follows.tsv", pairs[:700]),
        "u2i": write_edges("likes.tsv", [(*pair, rng.randint(1, 5)) for pair in pairs[700:]]),
        "i2shop": write_edges("sells.tsv", [(1, "only")]),
    }
    conf = write_config(etype2files=files, walk_times=2, p=0.5, q=2)
    processes.cluster(servers)
    steps = 0
    for model in ("metapath2vec", "node2vec"):
        here = walks_of(name="local.yaml", model=model, etype2files=files, walk_times=2, p=0.5, q=2)
        there = shardwalk(
            "walk", "--conf", conf, "--ip_config", "cluster.txt", "--set", f"model={model}"
        )
        assert [line.split(" ") for line in there.stdout.splitlines()] == here
        steps += sum(len(walk) - 1 for walk in here)
    status = shardwalk_json("status", "--ip_config", "cluster.txt")["graph_servers"]
    assert sum(server["walk_steps"] for server in status) == steps
    assert all(server["ready"] and server["adjacency_bytes"] > 0 for server in status)


def test_another_seed_gives_other_walks():
    assert (
        walks_of(walk_times=1, seed=1) == walks_of(walk_times=1, seed=1) != walks_of(walk_times=1)
    )
