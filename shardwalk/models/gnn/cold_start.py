"""Predicts the vector of a new node with edges, by a regression on trained nodes of its type.

Each trained node stands in for a new one. The inputs are its features and as few of its neighbours
as the new node has, and the target is its own vector. So each graph decides how much features
count against edges.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray, lengths, unit_rows
from shardwalk.config.schema import NodeType
from shardwalk.graph.client import GraphClient
from shardwalk.models.fold_in import neighbour_means

# With fewer examples than this, a fit would say little but their mean.
MIN_EXAMPLES, _MAX_EXAMPLES = 50, 8192
# Nodes with more neighbours than this share one fit.
_MAX_NEIGHBOURS = 10
_SHRINKAGE = 0.3


@dataclass(frozen=True)
class ModelOutputs:
    """What the model gives for each row of the graph."""

    vectors: Floats
    """A node that has several vectors has them side by side."""
    units: Floats
    """The main vectors, scaled to length 1."""
    is_new: NDArray[np.bool_]
    example_weights: Floats
    """Nodes with many edges count more, because their vectors owe less to the few shown."""


class ColdStart:
    """The regressions for one type. `encode_features` gives vectors from features alone."""

    def __init__(
        self,
        graph: GraphClient,
        outputs: ModelOutputs,
        node_type: NodeType,
        encode_features: Callable[[RowArray], Floats],
    ) -> None:
        self._graph, self._outputs, self._type = graph, outputs, node_type
        self._encode_features = encode_features
        rows = graph.summary.type(node_type).rows
        trained = rows.start + np.flatnonzero(~outputs.is_new[rows.start : rows.stop])
        self._examples = np.sort(
            np.random.default_rng(0).permutation(trained)[:_MAX_EXAMPLES].astype(np.uint32)
        )
        self._feature_vectors = encode_features(self._examples)
        self._fitted = cache(self._fit)

    def predict(self, nodes: RowArray, fallback: Floats) -> Floats:
        """Predict vectors for new nodes of the graph. `fallback` serves where no fit exists."""
        (means, counts), from_features = self._neighbours(nodes), self._encode_features(nodes)
        result, inputs = fallback.copy(), np.hstack([means, unit_rows(from_features)])
        cases = np.stack([np.minimum(counts, _MAX_NEIGHBOURS), from_features.any(axis=1)], axis=1)
        for case in np.unique(cases, axis=0):
            if fit := self._fitted(int(case[0]), bool(case[1])):
                alike = (cases == case).all(axis=1)
                result[alike] = (inputs[alike] @ fit[0] + fit[1]).reshape(-1, *result.shape[1:])
        return result

    def _fit(self, neighbours: int, has_features: bool) -> tuple[Floats, Floats] | None:
        """Return a matrix and an offset, or None if there are too few examples."""
        means, counts = self._neighbours(self._examples, neighbours or 1)
        inputs = np.hstack(
            [means * bool(neighbours), unit_rows(self._feature_vectors) * has_features]
        )
        usable = np.full(len(counts), bool(neighbours or has_features))
        usable &= (counts > 0) | (not neighbours)
        usable &= self._feature_vectors.any(axis=1) | (not has_features)
        if np.count_nonzero(usable) < MIN_EXAMPLES:
            return None
        vectors, example_weights = (
            values[self._examples[usable]]
            for values in (self._outputs.vectors, self._outputs.example_weights)
        )
        targets = unit_rows(vectors) * np.median(lengths(vectors))
        return _ridge(
            inputs[usable],
            targets,
            example_weights / example_weights.sum(),
            _SHRINKAGE / means.shape[1],
        )

    def _neighbours(
        self, nodes: RowArray, at_most: int | None = None
    ) -> tuple[Floats, NDArray[np.intp]]:
        outputs = self._outputs
        return neighbour_means(
            self._graph, outputs.units, outputs.is_new, self._type, nodes, at_most
        )


def _ridge(
    inputs: Floats, targets: Floats, shares: Floats, penalty: float
) -> tuple[Floats, Floats]:
    """Fit a weighted ridge regression, and return its matrix and its offset."""
    centre = shares @ inputs
    weighted = (inputs - centre).T * shares
    covariance = weighted @ (inputs - centre) + penalty * np.eye(len(centre), dtype=np.float32)
    matrix = np.linalg.solve(covariance, weighted @ targets).astype(np.float32)
    return matrix, shares @ targets - centre @ matrix
