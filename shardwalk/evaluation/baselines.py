"""Lists that need no training, which vectors must beat to be worth having."""

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.config.schema import Relation
from shardwalk.csr import Lists
from shardwalk.evaluation.queries import Questions
from shardwalk.graph.client import Graph
from shardwalk.parallel import Pool, spans
from shardwalk.serving.ranking import looked_up, places_of, top_k

# Item to item is slow on a dense graph, so it gets about a second's work, on some sources' edges.
_MOST_EDGES = 4_000_000
_MOST_STEPS = 400_000_000
_LEAST_QUERIES = 100


def most_popular(
    graph: Graph, relation: Relation, questions: Questions, k: int, pool: Pool
) -> RowArray:
    strengths = graph.strengths(relation, incoming=True)
    # No list can reach further down than this.
    depth = k + int(questions.seen.sizes.max())
    popular = np.sort(np.argsort(-strengths, kind="stable")[:depth]).astype(np.uint32)
    seen = questions.seen.renumbered(places_of(popular, len(questions.items)))
    best = top_k(np.ones((len(seen), 1), np.float32), strengths[popular, None], seen, k, pool)
    return looked_up(popular, best)


def item_to_item(
    graph: Graph, relation: Relation, questions: Questions, k: int, pool: Pool
) -> tuple[NDArray[np.intp], RowArray]:
    """The questions that there was time for, and their lists."""
    edges = graph.summary.directions[graph.summary.direction_number(relation)].edges
    sources = graph.summary.type(relation.source).count
    sampled = max(1, min(sources, sources * _MOST_EDGES // edges))
    crowd = graph.lists(relation, sampled)
    crowd = Lists.of_pairs(crowd.owners, crowd.members, sampled)
    users_of = Lists.of_pairs(crowd.members, crowd.owners, len(questions.items))

    own = graph.lists_of(relation, questions.rows)
    own = Lists.of_pairs(own.owners, own.members, len(own))
    steps_by_item = np.bincount(crowd.members, crowd.sizes[crowd.owners], len(questions.items))
    steps = np.bincount(own.owners, steps_by_item[own.members], len(own))
    order = np.random.default_rng(0).permutation(len(own))
    asked = np.sort(
        order[: max(_LEAST_QUERIES, int(np.searchsorted(np.cumsum(steps[order]), _MOST_STEPS)))]
    )

    items_of, seen = Lists.join([crowd, own.take(asked)]), questions.seen.take(asked)
    best = np.empty((len(asked), k), np.uint32)

    def rank(span: range) -> None:
        lists = (items_of, users_of, seen.take(np.asarray(span)))
        views = [(one.offsets, one.members) for one in lists]
        queries = sampled + np.asarray(span, np.uint32)
        _native.top_k_by_shared_users(
            queries, views[0], views[1], views[2], best[span.start : span.stop]
        )

    pool.each(rank, spans(0, len(asked), 256))
    return asked, best
