"""A copy of the graph with some of the target's edges held out, on which settings are tried.

Of a large graph it takes a sample. Trials train their own small tables, so the job itself trains
on every edge, and no trial has seen the edges that score it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr, filtered, merged
from shardwalk.machine import allowed_memory
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.state import K
from shardwalk.models.seeds import pick_pairs
from shardwalk.parallel import Pool
from shardwalk.serving.fold_in import MAX_LATER
from shardwalk.serving.ranking import hits_in, top_k

_HELD_SHARE, _LATEST_SHARE = 0.15, 0.1
# Fewer held-out edges than this say too little to choose by.
_MIN_HELD = 200
_MIN_QUERIES, _MAX_QUERIES, _SCORES = 800, 4000, 10**8
# Past this size, the sample grows with the cube root of the graph.
_WHOLE_EDGES, _MAX_SAMPLE_EDGES = 2_000_000, 16_000_000
# At this many edges for each second and thread of a time limit, trials take about a quarter of it.
_EDGES_PER_SECOND = 20_000
# Trials keep to about half of the memory, by the sample's edges and by the values of its nodes.
_BYTES_PER_EDGE, _BYTES_PER_VALUE = 100, 56

AGES = (np.arange(256, dtype=np.float32) / 255) ** 2
"""For each high byte of an entry's time, the share of its relation's edges that are later."""


def sample_edges(edges: int, nodes: int, config: Config, threads: int, memory: int) -> int:
    """Return how many of a graph's edges the trials train on."""
    in_time = _EDGES_PER_SECOND * threads * (config.max_time or math.inf)
    # A sample soon meets most of the items, so its nodes fall only with the root of its edges.
    node_share = memory / (_BYTES_PER_VALUE * nodes * config.embed_size)
    affordable = min(in_time, memory / _BYTES_PER_EDGE, edges * node_share**2)
    return math.ceil(min(edges, math.cbrt(edges * _WHOLE_EDGES**2), _MAX_SAMPLE_EDGES, affordable))


