"""Ranks by methods that need no training, which vectors must beat to be worth having."""

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import Relation
from shardwalk.csr import Csr
from shardwalk.evaluation.queries import HeldOutQueries
from shardwalk.graph.client import GraphClient
from shardwalk.parallel import Pool, chunks
from shardwalk.serving.ranking import looked_up, places_of, top_k

# Item to item is slow on a dense graph, so it gets about a second's work, on some sources' edges.
_MAX_EDGES = 4_000_000
_MAX_STEPS = 400_000_000
_MIN_QUERIES = 100
_MAX_COUNTED_EDGES = 50_000_000
# The high byte of an edge's time is 255 times the root of the share of edges that are later.
_RECENT_AGE = round(255 * 0.1**0.5)


def edge_counts(graph: GraphClient, relation: Relation) -> tuple[Floats, Floats | None]:
    """Counts each destination's edges, and those among the latest tenth if there are times.

    On a large graph, the counts are scaled up from a sample of the sources.
    """
    edges = graph.summary.directions[graph.summary.direction_number(relation)].edges
    sources, items = (
        graph.summary.type(end).count for end in (relation.source, relation.destination)
    )
    sampled = max(1, min(sources, sources * _MAX_COUNTED_EDGES // edges))
    counts, recent, is_timed = np.zeros(items, np.float32), np.zeros(items, np.float32), False
    for _, lists in graph.list_pieces(relation, range(sampled), times=True):
        np.add.at(counts, lists.indices, np.float32(sources / sampled))
        if lists.times is not None:
            is_timed = True
            np.add.at(recent, lists.indices[lists.times >> 8 <= _RECENT_AGE], np.float32(1))
    return counts, recent if is_timed else None


def most_popular(degrees: Floats, queries: HeldOutQueries, k: int, pool: Pool) -> RowArray:
    # No list can reach further down than this.
    depth = k + int(queries.seen.sizes.max())
    popular = np.sort(np.argsort(-degrees, kind="stable")[:depth]).astype(np.uint32)
    seen = queries.seen.renumbered(places_of(popular, len(queries.items)))
    best = top_k(np.ones((len(seen), 1), np.float32), degrees[popular, None], seen, k, pool)
    return looked_up(popular, best)


def item_to_item(
    graph: GraphClient, relation: Relation, queries: HeldOutQueries, k: int, pool: Pool
) -> tuple[NDArray[np.intp], RowArray]:
    """Returns the queries that there was time for, and their lists."""
    edges = graph.summary.directions[graph.summary.direction_number(relation)].edges
    sources = graph.summary.type(relation.source).count
    sampled = max(1, min(sources, sources * _MAX_EDGES // edges))
    sample = graph.lists(relation, sampled)
    sample = Csr.of_pairs(sample.rows, sample.indices, sampled)
    users_of = Csr.of_pairs(sample.indices, sample.rows, len(queries.items))

    own = graph.lists_of(relation, queries.rows)
    own = Csr.of_pairs(own.rows, own.indices, len(own))
    steps_by_item = np.bincount(sample.indices, sample.sizes[sample.rows], len(queries.items))
    steps = np.bincount(own.rows, steps_by_item[own.indices], len(own))
    order = np.random.default_rng(0).permutation(len(own))
    asked = np.sort(
        order[: max(_MIN_QUERIES, int(np.searchsorted(np.cumsum(steps[order]), _MAX_STEPS)))]
    )

    items_of, seen = Csr.join([sample, own.take(asked)]), queries.seen.take(asked)
    best = np.empty((len(asked), k), np.uint32)

    def rank(span: range) -> None:
        lists = (items_of, users_of, seen.take(np.asarray(span)))
        views = [(one.offsets, one.indices) for one in lists]
        rows = sampled + np.asarray(span, np.uint32)
        _native.top_k_by_shared_users(
            rows, views[0], views[1], views[2], best[span.start : span.stop]
        )

    pool.each(rank, chunks(0, len(asked), 256))
    return asked, best
