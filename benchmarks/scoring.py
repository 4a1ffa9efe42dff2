"""Each data set's published protocol, applied alike to every system's vectors."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

# These fits are so small that threads only slow them.
threadpool_limits(1)

Vectors = dict[str, NDArray[np.float32]]


def read_vectors(path: Path) -> Vectors:
    rows = (line.split("\t") for line in path.read_text().splitlines())
    return {name: np.array(values.split(" "), np.float32) for name, values in rows}


def read_table(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]


def blogcatalog_micro_f1(data: Path, vectors: Vectors, shuffles: int = 5) -> float:
    """Half the nodes are labelled. Each other node gets as many labels as it really has."""
    table = read_table(data / "blogcatalog/labels.tsv.gz")
    features = np.stack([vectors[name] for name, _ in table])
    truth = np.zeros((len(table), 39), bool)
    for row, (_, labels) in enumerate(table):
        truth[row, [int(label) for label in labels.split(",")]] = True
    scores = []
    for seed in range(shuffles):
        known, hidden = np.array_split(np.random.default_rng(seed).permutation(len(table)), 2)
        models = [LogisticRegression(max_iter=500).fit(features[known], y) for y in truth[known].T]
        odds = np.stack([model.decision_function(features[hidden]) for model in models], axis=1)
        guessed = (-odds).argsort().argsort() < truth[hidden].sum(axis=1, keepdims=True)
        scores.append((guessed & truth[hidden]).sum() / guessed.sum())
    return float(np.mean(scores))


def cora_accuracy(data: Path, vectors: Vectors) -> float:
    classes = dict(read_table(data / "cora/labels.tsv.gz"))
    split = read_table(data / "cora/split.tsv.gz")
    train, test = ([name for name, part in split if part == which] for which in ("train", "test"))
    model = LogisticRegression(max_iter=500).fit(
        [vectors[n] for n in train], [classes[n] for n in train]
    )
    return float(model.score([vectors[n] for n in test], [classes[n] for n in test]))


def amazon_auc(data: Path, vectors: Vectors) -> float:
    pairs = [
        (
            relation,
            int(label),
            vectors[a] / np.linalg.norm(vectors[a]),
            vectors[b] / np.linalg.norm(vectors[b]),
        )
        for relation, a, b, label in read_table(data / "gatne-amazon/test.tsv.gz")
        if a in vectors and b in vectors
    ]
    by_relation = [
        [(label, a @ b) for relation, label, a, b in pairs if relation == name]
        for name in {pair[0] for pair in pairs}
    ]
    return float(np.mean([roc_auc_score(*zip(*scored, strict=True)) for scored in by_relation]))