class Validation:
    """Trials train on `edges`. The `queries` are the sources that have held-out edges."""

    def __init__(self, edges: Edges, target: Relation, held: Csr, pool: Pool) -> None:
        self.edges, self.target, self.pool = edges, target, pool
        self.queries: RowArray = np.flatnonzero(held.sizes).astype(np.uint32)
        self.held = held.take(self.queries)
        self.seen = merged(edges.read(target, range(self.queries[-1] + 1)).take(self.queries))
        """The queries' edges in `edges`. They have times if the latest edges were held out."""
        self._excluded = self.seen
        if target.source == target.destination:
            self._excluded = self.seen.with_pairs(np.arange(len(self.queries)), self.queries)

    @staticmethod
    def of(whole: Edges, target: Relation, config: Config, pool: Pool) -> "Validation | None":
        """Return None if the graph is too small to spare enough edges."""
        lists, counts = _renumbered(_sample(whole, target, config, pool.threads), whole)
        items = max(1, counts[target.destination])
        queries = min(_MAX_QUERIES, max(_MIN_QUERIES, _SCORES // items))
        past = {relation: _before_the_latest(one) for relation, one in lists.items()}
        if past[target].times is None:
            kept, held = _split_at_random(merged(past[target]), queries, config.seed)
        else:
            # More settings are tried where there are times, so each is scored on fewer queries.
            kept, held = _split_by_time(merged(lists[target]), merged(past[target]), queries // 2)
            lists = past
        if len(held.indices) < _MIN_HELD:
            return None
        return Validation(
            Edges.held(counts, lists | {target: kept}, whole.declared), target, held, pool
        )

    def recall(self, queries: Floats, items: Floats) -> float:
        """Score a vector for each query, against one for each of the target's items."""
        return self.recall_of(top_k(queries, items, self._excluded, K, self.pool))

    def recall_of(self, best: RowArray) -> float:
        """Score a list for each query."""
        return float(np.mean(hits_in(best, self.held).sum(axis=1) / self.held.sizes))


def _sample(whole: Edges, target: Relation, config: Config, threads: int) -> dict[Relation, Csr]:
    """Take all the edges of the first sources, in one direction of each relation."""
    total = sum(whole.sizes.values()) // 2 + 1
    nodes = sum(whole.counts.values())
    wanted, sample = sample_edges(total, nodes, config, threads, allowed_memory()), {}
    for direction in sorted(whole.sizes, key=lambda d: (d != target, d.source != target.source)):
        if direction.reversed in sample:
            continue
        # A small relation beside the target's, such as the items' tags, is taken whole.
        size = total if direction.source == target.source else whole.sizes[direction]
        sources = math.ceil(whole.counts[direction.source] * min(1, wanted / size))
        lists = whole.read(direction, range(sources))
        if direction == direction.reversed:
            lists = filtered(
                Csr(lists.offsets, lists.indices, lists.weights), lists.rows < lists.indices
            )
        sample[direction] = lists
    return sample


def _renumbered(
    sample: dict[Relation, Csr], whole: Edges
) -> tuple[dict[Relation, Csr], dict[NodeType, int]]:
    """Leave out the nodes that are in none of the edges, and count the others."""
    is_used = {name: np.zeros(count, bool) for name, count in whole.counts.items()}
    for relation, lists in sample.items():
        is_used[relation.source][: len(lists)] |= lists.sizes > 0
        is_used[relation.destination][lists.indices] = True
    renumbered = {}
    for relation, lists in sample.items():
        ends = lists.offsets[1:].take(np.flatnonzero(is_used[relation.source]), mode="clip")
        numbers = np.cumsum(is_used[relation.destination], dtype=np.uint32) - 1
        renumbered[relation] = Csr(
            np.r_[0, ends], numbers[lists.indices], lists.weights, lists.times
        )
    return renumbered, {name: int(used.sum()) for name, used in is_used.items()}


def _split_at_random(lists: Csr, queries: int, seed: int) -> tuple[Csr, Csr]:
    """Hold out edges of the first sources, which are a random sample."""
    is_held, end = np.zeros(len(lists.indices), bool), lists.offsets[min(queries, len(lists))]
    is_held[:end] = pick_pairs(lists.rows[:end], lists.indices[:end], seed, _HELD_SHARE)
    return filtered(lists, ~is_held), filtered(lists, is_held)


def _split_by_time(whole: Csr, past: Csr, queries: int) -> tuple[Csr, Csr]:
    """Hold out the new items of the sources that came back after `past`.

    Those may be few, and they say little about the next item within a session. So some of the
    other sources hold out their own latest items.
    """
    rows = whole.rows
    is_future = ~past.holds(rows, whole.indices) & (past.sizes > 0)[rows]
    returned = np.unique(rows[is_future])[: 2 * queries // 3]
    is_future &= np.isin(rows, returned)
    others = np.flatnonzero((past.sizes > 1) & (past.sizes == whole.sizes))
    others = others[: max(_MIN_QUERIES - len(returned), len(returned) // 2)]
    rows, later = past.rows, _later(past)
    is_last = np.isin(rows, others) & (later < _HELD_SHARE * past.sizes[rows])
    # A source whose items all came at once has no latest ones.
    is_last &= (filtered(past, ~is_last).sizes > 0)[rows]
    kept, future = filtered(past, ~is_last), filtered(whole, is_future)
    assert kept.times is not None
    times = (kept.times >> 8 << 8 | _later(kept).clip(max=MAX_LATER)).astype(np.uint16)
    held = Csr.of_pairs(
        np.r_[future.rows, rows[is_last]], np.r_[future.indices, past.indices[is_last]], len(whole)
    )
    return Csr(kept.offsets, kept.indices, kept.weights, times), held


def _before_the_latest(lists: Csr) -> Csr:
    """Drop a relation's latest edges, and count the others' ages from then.

    If the times are too coarse for that, it drops the times instead.
    """
    if lists.times is None or (is_past := AGES[lists.times >> 8] >= _LATEST_SHARE).mean() < 0.5:
        return Csr(lists.offsets, lists.indices, lists.weights)
    past = filtered(lists, is_past)
    assert past.times is not None
    newest = AGES[past.times.min() >> 8]
    ages = np.searchsorted(AGES, (AGES - newest) / max(1e-6, 1 - newest)).clip(max=255)
    times = (ages[past.times >> 8] << 8 | past.times & MAX_LATER).astype(np.uint16)
    return Csr(past.offsets, past.indices, past.weights, times)


def _later(lists: Csr) -> NDArray[np.int64]:
    """Count for each entry the entries of its row that are strictly later."""
    assert lists.times is not None
    rows = lists.rows
    keys = rows.astype(np.int64) << 16 | lists.times
    return np.searchsorted(np.sort(keys), keys) - lists.offsets[rows]
