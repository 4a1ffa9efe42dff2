"""Ranks the popular items for each source with EASE (Steck, 2019), blended with ALS.

EASE regresses each item on all the others, in closed form. Its cost is the cube of the items, so
it takes only as many of the most popular as the size of the graph pays for.
"""

import math
from collections.abc import Sequence

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros, padded_width
from shardwalk.config.schema import Relation
from shardwalk.csr import Csr
from shardwalk.machine import instruction_set
from shardwalk.models.ranking.dense import as_slice, empty_like, in_parallel, product
from shardwalk.models.ranking.matrix import GraphMatrix, entries_of, transposed
from shardwalk.parallel import Pool, chunks
from shardwalk.serving.ranking import places_of

_MAX_ITEMS = 8192
RIDGE = 120.0
SOURCE_POWER, ITEM_POWER = 0.25, 0.125
"""An entry is divided by its source's degree and its item's, to these powers."""
_ROWS_PER_TASK = 192


def item_count(edges: int, sources: int, items: int) -> int:
    """Return how many items EASE takes, so that inverting their matrix costs a few steps."""
    return min(items, _MAX_ITEMS, round(41 * math.cbrt(edges + 8 * (sources + items))))


class Teacher:
    """EASE's weights for one relation, and ALS's vectors of the same graph."""

    def __init__(self, graph: GraphMatrix, target: Relation, als: Floats) -> None:
        self._graph, self._target = graph, target
        self._sources = graph.of_type(als, target.source)
        degrees = graph.degrees[target.reversed]
        count = item_count(graph.edges[target], len(self._sources), len(degrees))
        self.items: RowArray = np.sort(np.argsort(-degrees, kind="stable")[:count]).astype(
            np.uint32
        )
        self._places = places_of(self.items, len(degrees))
        self._als_items = aligned_zeros(als.shape[1], padded_width(count))
        self._als_items[:, :count] = graph.of_type(als, target.destination)[self.items].T
        self.weights = self._regress()
        """What each item adds to the score of each other."""

    def best(self, sources: RowArray, length: int, als_shares: Sequence[float]) -> list[RowArray]:
        """For each share, return the sorted sources' best unseen items. NO_ROW pads a list."""
        length = min(length, len(self.items))
        results = [np.empty((len(sources), length), np.uint32) for _ in als_shares]

        def rank(span: range) -> None:
            wanted = sources[as_slice(span)]
            lists = self._graph.lists(self._target, range(wanted[0], wanted[-1] + 1))
            seen = self._among_items(lists.take(wanted - wanted[0]))
            als = product(self._sources[wanted], self._als_items)
            ease = empty_like(als)
            _native.propagate([(entries_of(seen), self.weights)], ease[:0], ease, instruction_set())
            als, ease, own = (
                als[:, : len(self.items)],
                ease[:, : len(self.items)],
                (seen.rows, seen.indices),
            )
            for scores in (als, ease):
                scores[own] = 0
                # Both models' best item gets -1, so that they blend, and sort to the front.
                scores /= -scores.max(axis=1, keepdims=True).clip(min=1e-12)
            ease[own] = np.inf
            for share, result in zip(als_shares, results, strict=True):
                result[as_slice(span)] = self._lowest(ease + np.float32(share) * als, length)

        list(in_parallel(self._graph.pool, rank, chunks(0, len(sources), _ROWS_PER_TASK)))
        return results

    def _lowest(self, scores: Floats, length: int) -> RowArray:
        places = np.argpartition(scores, length - 1, axis=1)[:, :length]
        kept = np.take_along_axis(scores, places, 1)
        order = np.argsort(kept, axis=1)
        items = self.items[np.take_along_axis(places, order, 1)]
        items[np.take_along_axis(kept, order, 1) == np.inf] = _native.NO_ROW
        return items

    def _among_items(self, lists: Csr) -> Csr:
        """Keep the entries of EASE's items, and number them by their places."""
        places = self._places[lists.indices]
        kept = np.flatnonzero(places != _native.NO_ROW)
        weights = None if lists.weights is None else lists.weights[kept]
        return Csr(np.searchsorted(kept, lists.offsets), places[kept], weights)

    def _regress(self) -> Floats:
        graph, target, size = self._graph, self._target, self._als_items.shape[1]
        of_items = np.ones(size, np.float32)
        of_items[: len(self.items)] = _discounts(graph.degrees[target.reversed], ITEM_POWER)[
            self.items
        ]
        of_sources, gram = (
            _discounts(graph.degrees[target], SOURCE_POWER),
            aligned_zeros(size, size),
        )
        for block in graph.blocks(target.source):
            lists = self._among_items(graph.lists(target, block))
            weights = of_sources[lists.rows + block.start] * of_items[lists.indices]
            weights *= 1 if lists.weights is None else lists.weights
            _add_gram(Csr(lists.offsets, lists.indices, weights), gram, graph.pool)
        # The best ridge grows slowly with the evidence for each item.
        evidence = float(gram.trace()) / len(self.items)
        gram[np.diag_indices(size)] += RIDGE * max(1, math.cbrt(evidence / 100))
        invert(gram, graph.pool)
        gram /= -gram.diagonal() * of_items
        gram *= of_items[:, None]
        return gram


def invert(matrix: Floats, pool: Pool) -> None:
    """Invert a padded, positive definite matrix in place, by Schur complements.

    numpy would work in double precision, and would not use the symmetry.
    """
    if len(matrix) <= 64:
        matrix[:] = np.linalg.inv(matrix)
        return

    def times(left: Floats, right: Floats) -> Floats:
        out = aligned_zeros(len(left), right.shape[1], np.empty)
        spans = map(as_slice, chunks(0, len(left), _ROWS_PER_TASK))
        list(in_parallel(pool, lambda at: product(left[at], right, out[at]), spans))
        return out

    half = padded_width(len(matrix) // 2)
    first, above = matrix[:half, :half], matrix[:half, half:]
    below, last = matrix[half:, :half], matrix[half:, half:]
    invert(first, pool)
    solved = times(below, first)
    last -= times(solved, above)
    invert(last, pool)
    np.negative(times(last, solved), out=below)
    above[:] = below.T
    first -= times(above, solved)


def _add_gram(lists: Csr, gram: Floats, pool: Pool) -> None:
    by_item = transposed(lists, len(gram))

    def add_rows(rows: range) -> None:
        offsets = by_item.offsets[rows.start : rows.stop + 1]
        left = entries_of(Csr(offsets, by_item.indices, by_item.weights))
        _native.add_sparse_product(left, entries_of(lists), gram[as_slice(rows)])

    list(in_parallel(pool, add_rows, chunks(0, len(gram), math.ceil(len(gram) / pool.threads))))


def _discounts(degrees: Floats, power: float) -> Floats:
    """Return factors that fall with the degree, and whose squares average 1 over the edges."""
    factors = degrees.clip(min=1) ** np.float32(-power)
    return factors / np.float32(math.sqrt(np.average(factors**2, weights=degrees)))
