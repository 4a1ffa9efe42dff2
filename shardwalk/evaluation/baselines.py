"""Ranks by methods that need no training, which vectors must beat to be worth having."""

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray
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


def most_popular(
    graph: GraphClient, relation: Relation, queries: HeldOutQueries, k: int, pool: Pool
) -> RowArray:
    degrees = graph.weighted_degrees(relation, incoming=True)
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
