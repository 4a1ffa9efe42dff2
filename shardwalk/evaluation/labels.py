"""Scores vectors by how well a linear classifier tells their nodes' labels from them."""

import importlib.util

import numpy as np
from numpy.typing import NDArray

from shardwalk.config.schema import Schema
from shardwalk.config.settings import Config
from shardwalk.data.sources import two_columns
from shardwalk.errors import UserError
from shardwalk.evaluation.scores import LabelScores
from shardwalk.formats.embeddings import EmbeddingsReader
from shardwalk.ids import Ids
from shardwalk.paths import missing_extra

_MAX_LABELS = 1000
_MAX_NODES = 50_000


def read_labels(config: Config) -> tuple[Ids, NDArray[np.bool_]]:
    """Returns some nodes and their labels. Commas or further lines give a node several."""
    assert config.eval is not None and config.eval.labels is not None
    if importlib.util.find_spec("sklearn") is None:
        raise missing_extra("eval.labels", "labels", "scikit-learn")
    node_type = Schema.of(config).node_type(config.label_type, "label_type")
    ids, texts = two_columns(config.eval.labels, config.encoding, "eval.labels", "label", node_type)
    nodes, node_of_line = ids.distinct()
    chosen = np.sort(np.random.default_rng(0).permutation(len(nodes))[:_MAX_NODES])
    lines = np.flatnonzero(np.isin(node_of_line, chosen))
    pairs = [
        (row, label.strip())
        for row, text in zip(
            np.searchsorted(chosen, node_of_line[lines]), texts.take(lines), strict=True
        )
        for label in text.split(",")
    ]
    names, columns = np.unique([label for _, label in pairs], return_inverse=True)
    if not 2 <= len(names) <= _MAX_LABELS:
        cause = (
            f"it has {len(names):,} different labels, and there must be from 2 to {_MAX_LABELS:,}"
        )
        raise UserError(config.eval.labels, cause, "A line is an id, a tab and its label.")
    truth = np.zeros((len(chosen), len(names)), bool)
    truth[[row for row, _ in pairs], columns] = True
    return nodes.take(chosen), truth


def score_labels(config: Config, stored: EmbeddingsReader) -> LabelScores:
    """Trains on half the nodes. Each of the others is given as many labels as it really has."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score

    ids, truth = read_labels(config)
    node_type = Schema.of(config).node_type(config.label_type, "label_type")
    values, found = stored.look_up(node_type, ids)
    if found.sum() < 2:
        raise UserError(
            "eval.labels", f"its ids are not those of the {node_type} vectors", "Check label_type."
        )
    known, hidden = np.array_split(np.random.default_rng(0).permutation(np.flatnonzero(found)), 2)
    logits = np.empty((len(hidden), truth.shape[1]))
    for column, has in enumerate(truth[known].T):
        if has.all() or not has.any():
            logits[:, column] = np.inf if has[0] else -np.inf
        else:
            logits[:, column] = (
                LogisticRegression(max_iter=500)
                .fit(values[known], has)
                .decision_function(values[hidden])
            )
    guessed = (-logits).argsort().argsort() < truth[hidden].sum(axis=1, keepdims=True)
    micro, macro = (
        float(f1_score(truth[hidden], guessed, average=how, zero_division=0))
        for how in ("micro", "macro")
    )
    return LabelScores(micro, macro, int(found.sum()), int((~found).sum()))
