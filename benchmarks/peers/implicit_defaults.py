"""Fits implicit's ALS with its defaults and 64 factors, and prints the seconds of the fit alone.

It takes a row of user numbers and a row of item numbers. Nodes with no edge are left out.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

path, output, threads, *counts = sys.argv[1:]
ends = np.load(path)
is_used = [np.bincount(end, minlength=int(n)) > 0 for end, n in zip(ends, counts, strict=True)]
users, items = (
    (np.cumsum(used, dtype=np.int32) - 1)[end] for used, end in zip(is_used, ends, strict=True)
)
matrix = csr_matrix((np.ones(len(users), np.float32), (users, items)))
# implicit asks for this, because its own threads would compete with those of BLAS.
threadpool_limits(1, "blas")
model = AlternatingLeastSquares(factors=64, num_threads=int(threads), random_state=0)
started = time.perf_counter()
model.fit(matrix, show_progress=False)
seconds = time.perf_counter() - started
for name, used, factors in zip(
    ("user", "item"), is_used, (model.user_factors, model.item_factors), strict=True
):
    table = np.zeros((len(used), 64), np.float32)
    table[used] = factors
    np.save(Path(output, f"{name}.npy"), table)
print(json.dumps({"seconds": seconds}))
