"""Combines a graph's relations into one normalised adjacency matrix."""

from dataclasses import dataclass

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.config.schema import Relation
from shardwalk.graph.client import GraphClient


@dataclass(frozen=True)
class Normalisation:
    """An edge from v to u has the value scale · weight · factor[v] · factor[u].

    With one relation this is LightGCN's D^-1/2 A D^-1/2.
    """

    scales: dict[Relation, float]
    """The scale of each direction, in the graph's order."""
    weighted_degrees: dict[Relation, Floats]
    factors: Floats

    @staticmethod
    def of(graph: GraphClient) -> "Normalisation":
        summary = graph.summary
        outgoing = {
            one.relation: graph.weighted_degrees(one.relation) for one in summary.directions
        }
        degrees, scales = np.zeros(summary.nodes, np.float64), {}
        for counted in summary.directions:
            direction = counted.relation
            # A rare relation, such as purchases beside views, says more with each of its edges.
            scales[direction] = counted.edges**0.5 / float(
                outgoing[direction].sum(dtype=np.float64)
            )
            ends = [(direction.source, outgoing[direction])]
            ends.append((direction.destination, graph.weighted_degrees(direction, incoming=True)))
            for node_type, weights in ends:
                rows = summary.type(node_type).rows
                degrees[rows.start : rows.stop] += (
                    scales[direction] / (1 + summary.is_symmetric) * weights.astype(np.float64)
                )
        factors = np.maximum(degrees, np.finfo(np.float32).tiny) ** -0.5
        return Normalisation(scales, outgoing, factors.astype(np.float32))
