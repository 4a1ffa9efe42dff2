"""Combines a graph's relations into one normalised adjacency matrix."""

from dataclasses import dataclass

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.config.schema import Relation
from shardwalk.csr import Csr
from shardwalk.graph.client import GraphClient

# An outlier is a weight above this many times the 90th percentile of a sample of the weights.
_OUTLIER_FACTOR, _SAMPLED_SOURCES = 100, 1000
# Outliers are looked for in the adjacency lists of this many of the heaviest nodes.
_SUSPECTS = 256


@dataclass(frozen=True)
class Normalisation:
    """An edge from v to u has the value scale · weight · factor[v] · factor[u].

    With one relation this is LightGCN's D^-1/2 A D^-1/2.
    """

    scales: dict[Relation, float]
    """The scale of each direction, in the graph's order."""
    weighted_degrees: dict[Relation, Floats]
    factors: Floats
    capped_degrees: dict[Relation, Floats]
    """The weighted degrees with outliers capped. They share out the relations and the pairs."""

    @staticmethod
    def of(graph: GraphClient) -> "Normalisation":
        summary = graph.summary
        outgoing = {
            one.relation: graph.weighted_degrees(one.relation) for one in summary.directions
        }
        capped = {
            one.relation: _capped(graph, one.relation, outgoing[one.relation])
            if one.weighted
            else outgoing[one.relation]
            for one in summary.directions
        }
        degrees, scales = np.zeros(summary.nodes, np.float64), {}
        for counted in summary.directions:
            direction = counted.relation
            # A rare relation, such as purchases beside views, says more with each of its edges.
            scales[direction] = counted.edges**0.5 / float(capped[direction].sum(dtype=np.float64))
            ends = [(direction.source, outgoing[direction])]
            ends.append((direction.destination, graph.weighted_degrees(direction, incoming=True)))
            for node_type, weights in ends:
                rows = summary.type(node_type).rows
                degrees[rows.start : rows.stop] += (
                    scales[direction] / (1 + summary.is_symmetric) * weights.astype(np.float64)
                )
        factors = np.maximum(degrees, np.finfo(np.float32).tiny) ** -0.5
        return Normalisation(scales, outgoing, factors.astype(np.float32), capped)


def _capped(graph: GraphClient, direction: Relation, degrees: Floats) -> Floats:
    """Cap the outliers' part in the degrees, so that a few wild edges cannot take every pair."""
    linked = np.flatnonzero(degrees)
    # Rows are in hash order, so the first sources are a random sample.
    sample = graph.lists_of(direction, linked[:_SAMPLED_SOURCES]).weights
    if sample is None:
        return degrees
    cap = _OUTLIER_FACTOR * np.quantile(sample, 0.9, method="lower")
    heavy = linked[degrees[linked] > cap]
    suspects = np.sort(heavy[np.argsort(-degrees[heavy])[:_SUSPECTS]])
    lists = Csr.join([graph.lists_of(direction, node) for node in suspects[:, None]])
    if lists.weights is None or not (lists.weights > cap).any():
        return degrees
    recounted = np.bincount(lists.rows, np.minimum(lists.weights, cap), len(suspects))
    # No node that was passed over is truly heavier than all the suspects, unless by its outliers.
    capped = (
        np.minimum(degrees, np.float32(recounted.max()))
        if len(heavy) > _SUSPECTS
        else degrees.copy()
    )
    capped[suspects] = recounted
    return capped
