"""The graph as a symmetric sparse matrix, which the kernels work through a block of rows at a time.

A small graph is unpacked once. A large one stays packed, in this process or on graph servers, and
each block is unpacked when its turn comes. Both give the same numbers.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.machine import instruction_set
from shardwalk.models.ranking.dense import as_slice, in_parallel
from shardwalk.models.ranking.edges import Edges, sliced
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool, chunks
from shardwalk.serving.fold_in import merged

Factors = Mapping[Relation, tuple[Floats, Floats]]
"""For each direction, a factor for each source and one for each destination. An entry's value is
its weight times both."""
Entries = tuple[NDArray[np.int64], RowArray, Floats | None, Floats | None, Floats | None]
"""A block as the kernels take it: offsets, columns, weights, row factors and column factors."""

MAX_UNPACKED_ENTRIES = 1 << 25
MAX_BLOCK_ENTRIES, _MIN_BLOCK_ENTRIES = 1 << 20, 1 << 15
# At a weight of 0, the nodes that have only that relation would get no vectors.
_MIN_RELATION_WEIGHT = 1e-3


class GraphMatrix:
    """The edges with one entry for each pair, weighted as a state says."""

    def __init__(self, edges: Edges, state: RankingState, config: Config, pool: Pool) -> None:
        ends = np.cumsum(list(edges.counts.values())).tolist()
        self.types = {
            name: range(end - count, end)
            for (name, count), end in zip(edges.counts.items(), ends, strict=True)
        }
        """Each type's rows in a table."""
        self.nodes: int = ends[-1]
        self.edges, self.pool, self.target = edges, pool, Relation.parse(state.target)
        # The loader has already applied a weighting that the config asks for.
        kind = state.weighting if config.stored_weighting == "raw" else "raw"
        self.weightings = {one: edges.weighting(one, kind) for one in edges.sizes}
        self._held: dict[Relation, Csr] = {}
        if sum(edges.sizes.values()) <= MAX_UNPACKED_ENTRIES:
            whole = in_parallel(
                pool, lambda d: self.lists(d, range(edges.counts[d.source])), edges.sizes
            )
            self._held = dict(zip(edges.sizes, whole, strict=True))
        self.pairs: dict[Relation, int] = {}
        """The entries of each direction. They are counted while the degrees are added up."""
        self.degrees = {direction: self.row_sums(direction) for direction in edges.sizes}
        """The total weight of each source's edges."""
        self.scales = {direction: self._scale(direction, state) for direction in edges.sizes}
        """What each direction's weights are multiplied by."""
        self.total_degrees = np.zeros(self.nodes, np.float32)
        """Each node's scaled degree in all directions. It is above 0."""
        for direction, degrees in self.degrees.items():
            self.of_type(self.total_degrees, direction.source)[:] += (
                self.scales[direction] * degrees
            )
        self.total_degrees.clip(min=1e-6, out=self.total_degrees)

    def _scale(self, direction: Relation, state: RankingState) -> float:
        """Make a pair of the target weigh 1 on average.

        Another relation's total follows the square root of its pairs, because a rare one, such as
        purchases beside views, says more with each of them.
        """
        weights = state.relation_weights
        weight = weights.get(str(direction), weights.get(str(direction.reversed), 1))
        total = math.sqrt(self.pairs[direction] * self.pairs[self.target])
        return (
            max(weight, _MIN_RELATION_WEIGHT)
            * total
            / float(self.degrees[direction].sum(dtype=float))
        )

    def of_type(self, values: Floats, node_type: NodeType) -> Floats:
        """Return a view of one type's rows."""
        return values[as_slice(self.types[node_type])]

    def leaving(self, node_type: NodeType) -> list[Relation]:
        return [direction for direction in self.edges.sizes if direction.source == node_type]

    def blocks(self, node_type: NodeType, multiple: int = 1, parts: int = 0) -> list[range]:
        """Cut a type into ranges, by default for the threads. Rows are in random order."""
        count = len(self.types[node_type])
        cost = 4 * count + sum(self.edges.sizes[one] for one in self.leaving(node_type))
        parts = parts or min(2 * self.pool.threads, cost // _MIN_BLOCK_ENTRIES)
        parts = max(parts, math.ceil(cost / MAX_BLOCK_ENTRIES), 1)
        return list(chunks(0, count, multiple * max(1, math.ceil(count / parts / multiple))))

    def lists(self, direction: Relation, rows: range) -> Csr:
        """Return some sources' lists, which are sorted and have no repeats."""
        if self._held:
            return sliced(self._held[direction], rows)
        return self.weightings[direction].apply(merged(self.edges.read(direction, rows)))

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

        def add_up(rows: range) -> int:
            entries = self.entries(direction, rows, factors)
            _native.sum_entries(
                entries, len(self.types[direction.destination]), sums[as_slice(rows)]
            )
            return len(entries[1])

        self.pairs[direction] = sum(in_parallel(self.pool, add_up, self.blocks(direction.source)))
        return sums

    def edge_counts(self) -> NDArray[np.int64]:
        """Count each source's edges in the target, with their repeats."""
        blocks = self.blocks(self.target.source, parts=1)
        return np.concatenate([self.edges.read(self.target, rows).sizes for rows in blocks])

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
