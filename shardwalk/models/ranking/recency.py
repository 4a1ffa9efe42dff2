"""Folds time into plain vectors, so that a dot product in any index gets the gain.

A source leans towards its latest items. An item's trend scales its length, which costs no column
and leaves its cosines with other items as they were.
"""

from functools import partial

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.models.dense import empty_like, in_parallel, normalise
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.ranking.validation import AGES
from shardwalk.parallel import as_slice
from shardwalk.serving.fold_in import leaned

# Each item is taken to have this many more edges at average times, so that few show no trend.
_PRIOR_EDGES = 5


def trend_ratios(graph: GraphMatrix, window: float) -> Floats:
    """Return each item's share of the target's recent edges, over its share of them all."""
    count, freshness = (
        len(graph.types[graph.target.destination]),
        np.exp2(AGES / -window, dtype=float),
    )
    recent, overall = np.zeros(count), graph.lengths[graph.target.reversed].astype(np.float64)
    blocks = graph.blocks(graph.target.source)
    for lists in in_parallel(graph.pool, partial(graph.lists, graph.target, weights=False), blocks):
        if lists.times is None:
            return np.ones(count, np.float32)
        np.add.at(recent, lists.indices, freshness[lists.times >> 8])
    recent *= overall.sum() / max(recent.sum(), 1e-30)
    return np.asarray((recent + _PRIOR_EDGES) / (overall + _PRIOR_EDGES), np.float32)


def unit_items(graph: GraphMatrix, vectors: Floats) -> Floats:
    items = graph.of_type(vectors, graph.target.destination)
    units = empty_like(items)
    units[:] = items
    normalise(graph.pool, units)
    return units


def apply_time(graph: GraphMatrix, state: RankingState, vectors: Floats) -> None:
    """Change the vectors of the target's two types in place."""
    target = graph.target
    if state.lean:
        sources, units = graph.of_type(vectors, target.source), unit_items(graph, vectors)

        def lean(block: range) -> None:
            lists, own = graph.lists(target, block, weights=False), sources[as_slice(block)]
            if lists.times is not None:
                own[:] = leaned(own, lists, units, state.lean, state.half_life)

        list(in_parallel(graph.pool, lean, graph.blocks(target.source)))
    if state.trend:
        factors = trend_ratios(graph, state.trend_window) ** np.float32(state.trend)
        graph.of_type(vectors, target.destination)[:] *= factors[:, None]
