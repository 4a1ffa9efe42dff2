"""What the store keeps of each edge's time and weight."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from graphs import load_edges, weighted_edges
from harness import config_of, write_edges
from hypothesis import given
from hypothesis import strategies as st

from shardwalk.data import blocks
from shardwalk.graph.loader import ShardLoader
from shardwalk.sizing import limits


def timed(rows, relation="a2b", **settings):
    """A config for rows of a source, a destination, a weight and a time."""
    path = write_edges("edges.tsv", [("source", "target", "weight", "time"), *rows])
    return config_of(etype2files={relation: path}, time_column="time", **settings)


def stored(config, servers=1):
    """Lists (source, destination, age, later) for each edge of the first direction."""
    edges = []
    stores = [ShardLoader(config, server, servers).load() for server in range(servers)]
    ids = list(ShardLoader(config).load().ids)
    for server, store in enumerate(stores):
        relation = store.summary.directions[0].relation
        first = store.summary.type(relation.destination).first
        for row in store.ownership.rows(store.summary.type(relation.source), server):
            neighbours = store.shard.lists(0, row, row + 1, 10**6)[1]
            codes = store.times_of(0, row, row + 1)
            edges += [
                (ids[row], ids[first + to], *divmod(code, 256))
                for to, code in zip(neighbours.tolist(), codes.tolist(), strict=True)
            ]
    return edges


def expected(rows):
    times = [-math.inf if time == "" else time for *_, time in rows]
    last = {}
    for (a, b, *_), time in zip(rows, times, strict=True):
        last[a, b] = max(time, last.get((a, b), time))
    edges = []
    for (a, b, *_), time in zip(rows, times, strict=True):
        # This is twice the unrounded age, in integers so that a half rounds the same way.
        doubled = math.isqrt(510**2 * sum(other > time for other in times) // len(times))
        later = sum(source == a and other > last[a, b] for (source, _), other in last.items())
        age = 255 if time == -math.inf else (doubled + 1) // 2
        edges.append((str(a), str(b), age, 255 if last[a, b] == -math.inf else min(later, 255)))
    return Counter(edges)


# These times are a second apart, which a float32 could not tell.
ROW = st.tuples(
    st.integers(0, 4),
    st.integers(0, 9),
    st.sampled_from([1, 1, 2]),
    st.integers(1_715_000_000, 1_715_000_020) | st.just(""),
)


@given(st.lists(ROW, max_size=60), st.integers(1, 3))
def test_each_edge_has_its_age_and_its_place_in_its_source_s_history(rows, servers):
    rows = [(0, 0, 1, 1_715_000_010), *rows]
    assert Counter(stored(timed(rows), servers)) == expected(rows)


def test_a_long_history_is_counted_up_to_255_through_the_cache_and_min_count():
    rows = [(user, n, 1, 1000 + (n * 7 + user) % 400) for n in range(400) for user in range(2)]
    config = timed(rows, cache_dir="cache", min_count=2)
    assert Counter(stored(config)) == Counter(stored(config)) == expected(rows)


def test_ages_from_a_sample_are_close_and_the_same_in_any_order_on_any_cluster(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 100_000)
    monkeypatch.setattr(limits, "BIN_EDGES", 20_000)
    count = 150_000
    rows = [(n % 100, n, 1, n) for n in range(count)]
    first = stored(timed(rows, threads=1))
    random.Random(0).shuffle(rows)
    assert sorted(stored(timed(rows, threads=3), servers=2)) == sorted(first)
    times, ages = np.array([(int(b), age) for _, b, age, _ in first]).T
    assert np.abs(ages - 255 * np.sqrt(1 - (times + 1) / count)).max() < 2.5


def test_times_cost_two_bytes_an_edge_and_change_nothing_else():
    rows = [(n % 7, n % 50, 1 + n % 3, n) for n in range(500)]
    with_times = ShardLoader(timed(rows)).load()
    without = ShardLoader(config_of(etype2files={"a2b": "edges.tsv"}, time_column="none")).load()
    assert with_times.adjacency_bytes - without.adjacency_bytes == 2 * len(rows)
    assert [one.timed for one in with_times.summary.directions] == [True, False]
    assert with_times.fingerprint == without.fingerprint
    for ours, theirs in zip(with_times.lists, without.lists, strict=True):
        assert np.array_equal(ours.packed, theirs.packed)
        assert np.array_equal(ours.alias, theirs.alias)
    later = ShardLoader(timed([(*row[:3], -row[3]) for row in rows])).load()
    assert later.summary.relations[0].time_digest != with_times.summary.relations[0].time_digest


def test_within_one_type_an_edge_has_its_time_both_ways():
    edges = stored(timed([(1, 2, 1, 10), (3, 1, 1, 20)], "a2a"))
    assert sorted(edges) == [
        ("1", "2", 180, 1),
        ("1", "3", 0, 0),
        ("2", "1", 180, 0),
        ("3", "1", 0, 0),
    ]


@given(st.lists(ROW, min_size=1, max_size=60), st.sampled_from(["log", "none"]), st.booleans())
def test_weighting_applies_to_each_pair_s_total_in_both_directions(rows, weighting, has_weights):
    rows = [(a, b, weight if has_weights else 1, time) for a, b, weight, time in rows]
    totals = Counter()
    for a, b, weight, _ in rows:
        totals[str(a), str(b)] += weight
    wanted = {pair: math.log1p(w) if weighting == "log" else 1 for pair, w in totals.items()}
    graph = load_edges(
        [row[: 2 + has_weights] for row in rows],
        weighting=weighting,
        columns=[1, 2, 3][: 2 + has_weights],
    )
    for direction, step in (("a2b", 1), ("b2a", -1)):
        found = Counter()
        for *pair, weight in weighted_edges(graph, direction):
            found[tuple(pair[::step])] += weight
        assert found == pytest.approx(wanted, rel=1e-5)


def test_weighting_keeps_the_times_over_many_bins_and_is_in_the_cache_s_key(monkeypatch):
    monkeypatch.setattr(limits, "BIN_EDGES", 50)
    rows = [(n % 23, n % 5, 1 + n % 3, n) for n in range(400)]
    configs = [timed(rows, cache_dir="cache", weighting=one) for one in ("raw", "log", "none")]
    for config in configs:
        assert Counter(stored(config, servers=2)) == expected(rows)
    assert len({ShardLoader(config).load().fingerprint for config in configs}) == 3


@pytest.mark.parametrize("outlier", [1e9, 1e30, 1e-20])
def test_an_outlier_does_not_flatten_the_weights_beside_it(outlier):
    weights = {str(n): 1 + n / 8 for n in range(1000)} | {"17": outlier, "500": outlier}
    graph = load_edges([("a", to, weight) for to, weight in weights.items()])
    found = {to: weight for _, to, weight in weighted_edges(graph)}
    assert found == pytest.approx(weights, rel=1e-5, abs=0)
