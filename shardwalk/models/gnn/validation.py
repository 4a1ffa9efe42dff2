"""Scores a model on the validation split, at a cost that does not grow with the graph."""

from dataclasses import dataclass

import numpy as np

from shardwalk.arrays import Floats, RowArray, lengths, unit_rows
from shardwalk.config.schema import Relation
from shardwalk.csr import Csr
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import Pool
from shardwalk.serving.ranking import score_lists, top_k

K = 20
MAX_CANDIDATES = 50_000
_CALIBRATION_PAIRS, _CALIBRATION_NEGATIVES = 4096, 1024


def with_length_power(vectors: Floats, power: float) -> Floats:
    """Raise each vector's length to a power. With 0 a dot product is a cosine."""
    return vectors * lengths(vectors)[:, None].clip(min=1e-12) ** np.float32(power - 1)


@dataclass(frozen=True)
class _Task:
    """One relation's queries. Their seen and held-out items are places among the candidates."""

    queries: RowArray
    candidates: RowArray
    seen: Csr
    held: Csr


class Validation:
    """Ranks a bounded set of candidates for the sources that have held-out edges."""

    def __init__(self, graph: GraphClient, split: ValidationSplit, pool: Pool) -> None:
        self._pool = pool
        tasks = [_task(graph, split, relation) for relation in split.sources]
        self._tasks = [task for task in tasks if len(task.queries)]
        ends = [rows for task in self._tasks for rows in (task.queries, task.candidates)]
        self.nodes: RowArray = np.unique(np.concatenate([np.empty(0, np.uint32), *ends]))
        """The nodes that the methods need vectors for, in this order."""

    def recall(self, vectors: Floats, power: float) -> float:
        """Return the mean Recall@K over the relations, with items' lengths raised to `power`."""
        scores = []
        for task in self._tasks:
            queries, items = self._ends(task, vectors)
            best = top_k(queries, with_length_power(items, power), task.seen, K, self._pool)
            scores.append(score_lists(best, task.held).recall)
        return float(np.mean(scores))

    def calibrated_temperature(self, vectors: Floats, around: float) -> float:
        """Return the temperature near `around` at which the held-out edges are likeliest."""
        rng, choices = np.random.default_rng(0), around * 1.04 ** np.arange(-4, 5)
        losses = np.zeros(len(choices))
        for task in self._tasks:
            queries, items = map(unit_rows, self._ends(task, vectors))
            owners = rng.integers(len(queries), size=_CALIBRATION_PAIRS)
            members = task.held.indices[
                task.held.offsets[owners] + rng.integers(task.held.sizes[owners])
            ]
            hits = np.vecdot(queries[owners], items[members])
            others = (
                queries[owners] @ items[rng.integers(len(items), size=_CALIBRATION_NEGATIVES)].T
            )
            others -= hits[:, None]
            for i, temperature in enumerate(choices):
                losses[i] += np.log(np.exp(others / np.float32(temperature)).sum(axis=1)).mean()
        return float(choices[losses.argmin()])

    def _ends(self, task: _Task, vectors: Floats) -> tuple[Floats, Floats]:
        queries, items = (
            np.searchsorted(self.nodes, rows) for rows in (task.queries, task.candidates)
        )
        return vectors[queries], vectors[items]


def _task(graph: GraphClient, split: ValidationSplit, relation: Relation) -> _Task:
    sources, items = graph.summary.type(relation.source), graph.summary.type(relation.destination)
    lists = graph.lists(relation, split.sources[relation])
    owners, members = lists.rows, lists.indices
    held = split.is_held(
        relation, owners + np.uint32(sources.first), members + np.uint32(items.first)
    )
    candidates = np.union1d(
        np.arange(min(items.count, MAX_CANDIDATES), dtype=np.uint32), members[held]
    )
    places = np.searchsorted(candidates, members).clip(max=len(candidates) - 1)
    seen = ~held & (candidates[places] == members)
    queries = np.unique(owners[held])
    return _Task(
        queries + np.uint32(sources.first),
        candidates + np.uint32(items.first),
        Csr.of_pairs(owners[seen], places[seen], len(lists)).take(queries),
        Csr.of_pairs(owners[held], places[held], len(lists)).take(queries),
    )
