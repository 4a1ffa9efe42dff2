"""What a new node's trained neighbours say about it."""

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.graph.client import GraphClient
from shardwalk.parallel import chunks

_DRAWS, _ROWS_AT_ONCE = 60, 1 << 14


def neighbour_means(
    graph: GraphClient,
    table: Floats,
    is_new: NDArray[np.bool_],
    node_type: NodeType,
    nodes: RowArray,
    few: int | None = None,
) -> tuple[Floats, NDArray[np.intp]]:
    """By weight, over the trained neighbours in every relation, and how many each node has.

    With `few`, a mean is of just so many draws, as if the node had no more edges.
    """
    means, counts = np.zeros((len(nodes), table.shape[1]), np.float32), np.zeros(len(nodes), int)
    ways = [one.relation for one in graph.summary.directions if one.relation.source == node_type]
    rng = np.random.default_rng(0)
    for span in chunks(0, len(nodes) if ways else 0, _ROWS_AT_ONCE // _DRAWS):
        at = slice(span.start, span.stop)
        drawn = np.hstack([_evenly_drawn(graph, way, nodes[at]) for way in ways])
        is_real = drawn != NO_ROW
        is_real[is_real] = ~is_new[drawn[is_real]]
        counts[at] = (is_real & (np.diff(drawn, prepend=NO_ROW) != 0)).sum(axis=1)
        if few:
            kept = np.argsort(rng.random(drawn.shape) - is_real)[:, :few]
            drawn, is_real = (np.take_along_axis(one, kept, 1) for one in (drawn, is_real))
        shares = is_real / np.maximum(1, is_real.sum(axis=1, keepdims=True, dtype=np.float32))
        means[at] = np.einsum("nk,nkd->nd", shares, table[drawn * is_real])
    return means, counts


def _evenly_drawn(graph: GraphClient, direction: Relation, nodes: RowArray) -> RowArray:
    """Draws of one neighbour stand side by side."""
    quantiles = np.tile((np.arange(_DRAWS) + 0.5) / _DRAWS, len(nodes))
    return graph.neighbours_at(direction, np.repeat(nodes, _DRAWS), quantiles).reshape(-1, _DRAWS)
