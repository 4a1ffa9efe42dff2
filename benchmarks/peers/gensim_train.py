"""Trains gensim on a file of walks, and prints the seconds of its training alone."""

import json
import sys
import time

from gensim.models import Word2Vec

walks_path, output_path, threads = sys.argv[1:]
# corpus_file is gensim's fastest way in, and sample=0 keeps it from dropping frequent nodes.
model = Word2Vec(
    vector_size=128, window=10, negative=5, sg=1, min_count=0, sample=0, workers=int(threads)
)
model.build_vocab(corpus_file=walks_path)
started = time.perf_counter()
model.train(corpus_file=walks_path, total_words=model.corpus_total_words, epochs=1)
seconds = time.perf_counter() - started
with open(output_path, "w") as output:
    for node in model.wv.index_to_key:
        print(node.partition(":")[2], " ".join(map(str, model.wv[node])), sep="\t", file=output)
print(json.dumps({"seconds": seconds}))
