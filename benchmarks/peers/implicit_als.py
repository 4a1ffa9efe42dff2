"""Trains implicit's ALS on a file of pairs, and prints the seconds of its fit alone."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

path, output, threads = sys.argv[1:]
pairs = pd.read_csv(path, sep="\t", names=["user", "item"], dtype=str)
(users, user_ids), (items, item_ids) = pd.factorize(pairs.user), pd.factorize(pairs.item)
matrix = csr_matrix((np.ones(len(pairs), np.float32), (users, items)))
# implicit asks for this, because its own threads would compete with those of BLAS.
threadpool_limits(1, "blas")
model = AlternatingLeastSquares(
    factors=64, alpha=5, regularization=30, num_threads=int(threads), random_state=0
)
started = time.perf_counter()
model.fit(matrix, show_progress=False)
seconds = time.perf_counter() - started
for name, ids, table in (
    ("user", user_ids, model.user_factors),
    ("item", item_ids, model.item_factors),
):
    np.save(Path(output, f"{name}.npy"), table)
    Path(output, f"{name}.txt").write_text("\n".join(ids))
print(json.dumps({"seconds": seconds}))
