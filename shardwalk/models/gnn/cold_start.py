"""Predicts a new node's vector by a regression that is fitted on its type's trained nodes.

Each of those stands in for a new one: it shows its features and as few neighbours, and its own
vector is the answer. So how far features count against edges is learnt for each graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.graph.client import GraphClient
from shardwalk.models.fold_in import neighbour_means
from shardwalk.serving.ranking import unit_rows

# With fewer examples than this, a fit would say little but their mean.
_MIN_EXAMPLES, _MAX_EXAMPLES = 50, 8192
# More neighbours than this share one fit.
_MAX_NEIGHBOURS = 10
_SHRINKAGE = 0.3


@dataclass(frozen=True)
class Known:
    """What the model gives for each row of the graph."""

    vectors: Floats
    """Side by side, if a node has several."""
    units: Floats
    """Of the main vectors."""
    is_new: NDArray[np.bool_]
    trust: Floats
    """A busy node's vector owes less to the few edges that it shows."""


class ColdStart:
    """For one type. `describe` gives the vectors that nodes' features alone make, or zeros."""

    def __init__(
        self,
        graph: GraphClient,
        known: Known,
        node_type: NodeType,
        describe: Callable[[RowArray], Floats],
    ) -> None:
        self._graph, self._known, self._type, self._describe = graph, known, node_type, describe
        rows = graph.summary.type(node_type).rows
        trained = rows.start + np.flatnonzero(~known.is_new[rows.start : rows.stop])
        self._examples = np.sort(
            np.random.default_rng(0).permutation(trained)[:_MAX_EXAMPLES].astype(np.uint32)
        )
        self._described = describe(self._examples)
        self._fitted = cache(self._fit)

    def for_linked(self, nodes: RowArray, otherwise: Floats) -> Floats:
        means, counts = self._neighbours(nodes)
        return self._predict(means, counts, self._describe(nodes), otherwise)

    def for_loose(self, described: Floats, otherwise: Floats) -> Floats:
        counts = np.zeros(len(described), int)
        return self._predict(np.zeros_like(described), counts, described, otherwise)

    def _predict(
        self, means: Floats, counts: NDArray[np.intp], described: Floats, otherwise: Floats
    ) -> Floats:
        result, inputs = otherwise.copy(), np.hstack([means, unit_rows(described)])
        cases = np.stack([np.minimum(counts, _MAX_NEIGHBOURS), described.any(axis=1)], axis=1)
        for case in np.unique(cases, axis=0):
            if fit := self._fitted(int(case[0]), bool(case[1])):
                alike = (cases == case).all(axis=1)
                result[alike] = (inputs[alike] @ fit[0] + fit[1]).reshape(-1, *result.shape[1:])
        return result

    def _fit(self, neighbours: int, has_features: bool) -> tuple[Floats, Floats] | None:
        """A matrix and an offset."""
        means, counts = self._neighbours(self._examples, neighbours or 1)
        inputs = np.hstack([means * bool(neighbours), unit_rows(self._described) * has_features])
        usable = np.full(len(counts), bool(neighbours or has_features))
        usable &= (counts > 0) | (not neighbours)
        usable &= self._described.any(axis=1) | (not has_features)
        if np.count_nonzero(usable) < _MIN_EXAMPLES:
            return None
        vectors, trust = (
            values[self._examples[usable]] for values in (self._known.vectors, self._known.trust)
        )
        answers = unit_rows(vectors) * np.median(np.linalg.norm(vectors, axis=1))
        return _ridge(inputs[usable], answers, trust / trust.sum(), _SHRINKAGE / means.shape[1])

    def _neighbours(
        self, nodes: RowArray, few: int | None = None
    ) -> tuple[Floats, NDArray[np.intp]]:
        known = self._known
        return neighbour_means(self._graph, known.units, known.is_new, self._type, nodes, few)


def _ridge(
    inputs: Floats, answers: Floats, shares: Floats, penalty: float
) -> tuple[Floats, Floats]:
    centre = shares @ inputs
    weighted = (inputs - centre).T * shares
    spread = weighted @ (inputs - centre) + penalty * np.eye(len(centre), dtype=np.float32)
    matrix = np.linalg.solve(spread, weighted @ answers).astype(np.float32)
    return matrix, shares @ answers - centre @ matrix
