"""The ranking models' view of the store: merged lists, a step's sample, and products with both."""

import dataclasses

import numpy as np
import pytest
from harness import config_of, write_edges
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwalk import _native
from shardwalk.config.schema import Relation
from shardwalk.csr import filtered, merged
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.lightgcn.method import LightGcn
from shardwalk.models.ranking import matrix, softmax
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.softmax import Negatives, SoftmaxLoss
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool, chunks

POOL, TARGET = Pool(2), Relation.parse("u2i")
seeds = st.integers(0, 2**32)


def graph_of(seed, users=40, items=300, edges=4000, columns=3, is_local=True, kind="raw", **keys):
    """Skewed lists with repeats. A third column has weights, and a fourth has times."""
    rng = np.random.default_rng(seed)
    ends = (rng.random((edges, 2)) ** 2 * [users, items]).astype(int)
    rows = np.c_[ends, rng.integers(1, [4, 10**6], (edges, 2))][:, :columns]
    keys |= {"columns": [1, 2, 3], "time_column": 4} if columns == 4 else {}
    config = config_of(
        model="lightgcn", etype2files={"u2i": write_edges("e.tsv", rows.tolist())}, **keys
    )
    found = Edges.of(open_local_graph(config))
    found = found if is_local else dataclasses.replace(found, store=None)
    return matrix.GraphMatrix(found, RankingState(target="u2i", weighting=kind), config, POOL)


