"""Ranks the popular items for each source with EASE (Steck, 2019), blended with ALS.

EASE regresses each item on all the others, in closed form. Its cost is the cube of the items, so
it takes only as many of the most popular as the size of the graph pays for.
"""

import math
from functools import cache, partial

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros, padded_width
from shardwalk.csr import Csr, filtered, grouped, transposed
from shardwalk.models.dense import in_parallel, product
from shardwalk.models.ranking.matrix import GraphMatrix, entries_of
from shardwalk.models.ranking.recency import trend_ratios, unit_items
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool, as_slice, chunks
from shardwalk.serving.fold_in import MAX_LATER, leaned, recency_weights, weighted_sums
from shardwalk.serving.ranking import places_of

_MAX_ITEMS = 8192
RIDGE, _TIMED_RIDGE = 120.0, 180.0
_SESSION_ITEMS = 24
SOURCE_POWER, ITEM_POWER = 0.25, 0.125
"""An entry is divided by its source's degree and its item's, to these powers."""
_ROWS_PER_TASK, _SOURCES_PER_TASK = 192, 96


def item_count(edges: int, sources: int, items: int) -> int:
    """Return how many items EASE takes, so that inverting their matrix costs a few steps."""
    return min(items, _MAX_ITEMS, round(41 * math.cbrt(edges + 8 * (sources + items))))


class Teacher:
    """EASE's weights for the graph's target, and ALS's vectors of the same graph."""

    def __init__(self, graph: GraphMatrix, als: Floats) -> None:
        self._graph, target = graph, graph.target
        self._sources, self._unit_items = graph.of_type(als, target.source), unit_items(graph, als)
        self._ratios = cache(partial(trend_ratios, graph))
        # An item that is popular only lately must have its chance too.
        popularity = graph.degrees[target.reversed] * (
            1 + self._ratios(RankingState().trend_window)
        )
        count = item_count(graph.pairs[target], len(self._sources), len(popularity))
        self.items = np.sort(np.argsort(-popularity, kind="stable")[:count]).astype(np.uint32)
        self._places = places_of(self.items, len(popularity))
        self._als_items = aligned_zeros(als.shape[1], padded_width(count))
        self._als_items[:, :count] = graph.of_type(als, target.destination)[self.items].T
        self.weights = self._regress()
        """What each item adds to the score of each other."""

    def best(self, sources: RowArray, length: int, state: RankingState) -> RowArray:
        """Return the best unseen items of each of the sorted sources. NO_ROW pads a list."""
        count, graph = len(self.items), self._graph
        best = np.empty((len(sources), min(length, count)), np.uint32)
        # They are negative, so that the best items sort to the front.
        factors = -(self._ratios(state.trend_window)[self.items] ** np.float32(state.trend))

        def rank(span: range) -> None:
            wanted = sources[as_slice(span)]
            lists = graph.lists(graph.target, range(wanted[0], wanted[-1] + 1)).take(
                wanted - wanted[0]
            )
            seen, own = self._among_items(lists), self._sources[wanted]
            parts = [(1.0, weighted_sums(seen, seen.weights, self.weights))]
            if state.lean and lists.times is not None:
                latest = weighted_sums(seen, recency_weights(seen, state.half_life), self.weights)
                parts.append((state.lean, latest))
                own = leaned(own, lists, self._unit_items, state.lean, state.half_life)
            parts.append((state.als_share * (1 + state.lean), product(own, self._als_items)))
            total, is_seen = parts[0][1], (seen.rows, seen.indices)
            for share, scores in parts:
                scores[is_seen] = 0
                # Each part's best item gets the part's share.
                scores *= np.float32(share) / scores.max(axis=1, keepdims=True).clip(min=1e-12)
                if scores is not total:
                    total += scores
            total = total[:, :count] * factors
            total[is_seen] = np.inf
            best[as_slice(span)] = self._lowest(total, best.shape[1])

        list(in_parallel(graph.pool, rank, chunks(0, len(sources), _SOURCES_PER_TASK)))
        return best

    def _lowest(self, scores: Floats, length: int) -> RowArray:
        places = np.argpartition(scores, length - 1, axis=1)[:, :length]
        kept = np.take_along_axis(scores, places, 1)
        order = np.argsort(kept, axis=1)
        items = self.items[np.take_along_axis(places, order, 1)]
        items[np.take_along_axis(kept, order, 1) == np.inf] = _native.NO_ROW
        return items

    def _among_items(self, lists: Csr) -> Csr:
        """Keep the entries of EASE's items, and number them by their places."""
        kept = filtered(lists, self._places[lists.indices] != _native.NO_ROW)
        return Csr(kept.offsets, self._places[kept.indices], kept.weights, kept.times)

    def _regress(self) -> Floats:
        """Any relation that leads to the items, such as from their tags, says which are alike."""
        graph, target, size = self._graph, self._graph.target, self._als_items.shape[1]
        of_items, gram = np.ones(size, np.float32), aligned_zeros(size, size)
        discounts = _discounts(graph.degrees[target.reversed], ITEM_POWER)
        of_items[: len(self.items)] = discounts[self.items]
        ridge = RIDGE
        for direction in (one.reversed for one in graph.leaving(target.destination)):
            of_sources = _discounts(graph.degrees[direction], SOURCE_POWER)
            of_sources *= graph.scales[direction]
            for block in graph.blocks(direction.source, parts=1):
                lists = self._among_items(graph.lists(direction, block))
                weights = of_sources[lists.rows + block.start] * of_items[lists.indices]
                weights *= 1 if lists.weights is None else lists.weights
                _add_gram(Csr(lists.offsets, lists.indices, weights), gram, graph.pool)
                if direction == target and lists.times is not None:
                    _add_gram(_sessions(lists, of_items), gram, graph.pool)
                    ridge = _TIMED_RIDGE
        # The best ridge grows slowly with the evidence for each item.
        evidence = float(gram.trace()) / len(self.items)
        gram[np.diag_indices(size)] += ridge * max(1, math.cbrt(evidence / 100))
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


def _sessions(lists: Csr, of_items: Floats) -> Csr:
    """Cut each source's latest items into runs, so that items met close in time count as alike."""
    assert lists.times is not None
    lists, runs = (
        filtered(lists, lists.times & MAX_LATER < MAX_LATER),
        MAX_LATER // _SESSION_ITEMS + 1,
    )
    assert lists.times is not None
    rows = lists.rows * np.uint32(runs) + (lists.times & MAX_LATER) // _SESSION_ITEMS
    sizes = np.bincount(rows).astype(np.float32)
    weights = _discounts(sizes, SOURCE_POWER)[rows] * of_items[lists.indices]
    return grouped(rows, lists.indices, weights, len(sizes))


def _add_gram(lists: Csr, gram: Floats, pool: Pool) -> None:
    by_item = transposed(lists, len(gram))

    def add_rows(rows: range) -> None:
        offsets = by_item.offsets[rows.start : rows.stop + 1]
        left = entries_of(Csr(offsets, by_item.indices, by_item.weights))
        _native.add_sparse_product(left, entries_of(lists), gram[as_slice(rows)])

    list(in_parallel(pool, add_rows, chunks(0, len(gram), math.ceil(len(gram) / pool.threads))))


def _discounts(degrees: Floats, power: float) -> Floats:
    """Return factors that fall with the degree, and whose squares average 1 over the edges."""
    factors = degrees.clip(min=1e-6) ** np.float32(-power)
    return factors / np.float32(
        math.sqrt(np.sum(factors**2 * degrees) / max(degrees.sum(), 1e-30)) or 1
    )
