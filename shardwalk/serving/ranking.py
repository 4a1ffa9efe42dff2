"""Top-k lists by dot product, and their scores against held-out pairs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.csr import Csr
from shardwalk.machine import instruction_set
from shardwalk.parallel import Pool, chunks

_QUERIES_PER_TASK = 192


@dataclass(frozen=True)
class RankingScores:
    recall: float
    ndcg: float
    hit_rate: float


def unit_rows(values: Floats) -> Floats:
    lengths = np.linalg.norm(values, axis=1, keepdims=True)
    return np.divide(values, lengths, out=np.zeros_like(values), where=lengths > 0)


def top_k(queries: Floats, items: Floats, seen: Csr, k: int, pool: Pool) -> RowArray:
    """Each query's best items, the best first, without those in its sorted `seen` list.

    A list that runs out of items ends in NO_ROW. Memory does not grow with queries times items.
    """
    best = np.empty((len(queries), k), np.uint32)
    kernels = instruction_set()

    def rank(rows: range) -> None:
        at, offsets = slice(rows.start, rows.stop), seen.offsets[rows.start : rows.stop + 1]
        _native.top_k(queries[at], items, offsets, seen.indices, best[at], kernels)

    pool.each(rank, chunks(0, len(queries), _QUERIES_PER_TASK))
    return best


def places_of(chosen: NDArray[np.integer], count: int) -> RowArray:
    """For each number below `count`, its place among the chosen, or NO_ROW."""
    places = np.full(count, _native.NO_ROW, np.uint32)
    places[chosen] = np.arange(len(chosen))
    return places


def looked_up(table: RowArray, places: RowArray) -> RowArray:
    """table[places], where NO_ROW stays NO_ROW."""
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
