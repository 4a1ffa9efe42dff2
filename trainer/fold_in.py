"""Rows for new nodes, from their neighbours' rows."""

import numpy as np
from numpy.typing import NDArray

from graph_server.client import Graph
from shardwalk_core._native import NO_ROW
from shardwalk_core.arrays import Floats, RowArray
from shardwalk_core.parallel import spans
from shardwalk_core.schema import NodeType

_NEIGHBOURS, _ROWS_AT_ONCE = 60, 1 << 14


def neighbour_means(
    graph: Graph, table: Floats, is_new: NDArray[np.bool_], node_type: NodeType, nodes: RowArray
) -> tuple[Floats, NDArray[np.bool_]]:
    """By weight, over the trained neighbours in every relation, and which nodes have any."""
    sums, counts = (
        np.zeros((len(nodes), table.shape[1]), np.float32),
        np.zeros(len(nodes), np.float32),
    )
    quantiles = (np.arange(_NEIGHBOURS) + 0.5) / _NEIGHBOURS
    for direction in (
        one.relation for one in graph.summary.directions if one.relation.source == node_type
    ):
        for span in spans(0, len(nodes), _ROWS_AT_ONCE // _NEIGHBOURS):
            at = slice(span.start, span.stop)
            drawn = graph.neighbours_at(
                direction, np.repeat(nodes[at], _NEIGHBOURS), np.tile(quantiles, len(span))
            ).reshape(len(span), -1)
            is_real = drawn != NO_ROW
            drawn[~is_real] = 0
            is_real &= ~is_new[drawn]
            sums[at] += np.einsum("nk,nkd->nd", is_real.astype(np.float32), table[drawn])
            counts[at] += is_real.sum(axis=1)
    sums /= np.maximum(counts, 1)[:, None]
    return sums, counts > 0
