"""Averages the rows of a new node's trained neighbours, for infer and for warm starts."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.graph.client import GraphClient
from shardwalk.parallel import as_slice, chunks

_DRAWS_AT_ONCE = 1 << 14


class RowLookup(Protocol):
    """A table that is indexed by row numbers, as an array is."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: RowArray, /) -> Floats: ...


def neighbour_means(
    graph: GraphClient,
    table: RowLookup,
    is_new: NDArray[np.bool_],
    node_type: NodeType,
    nodes: RowArray,
    at_most: int | None = None,
    draws: int = 60,
) -> tuple[Floats, NDArray[np.intp]]:
    """Return the weighted mean of each node's trained neighbours, and how many of them were seen.

    It takes `draws` neighbours in each relation. With `at_most`, a mean uses only that many of
    them, as if the node had no more edges.
    """
    means, counts = np.zeros((len(nodes), table.shape[1]), np.float32), np.zeros(len(nodes), int)
    ways = [one.relation for one in graph.summary.directions if one.relation.source == node_type]
    rng = np.random.default_rng(0)
    for span in chunks(0, len(nodes) if ways else 0, _DRAWS_AT_ONCE // draws):
        at = as_slice(span)
        drawn = np.hstack([_draw_evenly(graph, way, nodes[at], draws) for way in ways])
        usable = drawn != NO_ROW
        usable[usable] = ~is_new[drawn[usable]]
        counts[at] = (usable & (np.diff(drawn, prepend=NO_ROW) != 0)).sum(axis=1)
        if at_most:
            kept = np.argsort(rng.random(drawn.shape) - usable)[:, :at_most]
            drawn, usable = (np.take_along_axis(one, kept, 1) for one in (drawn, usable))
        shares = usable / np.maximum(1, usable.sum(axis=1, keepdims=True, dtype=np.float32))
        means[at] = np.einsum("nk,nkd->nd", shares, table[drawn * usable])
    return means, counts


def _draw_evenly(graph: GraphClient, direction: Relation, nodes: RowArray, draws: int) -> RowArray:
    """Draw neighbours at evenly spaced quantiles, so that repeats of one neighbour are adjacent."""
    quantiles = np.tile((np.arange(draws) + 0.5) / draws, len(nodes))
    return graph.neighbours_at(direction, np.repeat(nodes, draws), quantiles).reshape(-1, draws)
