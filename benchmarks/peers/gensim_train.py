"""Trains gensim on a file of walks, and prints the seconds of its training alone."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from gensim.models import Word2Vec

walks_path, output = sys.argv[1:3]
threads, dim, window = map(int, sys.argv[3:])
model = Word2Vec(vector_size=dim, window=window, negative=5, sg=1, min_count=0, workers=threads)
# corpus_file is gensim's fastest way in.
model.build_vocab(corpus_file=walks_path)
started = time.perf_counter()
model.train(corpus_file=walks_path, total_words=model.corpus_total_words, epochs=1)
seconds = time.perf_counter() - started
np.save(f"{output}.npy", model.wv.vectors)
Path(f"{output}.txt").write_text("\n".join(n.partition(":")[2] for n in model.wv.index_to_key))
print(json.dumps({"seconds": seconds}))