def packed(lists, universe, damage=bytes):
    """Lay lists out as native/elias_fano.h describes, for universes that no test could load."""
    starts = _native.plan_lists(np.array(list(map(len, lists)), np.uint64), universe)
    data = b""
    for values, size in zip((one.tolist() for one in lists), np.diff(starts[1::2]), strict=True):
        count = len(values)
        low = max(0, (universe // max(1, count)).bit_length() - 1)
        highs = 32 * len(values[64::64])
        lows = highs + count + (universe >> low)
        bits = sum(value >> low << 32 * n for n, value in enumerate(values[64::64]))
        for i, value in enumerate(values):
            bits |= 1 << highs + (value >> low) + i | value % (1 << low) << lows + i * low
        data += bits.to_bytes(int(size), "little")
    arrays = (
        np.frombuffer(damage(data) + bytes(8), np.uint8),
        np.empty(0, np.uint64),
        np.ones(2, "f"),
    )
    return _native.Shard([_native.Adjacency(0, 0, universe, starts, *arrays)])


def factors_of(graph):
    return graph.factors(*np.random.default_rng(0).uniform(0.5, 2, (2, graph.nodes)).astype("f"))


def dense_of(graph, factors):
    dense = np.zeros((graph.nodes, graph.nodes))
    for direction, (left, right) in factors.items():
        lists = merged(graph.edges.read(direction, range(len(left))))
        weights = graph.weightings[direction].apply(lists).weights
        values = left[lists.rows] * right[lists.indices] * (1 if weights is None else weights)
        firsts = graph.types[direction.source].start, graph.types[direction.destination].start
        dense[lists.rows + firsts[0], lists.indices + firsts[1]] = values
    return dense


@settings(max_examples=10)
@given(seeds, st.sampled_from([2, 3, 4]), st.booleans())
def test_a_window_holds_just_its_own_pairs_with_their_totals(seed, columns, is_local):
    edges, rng = (
        graph_of(seed, columns=columns, is_local=is_local).edges,
        np.random.default_rng(seed),
    )
    for direction in edges.sizes:
        rows, count = range(3, edges.counts[direction.source]), edges.counts[direction.destination]
        starts = rng.integers(count, size=len(rows), dtype=np.uint32)
        widths = rng.integers(count + 9, size=len(rows), dtype=np.uint32)
        whole = merged(edges.read(direction, rows))
        is_inside = (whole.indices.astype(int) - starts[whole.rows]) % count < widths[whole.rows]
        for windows, expected in ((None, whole), ((starts, widths), filtered(whole, is_inside))):
            found = edges.pairs(direction, rows, True, True, windows)
            for name in ("offsets", "indices", "times"):
                np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
            np.testing.assert_allclose(found.weights, expected.weights, 1e-5)
            bare = edges.pairs(direction, rows, False, False, windows)
            np.testing.assert_array_equal(bare.indices, expected.indices)


@given(seeds, st.integers(0, 31), st.integers(0, 400))
def test_a_list_of_any_density_loses_just_its_repeats(seed, bits, count):
    rng = np.random.default_rng(seed)
    universe = int(rng.integers(1 << bits, (2 << bits) - 1, endpoint=True)) - (bits == 31)
    values = np.sort(rng.random(count) ** 3 * universe).astype(np.uint32)
    shard = packed([values, values[::2]], universe)
    offsets, found, _, _ = _native.merge_packed_lists(shard, 0, 0, 2, False, None, None)
    np.testing.assert_array_equal(found[: offsets[1]], np.unique(values))
    np.testing.assert_array_equal(found[offsets[1] :], np.unique(values[::2]))
    damaged = packed([values, values[::2]], universe, lambda data: rng.bytes(len(data)))
    for windows in (None, tuple(rng.integers(universe, size=(2, 2), dtype=np.uint32))):
        found = _native.merge_packed_lists(damaged, 0, 0, 2, False, None, windows)[1]
        assert (found < universe).all()


@pytest.mark.parametrize("kernels", _native.instruction_sets())
def test_a_column_s_product_is_the_same_in_a_slice_of_any_width(kernels, monkeypatch):
    monkeypatch.setenv("SHARDWALK_KERNELS", kernels)
    graph = graph_of(0, kind="log")
    factors = factors_of(graph)
    table, base = np.random.default_rng(0).normal(size=(2, graph.nodes, 160)).astype(np.float32)
    expected = base + dense_of(graph, factors) @ table
    for sample, error in ((None, 1e-5), ({}, 4e-3)):
        whole = graph.multiply(factors, table, np.empty_like(table), base, sample)
        np.testing.assert_allclose(whole, expected, atol=error * abs(expected).max())
        for width in (2, 8, 24, 62, 64):
            part, before = (one[:, 8 : 8 + width].copy() for one in (table, base))
            found = graph.multiply(factors, part, before, before, sample)
            np.testing.assert_allclose(found, whole[:, 8 : 8 + width], 0, 1e-3 * (width % 8 > 0))


def test_samples_fit_their_budget_and_average_to_the_whole_graph(monkeypatch):
    monkeypatch.setattr(matrix, "sampled_entries", lambda nodes: 2000)
    graph = graph_of(0)
    factors, table = factors_of(graph), np.random.default_rng(0).random((graph.nodes, 8), "f")
    samples = [graph.sample(0, step) for step in range(200)]
    sizes = [sum(len(b[1].indices) for blocks in one.values() for b in blocks) for one in samples]
    assert sum(graph.pairs.values()) > 5000
    assert np.mean(sizes) == pytest.approx(2000, rel=0.2)
    products = [graph.multiply(factors, table, np.empty_like(table), None, one) for one in samples]
    expected = dense_of(graph, factors) @ table
    assert abs(products[0] / expected - 1).mean() > 0.1
    assert abs(np.mean(products, axis=0) / expected - 1).mean() < 0.03


@pytest.mark.parametrize("columns", [2, 3])
def test_packed_held_and_fetched_lists_train_alike(monkeypatch, columns):
    monkeypatch.setattr(matrix, "sampled_entries", lambda nodes: 2000)
    config, tables = config_of(model="lightgcn", embed_size=8, neg_num=50), []
    for is_local, holds in ((True, False), (False, True), (False, False)):
        monkeypatch.setattr(matrix, "can_hold", lambda entries, holds=holds: holds)
        graph = graph_of(0, columns=columns, is_local=is_local, kind="log")
        model = LightGcn(graph, config, RankingState())
        tables.append(model.new_tables())
        model.start(tables[-1][0])
        model.step(tables[-1], 0, 8)
    for other in tables[1:]:
        np.testing.assert_array_equal(other[0], tables[0][0])


def test_a_store_that_is_mapped_from_its_cache_gives_the_same_lists():
    held, mapped = (graph_of(0, columns=4, **keys) for keys in ({}, {"cache_dir": "cache"}))
    assert not mapped.edges.store.lists[0].packed.flags.writeable
    rows = range(len(held.types["u"]))
    for name in ("offsets", "indices", "weights", "times"):
        ours, theirs = (getattr(one.lists(TARGET, rows), name) for one in (held, mapped))
        np.testing.assert_array_equal(ours, theirs)


def test_a_large_graph_gets_fewer_steps():
    steps = [LightGcn.steps_for(edges) for edges in (1, 3_000_000, 4_000_000, 6_000_000, 10**10)]
    assert steps == [24, 24, 18, 12, 12]


def test_a_step_reads_no_more_than_its_sample_of_a_dense_graph(monkeypatch):
    monkeypatch.setattr(matrix, "sampled_entries", lambda nodes: 4 * nodes)
    graph = graph_of(0, users=2000, items=2000, edges=150_000, columns=2)
    model = LightGcn(graph, config_of(model="lightgcn", embed_size=8, neg_num=8), RankingState())
    tables, read, merge = model.new_tables(), [], _native.merge_packed_lists
    model.step(tables, 0, 8)

    def counting(*arguments):
        read.append(len((lists := merge(*arguments))[1]))
        return lists

    monkeypatch.setattr(_native, "merge_packed_lists", counting)
    model.step(tables, 1, 8)
    assert 4 * graph.nodes / 2 < sum(read) < 0.1 * sum(graph.pairs.values())


@pytest.mark.parametrize("span", [0, 0.15])
def test_shares_of_the_sources_need_only_their_windows_of_the_destinations(monkeypatch, span):
    monkeypatch.setattr(softmax, "_MIN_SPAN", span)
    graph = graph_of(0, users=1500, items=900, edges=9000)
    factors, rng = factors_of(graph), np.random.default_rng(0)
    loss = SoftmaxLoss(graph, factors, dict.fromkeys(factors, Negatives(40)), graph, 0.5)
    table = rng.normal(0, 0.25, (graph.nodes, 16)).astype(np.float32)
    expected, found = np.empty((2, *table.shape), np.float32)
    whole = loss.gradient(table, expected, np.random.default_rng(1))
    total = loss.positives(table, found)
    for direction, draw in loss.draw(np.random.default_rng(1)).items():
        ends = graph.types[direction.source], graph.types[direction.destination]
        for sources in chunks(0, len(ends[0]), 4 * draw.group):
            first, length = draw.window(sources)
            assert length < 0.6 * len(ends[1])
            rows = ends[1].start + (first + np.arange(length)) % len(ends[1])
            at = slice(ends[0].start + sources.start, ends[0].start + sources.stop)
            pushes = np.zeros_like(table[rows])
            total += loss.denominators(
                direction, draw, sources, table[at], found[at], table[rows], pushes
            )
            found[rows] += pushes
    assert total == pytest.approx(whole)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("span", [0, 0.15])
def test_negatives_fall_evenly_and_a_source_s_own_neighbours_are_left_out(monkeypatch, span):
    monkeypatch.setattr(softmax, "_MIN_SPAN", span)
    graph = graph_of(0, users=1500, items=900, edges=30_000)
    factors, rng = factors_of(graph), np.random.default_rng(0)
    loss = SoftmaxLoss(graph, factors, {TARGET: Negatives(40)}, graph, 1.0)
    draw, lists = loss.draw(rng)[TARGET], graph.lists(TARGET, range(len(graph.types["u"])))
    assert np.mean(np.bincount(draw.rows.ravel(), minlength=draw.destinations) == 1) > 0.85
    # Between vectors of zeros, a denominator counts the negatives that are not left out.
    users, items = (np.zeros((len(graph.types[end]), 16), np.float32) for end in "ui")
    sources = np.arange(len(users))
    counts = (~lists.holds(sources[:, None], draw.rows[sources // draw.group])).sum(axis=1)
    found = loss.denominators(TARGET, draw, range(len(users)), users, users, items, items)
    assert found == pytest.approx(
        np.average(np.log(counts), weights=graph.row_sums(TARGET, factors))
    )
