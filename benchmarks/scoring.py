"""Each data set's published protocol, applied alike to every system's vectors."""

from pathlib import Path

import numpy as np
from datasets import read_table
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


def cora_accuracy(data: Path, output: Path, part: str) -> float:
    """Of the model's own predictions if it makes any, and otherwise of a linear classifier."""
    classes, split = (
        dict(read_table(data / "cora/labels.tsv.gz")),
        read_table(data / "cora/split.tsv.gz"),
    )
    train, test = ([name for name, of in split if of == which] for which in ("train", part))
    if (path := output / "paper.labels").exists():
        guesses = dict(line.split("\t") for line in path.read_text().splitlines())
        return float(np.mean([guesses[name] == classes[name] for name in test]))
    vectors = read_vectors(output / "paper.tsv")
    model = LogisticRegression(max_iter=500).fit(
        [vectors[n] for n in train], [classes[n] for n in train]
    )
    return float(model.score([vectors[n] for n in test], [classes[n] for n in test]))


def amazon_auc(data: Path, output: Path, part: str) -> float:
    """By cosine, averaged over the relations. Each uses its own vectors, if the model has such."""
    pairs, scores = read_table(data / f"gatne-amazon/{part}.tsv.gz"), []
    for relation in sorted({pair[0] for pair in pairs}):
        own = output / f"item.{relation}.tsv"
        vectors = read_vectors(own if own.exists() else output / "item.tsv")
        units = {name: vector / np.linalg.norm(vector) for name, vector in vectors.items()}
        scored = [
            (int(label), units[a] @ units[b])
            for of, a, b, label in pairs
            if of == relation and a in units and b in units
        ]
        scores.append(roc_auc_score(*zip(*scored, strict=True)))
    return float(np.mean(scores))


def peer_vectors(stem: Path) -> tuple[list[str], np.ndarray]:
    """The ids and the table, as the scripts in peers/ save them."""
    return stem.with_suffix(".txt").read_text().split(), np.load(stem.with_suffix(".npy"), "r")
