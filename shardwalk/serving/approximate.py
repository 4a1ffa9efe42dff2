"""Top-k lists through a FAISS index, which is probed as deeply as a measured recall needs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.csr import Csr
from shardwalk.parallel import Pool
from shardwalk.paths import missing_extra
from shardwalk.serving.ranking import top_k

_WANTED_RECALL = 0.95
_TRIAL_QUERIES = 500
_TRAINING_ITEMS_PER_LIST = 40
# A source that has seen more of its best items than this gets an exact search.
_SPARE_RESULTS = 100


class Index:
    def __init__(self, items: Floats, k: int, pool: Pool) -> None:
        try:
            import faiss
        except ImportError:
            raise missing_extra("--approximate", "faiss", "faiss-cpu") from None
        faiss.omp_set_num_threads(pool.threads)
        self._items, self._k, self._pool = items, k, pool
        lists = max(1, min(round(math.sqrt(len(items))), len(items) // _TRAINING_ITEMS_PER_LIST))
        self._index: Any = faiss.index_factory(
            items.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT
        )
        # Rows are in the order of their ids' hashes, so these are a random sample.
        self._index.train(items[: lists * _TRAINING_ITEMS_PER_LIST])
        self._index.add(items)

    def calibrate(self, queries: Floats, seen: Csr) -> float:
        """Chooses the depth on some queries, and returns the recall on others."""
        trial, proof = np.array_split(np.arange(min(len(queries), 2 * _TRIAL_QUERIES)), 2)
        exact = self._exact(queries, seen, trial)
        while (
            self._recall(queries[trial], seen.take(trial), exact) < _WANTED_RECALL
            and self._index.nprobe < self._index.nlist
        ):
            self._index.nprobe = math.ceil(1.5 * self._index.nprobe)
        proof = proof if len(proof) else trial
        return self._recall(queries[proof], seen.take(proof), self._exact(queries, seen, proof))

    def top_k(self, queries: Floats, seen: Csr) -> RowArray:
        spare = min(_SPARE_RESULTS, int(seen.sizes.max()))
        found = self._index.search(queries, self._k + spare)[1].astype(np.uint32)
        found[seen.holds(np.arange(len(found))[:, None], found)] = NO_ROW
        order = np.argsort(found == NO_ROW, axis=1, kind="stable")[:, : self._k]
        best = np.take_along_axis(found, order, axis=1)
        short = np.flatnonzero(best[:, -1] == NO_ROW)
        best[short] = self._exact(queries, seen, short)
        return best

    def _exact(self, queries: Floats, seen: Csr, rows: NDArray[np.intp]) -> RowArray:
        return top_k(queries[rows], self._items, seen.take(rows), self._k, self._pool)

    def _recall(self, queries: Floats, seen: Csr, exact: RowArray) -> float:
        found = self.top_k(queries, seen)
        return float(
            np.mean([np.isin(right, ours) for right, ours in zip(exact, found, strict=True)])
        )
