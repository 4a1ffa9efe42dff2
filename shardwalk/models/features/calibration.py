"""Decides how predicted vectors stand beside trained ones, on nodes that the fit has not seen.

A node's partners are the nodes at the other end of its edges: for an item, the users.
"""

import math

import numpy as np

from shardwalk.arrays import Floats, unit_rows
from shardwalk.csr import Csr

_K = 20
# A predicted vector ranks less well than a trained one, so it gets this share of the places in
# top-k lists that a trained node gets on average.
_EXPOSURE = 0.8
# However many nodes have no edge, together they get no more of the places than this.
_MAX_SHARE = 0.15
_FEW_EDGES = (1, 2, 4, 8)
_EVEN_DEGREES = (0, 0.5, 1, 2, 4, 8)
# Least squares makes less of a few edges than training does, which flatters the features.
_CAUTION = 0.5
_MIN_NODES = 20


class Lists:
    """The top-k lists of some partners over a `sample` of the trained `nodes`.

    The lists are as much shorter as the sample is smaller, and leave out what a partner has `seen`.
    """

    def __init__(self, partners: Floats, sample: Floats, seen: Csr, nodes: int) -> None:
        length = max(1, min(math.ceil(_K * len(sample) / nodes), len(sample) // 4))
        scores = partners @ sample.T
        scores[seen.rows, seen.indices] = -np.inf
        self._partners, self._sampled = partners, len(sample)
        self._scores = _highest(scores, length)

    def fair_scale(self, predicted: Floats) -> float | None:
        """Find the factor that gives the predicted vectors of some sampled nodes their due."""
        return self._scale_for(predicted, _EXPOSURE * len(predicted) / self._sampled)

    def max_scale(self, predicted: Floats) -> float | None:
        """Find the largest factor for the nodes with no edge, sampled as the trained ones are."""
        return self._scale_for(predicted, _MAX_SHARE)

    def _scale_for(self, vectors: Floats, share: float) -> float | None:
        """Find the factor at which the vectors take this share of the places in the lists."""
        count = min(len(vectors), self._scores.shape[1])
        # A partner's best newcomer must beat the last of the list, the next the last but one, …
        newcomers = _highest(self._partners @ vectors.T, count)[:, ::-1]
        rivals = self._scores[:, :count]
        can_win = (newcomers > 0) & (rivals > 0)
        factors, places = np.sort(rivals[can_win] / newcomers[can_win]), share * self._scores.size
        return float(factors[int(places)]) if places < len(factors) else None


def _highest(scores: Floats, count: int) -> Floats:
    """Return the highest scores of each row, in rising order."""
    return np.sort(np.partition(scores, -count, axis=1)[:, -count:], axis=1)


def score_metric(partners: Floats) -> Floats:
    """Return the matrix M for which |v M| is the typical size of a vector v's scores."""
    units = unit_rows(partners)
    variances, axes = np.linalg.eigh(units.T @ units / len(units))
    return (axes * np.sqrt(variances.clip(1e-3 * variances.mean() + 1e-30))).astype(np.float32)


def content_share(degrees: Floats, even_degree: float) -> Floats:
    """Return how much a node's predicted vector counts. At `even_degree` edges it is about half."""
    share = even_degree / (even_degree + np.maximum(degrees, 1))
    # The shift brings it to 0, so that a node with many edges keeps exactly its trained vector.
    return ((share - 0.1) / 0.9).clip(0).astype(np.float32)


def blended(trained: Floats, predicted: Floats, shares: Floats, metric: Floats) -> Floats:
    """Turn trained vectors towards predicted ones. Their lengths tell popularity, and are kept."""

    def lengths(vectors: Floats) -> Floats:
        return np.linalg.norm(vectors @ metric, axis=1, keepdims=True).clip(1e-30)

    own, shares = lengths(trained), shares[:, None]
    mixed = (1 - shares) * trained / own + shares * predicted / lengths(predicted)
    return (mixed * (own / lengths(mixed))).astype(np.float32)


def best_even_degree(predicted: Floats, edges: Csr, partners: Floats, metric: Floats) -> float:
    """Find the number of edges that says as much about a node as its features do.

    Each node is made anew from a few of its `edges`, by least squares, and blended with its
    predicted vector. The best blend is that which sets its other partners furthest above the rest.
    """
    nodes = np.flatnonzero(edges.sizes >= max(_FEW_EDGES) + 2)
    if len(nodes) < _MIN_NODES:
        return 0
    units, moments = unit_rows(partners), metric @ metric.T
    centre = units.mean(axis=0)
    solver = np.linalg.inv(moments + 0.5 * np.mean(np.diag(moments)) * np.eye(len(moments)))
    spread = moments - np.outer(centre, centre)
    sums = np.cumulative_sum(units[edges.indices], axis=0, include_initial=True)
    begins, ends = edges.offsets[nodes], edges.offsets[nodes + 1]
    gains = np.zeros(len(_EVEN_DEGREES))
    for few in _FEW_EDGES:
        folded = (sums[begins + few] - sums[begins]) @ solver
        others = (sums[ends] - sums[begins + few]) / (ends - begins - few)[:, None] - centre
        for at, even_degree in enumerate(_EVEN_DEGREES):
            shares = content_share(np.full(len(nodes), few, np.float32), even_degree)
            vectors = blended(folded, predicted[nodes], shares, metric)
            deviations = np.sqrt(np.vecdot(vectors @ spread, vectors).clip(1e-30))
            gains[at] += np.mean(np.vecdot(others, vectors) / deviations)
    return _CAUTION * _EVEN_DEGREES[int(gains.argmax())]
