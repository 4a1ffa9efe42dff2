"""Times implicit's ALS at serving, on the vectors in a folder, and prints the seconds."""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

folder, work, threads = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
model = AlternatingLeastSquares(factors=64, alpha=5, regularization=30, num_threads=threads)
model.user_factors, model.item_factors = (np.load(folder / f"{n}.npy") for n in ("user", "item"))
histories = np.load(folder.parent / "histories.npy")
offsets = np.arange(0, histories.size + 1, histories.shape[1])
shape = len(histories), len(model.item_factors)
seen = csr_matrix((np.ones(histories.size, np.float32), histories.ravel(), offsets), shape)


def sessions() -> float:
    seconds = []
    for history in (seen[row] for row in range(300)):
        started = time.perf_counter()
        model.recommend(0, history, N=10, recalculate_user=True)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def every_user() -> float:
    started = time.perf_counter()
    for first in range(0, len(histories), 1000):
        rows = np.arange(first, min(first + 1000, len(histories)))
        model.recommend(rows, seen[rows], N=20)
    return time.perf_counter() - started


# Whether BLAS's own threads help depends on the work, so the better of the two counts.
found = []
for blas_threads in (1, threads):
    with threadpool_limits(blas_threads, "blas"):
        found.append(sessions() if work == "sessions" else every_user())
print(json.dumps({"seconds": min(found)}))
