"""The graph as a symmetric sparse matrix, which the kernels work through a block of rows at a time.

A small graph is unpacked once. A large one stays packed, in this process or on graph servers, and
each block is unpacked when its turn comes. Both give the same numbers.
"""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.csr import Csr
from shardwalk.graph.client import GraphClient
from shardwalk.machine import instruction_set
from shardwalk.models.ranking.dense import as_slice, in_parallel
from shardwalk.parallel import Pool, chunks

Factors = Mapping[Relation, tuple[Floats, Floats]]
"""For each direction, a factor for each source and one for each destination. An entry's value is
its weight times both."""
Entries = tuple[NDArray[np.int64], RowArray, Floats | None, Floats | None, Floats | None]
"""A block as the kernels take it: offsets, columns, weights, row factors and column factors."""

MAX_UNPACKED_ENTRIES = 1 << 25
MAX_BLOCK_ENTRIES, _MIN_BLOCK_ENTRIES = 1 << 20, 1 << 15
_MEDIAN_ENTRIES = 1 << 16


class GraphMatrix:
    """Each direction's edges, with nodes numbered within their types.

    The reverse of each direction is there too, and holds the same edges with the same weights.
    """

    def __init__(
        self,
        counts: Mapping[NodeType, int],
        lists: Mapping[Relation, Csr] | Callable[[Relation, range], Csr],
        edges: Mapping[Relation, int],
        declared: Collection[Relation],
        pool: Pool,
    ) -> None:
        """`lists` holds each direction, or reads a block of it. `edges` counts its edges."""
        ends = np.cumsum(list(counts.values())).tolist()
        self.types = {
            name: range(end - counts[name], end) for name, end in zip(counts, ends, strict=True)
        }
        """Each type's rows in a table."""
        self.nodes: int = ends[-1]
        self.edges = {direction: count for direction, count in edges.items() if count}
        self.declared, self.pool, self._lists = declared, pool, lists
        self.degrees = {direction: self.row_sums(direction) for direction in self.edges}
        """The total weight of each source's edges."""
        # A rare relation, such as purchases beside views, says more with each of its edges.
        unit = sum(edges.values()) / sum(map(math.sqrt, edges.values()))
        self.scales = {
            direction: unit * math.sqrt(count) / float(self.degrees[direction].sum(dtype=float))
            for direction, count in self.edges.items()
        }
        """What each direction's weights count for. Over the graph, an edge then weighs 1."""
        self.total_degrees = np.zeros(self.nodes, np.float32)
        """Each node's scaled degree in all directions. It is above 0."""
        for direction, degrees in self.degrees.items():
            self.of_type(self.total_degrees, direction.source)[:] += (
                self.scales[direction] * degrees
            )
        self.total_degrees.clip(min=1e-6, out=self.total_degrees)

    @staticmethod
    def of(graph: GraphClient, pool: Pool) -> "GraphMatrix":
        """The graph must have been loaded with symmetry."""
        summary = graph.summary
        edges = {one.relation: one.edges for one in summary.directions}
        counts = {one.name: one.count for one in summary.types}
        medians = {
            one.relation: _median_weight(graph, min(one.relation, one.relation.reversed), one.edges)
            for one in summary.directions
            if one.weighted
        }

        def read(direction: Relation, rows: range | None = None) -> Csr:
            lists = Csr.join([piece for _, piece in graph.list_pieces(direction, rows)])
            return _damped(_merged(lists), medians.get(direction, 1))

        declared = {one.relation for one in summary.relations}
        if sum(edges.values()) > MAX_UNPACKED_ENTRIES:
            return GraphMatrix(counts, read, edges, declared, pool)
        held = dict(zip(edges, in_parallel(pool, read, edges), strict=True))
        return GraphMatrix(counts, held, edges, declared, pool)

    def of_type(self, values: Floats, node_type: NodeType) -> Floats:
        """Return a view of one type's rows."""
        return values[as_slice(self.types[node_type])]

    def leaving(self, node_type: NodeType) -> list[Relation]:
        return [direction for direction in self.edges if direction.source == node_type]

    def blocks(self, node_type: NodeType, multiple: int = 1) -> list[range]:
        """Cut a type into ranges for the threads. Rows are in random order, so they cost alike."""
        count = len(self.types[node_type])
        cost = 4 * count + sum(self.edges[direction] for direction in self.leaving(node_type))
        parts = min(2 * self.pool.threads, cost // _MIN_BLOCK_ENTRIES)
        parts = max(parts, math.ceil(cost / MAX_BLOCK_ENTRIES), 1)
        return list(chunks(0, count, multiple * max(1, math.ceil(count / parts / multiple))))

    def lists(self, direction: Relation, rows: range) -> Csr:
        """Return some sources' lists, which are sorted and have no repeats."""
        if callable(self._lists):
            return self._lists(direction, rows)
        whole = self._lists[direction]
        offsets = whole.offsets[rows.start : rows.stop + 1]
        at = slice(offsets[0], offsets[-1])
        weights = None if whole.weights is None else whole.weights[at]
        return Csr(offsets - offsets[0], whole.indices[at], weights)

    def entries(self, direction: Relation, rows: range, factors: Factors | None = None) -> Entries:
        lists = self.lists(direction, rows)
        if factors is None:
            return entries_of(lists)
        left, right = factors[direction]
        return lists.offsets, lists.indices, lists.weights, left[as_slice(rows)], right

    def terms(
        self, node_type: NodeType, rows: range, factors: Factors, table: Floats
    ) -> list[tuple[Entries, Floats]]:
        """Pair a block's entries in each direction with the vectors that they lead to."""
        return [
            (self.entries(direction, rows, factors), self.of_type(table, direction.destination))
            for direction in self.leaving(node_type)
        ]

    def factors(self, left: Floats, right: Floats) -> Factors:
        """Turn two factors for each node into those of each direction, with its scale."""
        return {
            direction: (
                self.of_type(left, direction.source) * np.float32(scale),
                self.of_type(right, direction.destination),
            )
            for direction, scale in self.scales.items()
        }

    def row_sums(self, direction: Relation, factors: Factors | None = None) -> Floats:
        sums = np.empty(len(self.types[direction.source]), np.float32)

        def add_up(rows: range) -> None:
            entries = self.entries(direction, rows, factors)
            _native.sum_entries(
                entries, len(self.types[direction.destination]), sums[as_slice(rows)]
            )

        list(in_parallel(self.pool, add_up, self.blocks(direction.source)))
        return sums

    def multiply(
        self, factors: Factors, table: Floats, out: Floats, base: Floats | None = None
    ) -> Floats:
        """Write `base + matrix @ table` to `out`, which must not be `table`, and return it."""
        kernels = instruction_set()

        def multiply_block(block: tuple[NodeType, range]) -> None:
            node_type, rows = block
            at = as_slice(self.types[node_type][rows.start : rows.stop])
            terms = self.terms(node_type, rows, factors, table)
            _native.propagate(terms, out[:0] if base is None else base[at], out[at], kernels)

        blocks = [(name, rows) for name in self.types for rows in self.blocks(name)]
        list(in_parallel(self.pool, multiply_block, blocks))
        return out


def entries_of(lists: Csr) -> Entries:
    return lists.offsets, lists.indices, lists.weights, None, None


def sorted_lists(rows: RowArray, indices: RowArray, weights: Floats | None, count: int) -> Csr:
    """Group fewer than 2^32 entries by row. Within a row they keep their order."""
    keys = rows.astype(np.uint64) << np.uint64(32) | np.arange(len(rows), dtype=np.uint32)
    keys.sort()
    order = keys.astype(np.uint32)
    sizes = np.bincount(rows, minlength=count)
    return Csr.of_sizes(sizes, indices[order], None if weights is None else weights[order])


def transposed(lists: Csr, columns: int) -> Csr:
    return sorted_lists(lists.indices, lists.rows, lists.weights, columns)


def _merged(lists: Csr) -> Csr:
    """Make one entry of each repeated edge, with the sum of its weights."""
    is_first = np.ones(len(lists.indices) + 1, bool)
    np.not_equal(lists.indices[1:], lists.indices[:-1], out=is_first[1:-1])
    is_first[lists.offsets] = True
    if is_first.all():
        return lists
    starts = np.flatnonzero(is_first)
    weights = (
        np.diff(starts).astype(np.float32)
        if lists.weights is None
        else np.add.reduceat(lists.weights, starts[:-1])
    )
    return Csr(np.searchsorted(starts, lists.offsets), lists.indices[starts[:-1]], weights)


def _damped(lists: Csr, median: float) -> Csr:
    """Take the logarithm of the weights, so that a few huge ones cannot drown all the others."""
    if lists.weights is None:
        return lists
    weights = np.log1p(lists.weights / np.float64(median)) / math.log(2)
    return Csr(lists.offsets, lists.indices, weights.astype(np.float32))


def _median_weight(graph: GraphClient, direction: Relation, edges: int) -> float:
    sources = graph.summary.type(direction.source).count
    wanted = math.ceil(sources * _MEDIAN_ENTRIES / max(1, edges))
    # The first sources are a random sample, but may happen to have no edge in this direction.
    while (weights := _merged(graph.lists(direction, wanted)).weights) is None or not weights.any():
        if wanted >= sources:
            return 1
        wanted *= 4
    return float(np.median(weights[weights > 0]))
