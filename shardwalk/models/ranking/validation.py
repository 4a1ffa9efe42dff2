"""A copy of the graph with some of the target's edges held out, on which settings are tried.

Of a large graph it takes a sample. Trials train their own small tables, so the job itself trains
on every edge, and no trial has seen the edges that score it.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.models.ranking.matrix import GraphMatrix, sorted_lists, transposed
from shardwalk.models.ranking.state import K
from shardwalk.models.seeds import pick_pairs
from shardwalk.serving.ranking import hits_in, top_k

_HELD_SHARE = 0.15
# Fewer held-out edges than this say too little to choose by.
_MIN_HELD = 200
_MIN_QUERIES, _MAX_QUERIES, _SCORES = 500, 4000, 10**8
# Past this size, the sample grows with the square root of the graph.
_WHOLE_EDGES, _MAX_SAMPLE_EDGES = 2_000_000, 16_000_000
# At this many edges for each second and thread of a time limit, trials take about a quarter of it.
_EDGES_PER_SECOND = 20_000


def sample_edges(edges: int, config: Config, threads: int) -> int:
    """Return how many of a graph's edges the trials train on."""
    affordable = _EDGES_PER_SECOND * threads * (config.max_time or math.inf)
    return math.ceil(min(edges, math.sqrt(edges * _WHOLE_EDGES), _MAX_SAMPLE_EDGES, affordable))


@dataclass(frozen=True)
class _Edges:
    """One relation's edges, each once, sorted by source and then destination."""

    sources: RowArray
    destinations: RowArray
    weights: Floats | None

    def where(self, mask: NDArray[np.bool_]) -> "_Edges":
        weights = None if self.weights is None else self.weights[mask]
        return _Edges(self.sources[mask], self.destinations[mask], weights)


class Validation:
    """`graph` is what trials train on. The `queries` are the sources that have held-out edges."""

    def __init__(self, graph: GraphMatrix, target: Relation, held: _Edges) -> None:
        self.graph, self.target = graph, target
        self.queries = np.unique(held.sources)
        count = int(self.queries[-1]) + 1
        self.held = Csr.of_pairs(held.sources, held.destinations, count).take(self.queries)
        self._seen = graph.lists(target, range(count)).take(self.queries)
        if target.source == target.destination:
            self._seen = self._seen.with_pairs(np.arange(len(self.queries)), self.queries)
        self.als_table: Floats | None = None
        """What ALS makes of `graph` by default, once a trial has needed that."""

    @staticmethod
    def of(whole: GraphMatrix, target: Relation, config: Config) -> "Validation | None":
        """Return None if the graph is too small to spare enough edges."""
        if target not in whole.edges:
            return None
        edges, counts = _renumbered(_sample(whole, target, config), whole)
        ours = edges[target]
        queries = min(
            _MAX_QUERIES, max(_MIN_QUERIES, _SCORES // max(1, counts[target.destination]))
        )
        # Rows are in random order, so the first sources are a random sample.
        is_held = ours.sources < queries
        is_held[is_held] = pick_pairs(
            ours.sources[is_held], ours.destinations[is_held], config.seed, _HELD_SHARE
        )
        if is_held.sum() < _MIN_HELD:
            return None
        edges[target] = ours.where(~is_held)
        lists: dict[Relation, Csr] = {}
        for relation, some in edges.items():
            lists |= _both_ways(relation, some, counts)
        sizes = {direction: len(one.indices) for direction, one in lists.items()}
        graph = GraphMatrix(counts, lists, sizes, whole.declared, whole.pool)
        return Validation(graph, target, ours.where(is_held))

    def recall(self, vectors: Floats) -> float:
        """Score a vector for each node of `graph`."""
        queries = self.graph.of_type(vectors, self.target.source)[self.queries]
        items = self.graph.of_type(vectors, self.target.destination)
        return self.recall_of(top_k(queries, items, self._seen, K, self.graph.pool))

    def recall_of(self, best: RowArray) -> float:
        """Score a list for each query."""
        return float(np.mean(hits_in(best[:, :K], self.held).sum(axis=1) / self.held.sizes))


def _sample(whole: GraphMatrix, target: Relation, config: Config) -> dict[Relation, _Edges]:
    """Take all the edges of the first sources, in one direction of each relation."""
    total = sum(whole.edges.values()) // 2 + 1
    wanted, edges = sample_edges(total, config, whole.pool.threads), {}
    for direction in sorted(whole.edges, key=lambda d: (d != target, d.source != target.source)):
        if direction.reversed in edges:
            continue
        # A small relation beside the target's, such as the items' tags, is taken whole.
        size = total if direction.source == target.source else whole.edges[direction]
        sources = whole.types[direction.source]
        lists = whole.lists(direction, range(math.ceil(len(sources) * min(1, wanted / size))))
        some = _Edges(lists.rows, lists.indices, lists.weights)
        is_one_type = direction.source == direction.destination
        edges[direction] = some.where(some.sources < some.destinations) if is_one_type else some
    return edges


def _renumbered(
    edges: dict[Relation, _Edges], whole: GraphMatrix
) -> tuple[dict[Relation, _Edges], dict[NodeType, int]]:
    """Leave out the nodes that are in none of the edges, and count the others."""
    is_used = {name: np.zeros(len(rows), bool) for name, rows in whole.types.items()}
    for relation, some in edges.items():
        is_used[relation.source][some.sources] = True
        is_used[relation.destination][some.destinations] = True
    numbers = {name: np.cumsum(used, dtype=np.uint32) - 1 for name, used in is_used.items()}
    return {
        relation: _Edges(
            numbers[relation.source][some.sources],
            numbers[relation.destination][some.destinations],
            some.weights,
        )
        for relation, some in edges.items()
    }, {name: int(used.sum()) for name, used in is_used.items()}


def _both_ways(
    relation: Relation, edges: _Edges, counts: dict[NodeType, int]
) -> dict[Relation, Csr]:
    sources, destinations, weights = edges.sources, edges.destinations, edges.weights
    if relation.source == relation.destination:
        # Each source is below its destination, so with the reversed edges first, lists are sorted.
        rows, indices = np.r_[destinations, sources], np.r_[sources, destinations]
        doubled = None if weights is None else np.tile(weights, 2)
        return {relation: sorted_lists(rows, indices, doubled, counts[relation.source])}
    sizes = np.bincount(sources, minlength=counts[relation.source])
    forwards = Csr.of_sizes(sizes, destinations, weights)
    return {
        relation: forwards,
        relation.reversed: transposed(forwards, counts[relation.destination]),
    }
