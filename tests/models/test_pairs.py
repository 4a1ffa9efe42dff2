"""Skip-gram's pairs: how walks are cut, who gets them, and which rows they need."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import (
    TOY_EDGES,
    community_hit_rate,
    config_of,
    shardwalk_json,
    write_config,
    write_edges,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from shardwalk import _native
from shardwalk.arrays import aligned_zeros
from shardwalk.coordinator.leases import LeaseScheduler
from shardwalk.formats.job import Plan, Position, TableLayout, TableSpec
from shardwalk.formats.summary import TypeRows
from shardwalk.graph.pair_cache import PairCache
from shardwalk.machine import memory_status
from shardwalk.models.skipgram.tasks import cut_bucket, run_apart
from shardwalk.models.walks import pairs_of
from shardwalk.parallel import Pool
from shardwalk.params.client import ParameterClient, Partition
from shardwalk.params.service import ParameterService
from shardwalk.rpc.params_pb2 import Lease

NODES = 1000
KERNELS = _native.instruction_sets()[-1]
seeds = st.integers(0, 2**32)


@st.composite
def grids(draw):
    """The arguments of a grid. Some of its slices are empty."""
    slices, types = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    cuts = st.lists(st.integers(0, NODES), min_size=slices * types - 1, max_size=slices * types - 1)
    return draw(st.integers(1, 7)), draw(st.integers(0, 1)), slices, [0, *sorted(draw(cuts)), NODES]


def blocks_of(nodes, lengths, grid, window=3, key=0):
    packed = _native.cut_pairs(nodes, np.array(lengths, np.uint16), grid, window, key)
    return [_native.PairBlock(one, grid) for one in packed]


def counted(inputs, outputs):
    return Counter(zip(inputs.tolist(), outputs.tolist(), strict=True))


@given(seeds, st.lists(st.integers(1, 150), max_size=6), st.sampled_from([1, 3, 40, 255]), grids())
def test_each_pair_of_a_window_goes_once_to_the_owner_of_its_input(seed, lengths, window, shape):
    # Every position has a node of its own, so a pair tells where it came from.
    nodes = np.random.default_rng(seed).permutation(NODES)[: sum(lengths)].astype(np.uint32)
    whole = counted(*pairs_of((nodes, np.array(lengths, np.uint16)), NODES, window, seed))
    grid, found = _native.Grid(*shape), Counter()
    for partition, block in enumerate(blocks_of(nodes, lengths, grid, window, seed)):
        found += counted(*block.rows(grid, partition))
    assert found == whole
    contexts = {centre: set() for centre in nodes.tolist()}
    for (centre, near), count in whole.items():
        assert count == 1
        contexts[centre].add(near)
    for walk in np.split(nodes, np.cumsum(lengths, dtype=int)):
        walk = walk.tolist()
        for at, centre in enumerate(walk):
            reach = max((abs(walk.index(node) - at) for node in contexts[centre]), default=1)
            assert reach <= window
            assert contexts[centre] == set(walk[max(0, at - reach) : at + reach + 1]) - {centre}


def test_the_window_shrinks_uniformly():
    walks = np.arange(60_000, dtype=np.uint32), np.array([60_000], np.uint16)
    reaches = np.bincount(pairs_of(walks, 60_000, 5, 1)[0])[5:-5] // 2
    assert chisquare(np.bincount(reaches)[1:]).pvalue > 1e-4
    assert set(reaches) == {1, 2, 3, 4, 5}


def test_the_largest_rows_survive_packing():
    nodes = np.array([0, 2**32 - 2, 2**31], np.uint32)
    found = counted(*pairs_of((nodes, np.array([3], np.uint16)), 2**32 - 1, 1, 0))
    assert set(found) == {(0, 2**32 - 2), (2**32 - 2, 0), (2**32 - 2, 2**31), (2**31, 2**32 - 2)}


def test_bytes_that_are_cut_short_or_for_another_grid_are_refused():
    grid = _native.Grid(1, 0, 1, [0, NODES])
    nodes, lengths = np.arange(50, dtype=np.uint32), np.array([50], np.uint16)
    (packed,) = _native.cut_pairs(nodes, lengths, grid, 3, 0)
    for data, other in (
        (packed[:-1], grid),
        (packed[:3], grid),
        (packed, _native.Grid(1, 0, 1, [0, 60])),
    ):
        with pytest.raises(ValueError, match=r"cut short|add up"):
            _native.PairBlock(data, other)


def test_a_large_block_leaves_no_hole_in_the_heap():
    grid = _native.Grid(1, 0, 1, [0, 1 << 20])
    nodes = np.random.default_rng(0).integers(0, 1 << 20, 400_000, np.uint32)
    (packed,) = _native.cut_pairs(nodes, np.full(4000, 100, np.uint16), grid, 3, 0)
    blocks = [_native.PairBlock(packed.copy(), grid) for _ in range(10)]
    holding = memory_status("RssAnon")
    del blocks[:-1]
    assert holding - memory_status("RssAnon") > 8 * packed.nbytes


def test_negatives_are_drawn_exactly_and_within_their_range():
    weights = np.array([5, 0, 1, *np.arange(1, 200) ** -0.75, 0], np.float32)
    grid = _native.Grid(2, 0, 1, [0, 6, 6, 2 * len(weights)])
    sampler = _native.NegativeSampler(np.stack([weights[::-1], weights], 1).ravel(), grid, 1)
    for number, rows in ((0, [0, 2]), (2, list(range(3, 202)))):
        drawn = np.bincount(sampler.draw(number, 7, 500_000), minlength=len(weights))
        assert np.flatnonzero(drawn).tolist() == rows
        share = weights[rows].astype(np.float64)
        assert chisquare(drawn[rows], share / share.sum() * 500_000).pvalue > 1e-4


def test_the_negatives_of_a_large_table_come_in_runs_and_still_by_weight():
    rows = 200_000
    kinds = np.random.default_rng(0).integers(4, size=rows)
    sampler = _native.NegativeSampler(kinds.astype(np.float32), _native.Grid(1, 0, 1, [0, rows]), 0)
    drawn = sampler.draw(0, 7, 4_000_003).astype(int)
    assert np.median(np.abs(np.diff(drawn))) < rows / 100
    assert np.bincount(kinds[drawn]) / len(drawn) == pytest.approx(np.arange(4) / 6, abs=0.003)
    assert np.count_nonzero(np.bincount(drawn)) > 0.9999 * np.count_nonzero(kinds)


@given(seeds, grids(), st.sampled_from([5, 50, 5000]), st.booleans())
def test_tasks_train_each_pair_once_and_move_exactly_the_marked_rows(seed, shape, size, draws):
    rng, grid, outputs = np.random.default_rng(seed), _native.Grid(*shape), shape[0] << shape[1]
    walks = rng.integers(NODES, size=(3, 100), dtype=np.uint32)
    blocks = [blocks_of(nodes, [60, 40], grid)[0] for nodes in walks]
    targets = np.concatenate([block.rows(grid, 0)[1] for block in blocks])
    sampler = _native.NegativeSampler(np.full(NODES, 1 / NODES, np.float32), grid, outputs - 1)
    own, others = aligned_zeros(NODES, 16) + 0.1, aligned_zeros(NODES // outputs, 16)
    marked, trained = np.zeros(len(others), bool), 0
    for number, task in enumerate(cut_bucket(shape[2], len(targets) / outputs, size)):
        where = task.begin, task.end, task.input_slice, task.output_slices
        prepared = _native.SkipGramTask(blocks, *where, sampler, 5, draws, number)
        prepared.mark_outputs(marked)
        trained += prepared.train(own, others, 0.01, KERNELS)[0]
    assert trained == np.count_nonzero(targets % outputs == outputs - 1)
    np.testing.assert_array_equal(others.any(axis=1), marked)


@pytest.mark.parametrize("share", [0, 0.3])
def test_only_the_picked_rows_of_a_partition_travel(share):
    rows = ParameterClient(
        [ParameterService(config_of(), server_id=i, servers=3) for i in range(3)]
    )
    rows.open_tables("g", TableLayout([TypeRows("n", 0, 100)], [TableSpec("t", 4)], 0))
    picked, lease = np.random.default_rng(0).random(50) < share, Lease(generation="g")
    some, values = Partition("t", lease, 1, 1, 2, picked=picked), np.ones((50, 4), np.float32)
    rows.overwrite(some, 100, values.cumsum(axis=0))
    rows.pull(Partition("t", lease, 1), 100, whole := np.empty((100, 4), np.float32))
    assert not whole[::2].any()
    np.testing.assert_array_equal(whole[1::2], values.cumsum(axis=0) * picked[:, None])
    rows.pull(some, 100, values)
    np.testing.assert_array_equal(values, np.where(picked[:, None], whole[1::2], 1))


def test_a_short_job_leaves_untouched_rows_on_their_servers():
    idle = write_edges("idle.tsv", [(n, n + 1) for n in range(0, 80_000, 2)])
    files = {"user2item": TOY_EDGES["user2click2item"], "idle2idle": idle}
    conf = write_config(etype2files=files, meta_path="user2item-item2user", walk_times=20)
    result = shardwalk_json("run", "--conf", conf, "--workers", 2, "--set", "compression=bf16")
    # In four episodes the inputs go out four times, and whole outputs would go eight times more.
    assert result["param_servers"][0]["sent_bytes"] < 5 * 80_800 * 64 * 2
    assert community_hit_rate() > 0.9


def test_threads_take_different_slices_while_there_are_any():
    tasks, both_hold_one, held = cut_bucket(3, 9, 1), threading.Barrier(2), []

    def work(number):
        held.append(tasks[number])
        if len(held) <= 2:
            both_hold_one.wait(60)

    # In this order, the first three tasks have the same inputs.
    tasks.sort(key=lambda task: task.input_slice)
    run_apart(tasks, work, Pool(2))
    assert held[0].input_slice != held[1].input_slice
    assert held[0].output_slices != held[1].output_slices
    assert sorted(map(tasks.index, held)) == list(range(9))


def test_walks_are_made_once_for_all_workers_and_again_after_a_miss():
    made = []

    def take(cache, partition, first=0):
        def make():
            made.append(first)
            return [np.full(10, first + number, np.uint8) for number in range(8)]

        assert cache.take(first, first, partition, make)[0] == first + partition

    cache = PairCache(room=100)
    list(ThreadPoolExecutor(8).map(lambda partition: take(cache, partition), range(8)))
    assert (made, cache.size) == ([0], 0)
    for partition in (0, 0, 1):
        take(cache, partition, first=10)
    assert (made, cache.size) == ([0, 10, 10], 60)
    take(cache, 0, first=20)
    assert cache.size == 70
    cache.drop_before(21)
    assert cache.size == 0


@pytest.mark.slow
def test_a_worker_gets_only_its_own_pairs_and_the_walks_are_made_once():
    conf = write_config(threads=1, gate=None)
    alone, hits_alone = shardwalk_json("run", "--conf", conf), community_hit_rate()
    shared = shardwalk_json("run", "--conf", conf, "--workers", 6, "--set", "threads=8")
    assert shared["pairs"] == pytest.approx(alone["pairs"], rel=0.01)
    # All the walks, for each of six workers, would be 6.5 bytes a pair.
    assert shared["graph_servers"][0]["sent_bytes"] < 2.5 * shared["pairs"]
    # A partition has few rows of each type here, which once skewed the negatives.
    assert community_hit_rate() > max(0.9, hits_alone - 0.03)


def test_a_worker_gets_the_unit_that_it_has_fetched_ahead_for():
    board, request = LeaseScheduler(Plan(30, 10), Position(30)), itertools.count()
    board.complete("a", board.lease("a", next(request), 3).number)
    units = []
    for order in ("abc", "cba", "cad"):
        leases = {worker: board.lease(worker, next(request), 3) for worker in order}
        for worker, lease in leases.items():
            board.complete(worker, lease.number)
        units.append({worker: lease.unit for worker, lease in leases.items()})
    assert units == [{"a": 0, "b": 1, "c": 2}] * 2 + [{"a": 0, "d": 1, "c": 2}]
