"""The graph as a symmetric sparse matrix, which the kernels work through a block of rows at a time.

A graph in this process stays packed, and each block is unpacked when its turn comes. One on graph
servers is fetched once if it fits, and otherwise in every pass. All give the same numbers.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr, sliced
from shardwalk.machine import allowed_memory, instruction_set
from shardwalk.models.dense import by_rows, in_parallel
from shardwalk.models.ranking.edges import Edges, Windows, merged_within
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool, as_slice, chunks

Factors = Mapping[Relation, tuple[Floats, Floats]]
"""For each direction, a factor for each source and one for each destination. An entry's value is
its weight times both."""
Entries = tuple[NDArray[np.int64], RowArray, Floats | None, Floats | None, Floats | None]
"""A block as the kernels take it: offsets, columns, weights, row factors and column factors."""

Sample = Mapping[Relation, list[tuple[range, Csr, Floats]]]
"""One step's lists in blocks, with the factor by which each row makes up for what it has lost. A
direction that is not listed is taken whole."""

BLOCK_ENTRIES, _MIN_BLOCK_ENTRIES, _MAX_BLOCK_ENTRIES = 1 << 18, 1 << 15, 1 << 20
# A sample takes as much memory as a table of 64 dimensions. A small graph gains little from one.
_SAMPLED_PER_NODE, _MIN_SAMPLED = 64, 1 << 21
# At a weight of 0, the nodes that have only that relation would get no vectors.
_MIN_RELATION_WEIGHT = 1e-3


def sampled_entries(nodes: int) -> int:
    """Return how many entries a step's sample has. A graph that has no more is taken whole."""
    return max(_MIN_SAMPLED, _SAMPLED_PER_NODE * nodes)


