"""Trains GRAPE's DeepWalk on an edge file, and prints the seconds of its training alone."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

path, output, threads = sys.argv[1:4]
dim, window, walk_len = map(int, sys.argv[4:])
os.environ["RAYON_NUM_THREADS"] = threads
from ensmallen import Graph, models  # noqa: E402

graph = Graph.from_csv(
    directed=False,
    edge_path=path,
    edge_list_separator="\t",
    edge_list_header=False,
    sources_column_number=0,
    destinations_column_number=1,
    edge_list_is_correct=True,
    load_edge_list_in_parallel=True,
    verbose=False,
)
model = models.SkipGram(
    embedding_size=dim,
    window_size=window,
    walk_length=walk_len,
    number_of_negative_samples=5,
    iterations=1,
    epochs=1,
    learning_rate=0.05,
    verbose=False,
)
started = time.perf_counter()
central, _ = model.fit_transform(graph)
seconds = time.perf_counter() - started
np.save(f"{output}.npy", central)
Path(f"{output}.txt").write_text("\n".join(graph.get_node_names()))
print(json.dumps({"seconds": seconds}))
