"""Loads an edge file into GRAPE, walks it, and prints how fast each was."""

import json
import os
import sys
import time

path, threads, walks, walk_len, q = sys.argv[1:]
os.environ["RAYON_NUM_THREADS"] = threads
from ensmallen import Graph  # noqa: E402

started = time.perf_counter()
graph = Graph.from_csv(
    directed=False,
    edge_path=path,
    edge_list_separator="\t",
    edge_list_header=False,
    sources_column_number=0,
    destinations_column_number=1,
    # It then skips its checks of each line.
    edge_list_is_correct=True,
    load_edge_list_in_parallel=True,
    verbose=False,
)
loaded = time.perf_counter()
made = graph.random_walks(
    quantity=int(walks), walk_length=int(walk_len), explore_weight=1 / float(q)
)
steps = made.shape[0] * (made.shape[1] - 1) / (time.perf_counter() - loaded)
print(json.dumps({"load": loaded - started, "steps": steps}))
