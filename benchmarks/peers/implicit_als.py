"""Trains implicit's ALS on a file of pairs, and prints the seconds of its fit alone.

The users in any further file are left out of training, and get `recalculate_user`'s vectors.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

path, output, threads, *new_users = sys.argv[1:]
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
vectors = model.user_factors
if new_users:
    pairs = pd.read_csv(new_users[0], sep="\t", names=["user", "item"], dtype=str)
    pairs = pairs[pairs.item.isin(item_ids)]
    (users, user_ids), items = pd.factorize(pairs.user), item_ids.get_indexer(pairs.item)
    shape = len(user_ids), len(item_ids)
    matrix = csr_matrix((np.ones(len(pairs), np.float32), (users, items)), shape)
    vectors = model.recalculate_user(np.arange(len(user_ids)), matrix)
for name, ids, table in (
    ("user", user_ids, vectors),
    ("item", item_ids, model.item_factors),
):
    np.save(Path(output, f"{name}.npy"), table)
    Path(output, f"{name}.txt").write_text("\n".join(ids))
print(json.dumps({"seconds": seconds}))
