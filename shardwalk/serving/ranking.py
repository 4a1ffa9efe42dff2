"""The exact top-k search behind recommend, similar and eval, and the metrics of its lists."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.csr import Csr, empty_lists
from shardwalk.machine import allowed_cores, instruction_set
from shardwalk.parallel import Pool, as_slice, chunks

_MIN_QUERIES_PER_TASK, _MAX_QUERIES_PER_TASK = 48, 768


@dataclass(frozen=True)
class RankingScores:
    """The mean quality of some lists."""

    recall: float
    ndcg: float
    hit_rate: float


def search(
    queries: Floats,
    items: Floats,
    k: int,
    seen: Csr | None = None,
    *,
    candidates: RowArray | None = None,
    scales: Floats | None = None,
    pool: Pool | None = None,
) -> tuple[RowArray, Floats]:
    """Finds each query's best items by dot product, and their scores, the best first.

    It leaves out each query's sorted `seen` list, ranks only the sorted `candidates`, and
    multiplies each item's score by its scale. A list that runs out of items ends in NO_ROW. Memory
    does not grow with queries times items, and the items are never copied.
    """
    best, scores = np.empty((len(queries), k), np.uint32), np.empty((len(queries), k), np.float32)
    lists = empty_lists(len(queries)) if seen is None else seen
    kernels, factors = instruction_set(), np.empty(0, np.float32) if scales is None else scales

    def rank(rows: range) -> None:
        at, offsets = as_slice(rows), lists.offsets[rows.start : rows.stop + 1]
        _native.top_k(
            queries[at],
            items,
            offsets,
            lists.indices,
            candidates,
            factors,
            best[at],
            scores[at].ravel(),
            kernels,
        )

    if len(queries) <= _MIN_QUERIES_PER_TASK:
        rank(range(len(queries)))
        return best, scores
    with contextlib.nullcontext(pool) if pool else Pool(allowed_cores()) as threads:
        # Every task reads all the items, so tasks are large, but each thread gets an equal number.
        tasks = threads.threads * math.ceil(len(queries) / threads.threads / _MAX_QUERIES_PER_TASK)
        step = max(_MIN_QUERIES_PER_TASK, math.ceil(len(queries) / tasks))
        threads.each(rank, chunks(0, len(queries), step))
    return best, scores


def top_k(queries: Floats, items: Floats, seen: Csr, k: int, pool: Pool) -> RowArray:
    """Returns just the lists that `search` finds."""
    return search(queries, items, k, seen, pool=pool)[0]


def places_of(chosen: NDArray[np.integer], count: int) -> RowArray:
    """Returns, for each number below `count`, its place among the chosen, or NO_ROW."""
    places = np.full(count, _native.NO_ROW, np.uint32)
    places[chosen] = np.arange(len(chosen))
    return places


def looked_up(table: RowArray, places: RowArray) -> RowArray:
    """Returns table[places], where NO_ROW stays NO_ROW."""
    return np.append(table, np.uint32(_native.NO_ROW))[np.minimum(places, len(table))]


def hits_in(best: RowArray, held_out: Csr) -> NDArray[np.bool_]:
    return held_out.holds(np.arange(len(best))[:, None], best)


def score_lists(best: RowArray, held_out: Csr) -> RankingScores:
    """Averages over the queries, each of which must have a held-out item."""
    k, hits = best.shape[1], hits_in(best, held_out)
    gains = 1 / np.log2(np.arange(k) + 2)
    ideal = np.cumsum(gains)[np.minimum(held_out.sizes, k) - 1]
    return RankingScores(
        recall=float(np.mean(hits.sum(axis=1) / held_out.sizes)),
        ndcg=float(np.mean((hits * gains).sum(axis=1) / ideal)),
        hit_rate=float(np.mean(hits.any(axis=1))),
    )
