"""Loads an edge file into GRAPE and walks it, and prints the seconds of each."""

import json
import os
import sys
import time

path, threads, walk_len, cases = sys.argv[1:]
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
result = {"load": time.perf_counter() - started}
for name, (p, q, walks) in json.loads(cases).items():
    started = time.perf_counter()
    made = graph.random_walks(
        quantity=walks, walk_length=int(walk_len), return_weight=1 / p, explore_weight=1 / q
    )
    result[name] = made.shape[0] * (made.shape[1] - 1) / (time.perf_counter() - started)
print(json.dumps(result))