def can_hold(entries: int, memory: int = 0) -> bool:
    """Tell whether there is room for lists that are not packed here, with weights and times."""
    return 10 * entries <= (memory or allowed_memory()) / 4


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
        self._weighted = set() if kind == "none" else set(edges.sizes)
        self._halves = np.empty(0, np.float32)
        self.lengths: dict[Relation, RowArray] = {}
        """The entries of each source."""
        self.degrees: dict[Relation, Floats] = {}
        """The total weight of each source's edges."""
        holds = edges.store is None and can_hold(sum(edges.sizes.values()))
        for direction in edges.sizes:
            self._survey(direction, holds)
        self.pairs = {one: int(lengths.sum(dtype=int)) for one, lengths in self.lengths.items()}
        """The entries of each direction."""
        self.scales = {direction: self._scale(direction, state) for direction in edges.sizes}
        """What each direction's weights are multiplied by."""
        self.total_degrees = np.zeros(self.nodes, np.float32)
        """Each node's scaled degree in all directions. It is above 0."""
        for direction, degrees in self.degrees.items():
            self.of_type(self.total_degrees, direction.source)[:] += (
                self.scales[direction] * degrees
            )
        self.total_degrees.clip(min=1e-6, out=self.total_degrees)

    def _survey(self, direction: Relation, holds: bool) -> None:
        """Read a direction for the first time, and with `holds` for the last."""
        count, columns = (
            self.edges.counts[end] for end in (direction.source, direction.destination)
        )
        lengths, degrees = np.empty(count, np.uint32), np.empty(count, np.float32)

        def survey(rows: range) -> tuple[bool, Csr | None]:
            lists = self.lists(direction, rows, times=holds)
            lengths[as_slice(rows)] = lists.sizes
            _native.sum_entries(entries_of(lists), columns, degrees[as_slice(rows)])
            is_weighted = lists.weights is not None and bool((lists.weights != 1).any())
            return is_weighted, lists if holds else None

        found = list(in_parallel(self.pool, survey, self.blocks(direction.source)))
        self.lengths[direction], self.degrees[direction] = lengths, degrees
        if not any(is_weighted for is_weighted, _ in found):
            self._weighted.discard(direction)
        if holds:
            whole = Csr.join([lists for _, lists in found if lists is not None])
            weights = whole.weights if direction in self._weighted else None
            self._held[direction] = Csr(whole.offsets, whole.indices, weights, whole.times)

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

    def blocks(
        self, node_type: NodeType, multiple: int = 1, parts: int = 0, within: range | None = None
    ) -> list[range]:
        """Cut a type into ranges, by default for the threads. Rows are in random order."""
        count = len(self.types[node_type])
        cost = 4 * count + sum(self.edges.sizes[one] for one in self.leaving(node_type))
        for_threads = max(
            min(2 * self.pool.threads, cost // _MIN_BLOCK_ENTRIES), cost // BLOCK_ENTRIES
        )
        parts = max(parts or for_threads, math.ceil(cost / _MAX_BLOCK_ENTRIES), 1)
        rows = range(count) if within is None else within
        step = multiple * max(1, math.ceil(count / parts / multiple))
        return list(chunks(rows.start, rows.stop, step))

    def lists(
        self,
        direction: Relation,
        rows: range,
        weights: bool = True,
        times: bool = True,
        windows: Windows | None = None,
    ) -> Csr:
        """Return some sources' lists, which are sorted and have no repeats.

        Weights and times that are not asked for may be left out.
        """
        weights = weights and direction in self._weighted
        if direction not in self._held:
            pairs = self.edges.pairs(direction, rows, weights, times, windows)
            return self.weightings[direction].apply(pairs)
        lists, columns = (
            sliced(self._held[direction], rows),
            self.edges.counts[direction.destination],
        )
        return lists if windows is None else merged_within(lists, columns, weights, times, windows)

    def entries(self, direction: Relation, rows: range, factors: Factors) -> Entries:
        lists, (left, right) = self.lists(direction, rows, times=False), factors[direction]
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

    def row_sums(self, direction: Relation, factors: Factors) -> Floats:
        sums = np.empty(len(self.types[direction.source]), np.float32)

        def add_up(rows: range) -> None:
            entries = self.entries(direction, rows, factors)
            _native.sum_entries(
                entries, len(self.types[direction.destination]), sums[as_slice(rows)]
            )

        list(in_parallel(self.pool, add_up, self.blocks(direction.source)))
        return sums

    def edge_counts(self, rows: range | None = None) -> NDArray[np.int64]:
        """Count the edges of the target's sources, or of some of them, with their repeats."""
        source = self.target.source
        rows = range(len(self.types[source])) if rows is None else rows
        if store := self.edges.store:
            starts = store.lists[store.summary.direction_number(self.target)].starts
            return np.diff(starts[::2]).astype(np.int64)[as_slice(rows)]
        blocks = self.blocks(source, parts=1, within=rows)
        sizes = [self.edges.read(self.target, block).sizes for block in blocks]
        return np.concatenate([np.empty(0, np.int64), *sizes])

    def sample(self, seed: int, step: int) -> Sample:
        """Cut each long list down to the neighbours in a random window of the columns.

        Columns are in random order, so that is a fair sample, and it is found without reading the
        rest of the list. It depends on nothing but the graph and these two numbers.
        """
        return {
            direction: self._sample_of(direction, np.random.default_rng([seed, step, number + 1]))
            for number, direction in enumerate(sorted(self._windows))
        }

    def _sample_of(
        self, direction: Relation, rng: "np.random.Generator"
    ) -> list[tuple[range, Csr, Floats]]:
        widths, columns = self._windows[direction], self.edges.counts[direction.destination]
        starts = rng.integers(columns, size=len(widths), dtype=np.uint32)

        def cut(rows: range) -> tuple[range, Csr, Floats]:
            windows = starts[as_slice(rows)], widths[as_slice(rows)]
            lists = self.lists(direction, rows, times=False, windows=windows)
            return rows, lists, (columns / windows[1]).astype(np.float32)

        parts = math.ceil(self.lengths[direction] @ (widths / columns) / BLOCK_ENTRIES)
        step = math.ceil(len(widths) / max(parts, 2 * self.pool.threads))
        # Lists that must be fetched whole are cut a message at a time.
        is_here = self.edges.store is not None or direction in self._held
        blocks = chunks(0, len(widths), step) if is_here else self.blocks(direction.source, parts=1)
        return list(in_parallel(self.pool, cut, blocks))

    @cached_property
    def _windows(self) -> dict[Relation, RowArray]:
        """Each row's width. All lists have one cap, which is the highest that a sample affords."""
        wanted = sampled_entries(self.nodes)
        if sum(self.pairs.values()) <= wanted:
            return {}

        def entries(cap: int) -> int:
            return sum(int(one.clip(max=cap).sum(dtype=int)) for one in self.lengths.values())

        cap = bisect_left(range(self.nodes), wanted, key=entries)
        return {
            direction: np.ceil(
                self.edges.counts[direction.destination] * (cap / lengths.clip(min=cap))
            ).astype(np.uint32)
            for direction, lengths in self.lengths.items()
            if lengths.max() > cap
        }

    def multiply(
        self,
        factors: Factors,
        table: Floats,
        out: Floats,
        base: Floats | None = None,
        sample: Sample | None = None,
    ) -> Floats:
        """Write `base + matrix @ table` to `out`, which must not be `table`, and return it.

        Slices of a multiple of 8 columns give the same bits as the whole. With a `sample` it is an
        estimate for training: the table is rounded to 16 bits, and its width must be even.
        """
        for node_type in self.types:
            sums = self.of_type(out, node_type)
            before = None if base is None else self.of_type(base, node_type)
            for direction in self.leaving(node_type):
                vectors = self.of_type(table, direction.destination)
                if sample is None:
                    self._add_exactly(direction, factors, vectors, before, sums)
                else:
                    self._add_sampled(direction, factors, vectors, before, sums, sample)
                before = sums
            if before is not sums:
                sums[:] = 0 if before is None else before
        return out

    def _add_exactly(
        self,
        direction: Relation,
        factors: Factors,
        vectors: Floats,
        base: Floats | None,
        out: Floats,
    ) -> None:
        kernels = instruction_set()

        def add(rows: range) -> None:
            at, terms = as_slice(rows), [(self.entries(direction, rows, factors), vectors)]
            _native.propagate(terms, out[:0] if base is None else base[at], out[at], kernels)

        list(in_parallel(self.pool, add, self.blocks(direction.source)))

    def _add_sampled(
        self,
        direction: Relation,
        factors: Factors,
        vectors: Floats,
        base: Floats | None,
        out: Floats,
        sample: Sample,
    ) -> None:
        kernels, (left, right) = instruction_set(), factors[direction]
        # The memory is kept, because clearing new pages would cost as much as filling them.
        if self._halves.size < vectors.size // 2:
            self._halves = aligned_zeros(1, vectors.size // 2, np.empty)[0]
        halves = self._halves[: vectors.size // 2].view(np.uint32).reshape(len(vectors), -1)
        by_rows(
            self.pool,
            vectors,
            lambda at: _native.halve(vectors[at], right[at], halves[at], kernels),
        )

        def add(rows: range, lists: Csr | None = None, boosts: Floats | None = None) -> None:
            at = as_slice(rows)
            lists = self.lists(direction, rows, times=False) if lists is None else lists
            scales = left[at] if boosts is None else left[at] * boosts
            entries = lists.offsets, lists.indices, lists.weights, scales, None
            before = out[:0] if base is None else base[at]
            _native.propagate_halves(entries, halves, before, out[at], kernels)

        if direction in sample:
            list(in_parallel(self.pool, lambda block: add(*block), sample[direction]))
        else:
            list(in_parallel(self.pool, add, self.blocks(direction.source)))


def entries_of(lists: Csr) -> Entries:
    return lists.offsets, lists.indices, lists.weights, None, None
