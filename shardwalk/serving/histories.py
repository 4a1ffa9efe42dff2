"""Holds what each node has edges to, as rows of the loaded vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.csr import Csr
from shardwalk.formats.histories import EdgeLists
from shardwalk.serving.nodes import Nodes


@dataclass(frozen=True)
class Histories:
    """One relation's edges for some sources. Each list has its oldest destination first."""

    sources: RowArray
    """The sorted rows that have a list."""
    lists: Csr

    @staticmethod
    def of(edges: EdgeLists, sources: Nodes, destinations: Nodes) -> "Histories":
        """Keeps the edges between nodes that have vectors."""
        lists = edges.lists
        rows = sources.rows_of(edges.sources)[lists.rows]
        return _grouped(
            rows, destinations.rows_of(edges.destinations)[lists.indices], lists.weights
        )

    def take(self, rows: RowArray) -> Csr:
        """Returns a list for each row, which is empty for a row that has none."""
        places = np.searchsorted(self.sources, rows)
        has_list = places < len(self.sources)
        has_list[has_list] = self.sources[places[has_list]] == rows[has_list]
        found, sizes = self.lists.take(places[has_list]), np.zeros(len(rows), np.int64)
        sizes[has_list] = found.sizes
        return Csr.of_sizes(sizes, found.indices, found.weights)

    def followed_by(self, later: "Histories") -> "Histories":
        rows = np.union1d(self.sources, later.sources)
        return Histories(rows, concatenated([self.take(rows), later.take(rows)], len(rows)))

    @cached_property
    def reversed(self) -> "Histories":
        return _grouped(self.lists.indices, self.sources[self.lists.rows], self.lists.weights)


def concatenated(parts: list[Csr], count: int) -> Csr:
    """Joins each row's lists end to end. A part with no weights gives each entry a weight of 1."""
    if len(parts) == 1:
        return parts[0]
    rows = np.concatenate([np.empty(0, np.uint32), *(part.rows for part in parts)])
    order = np.argsort(rows, kind="stable")
    indices = np.concatenate([np.empty(0, np.uint32), *(part.indices for part in parts)])
    weights = None
    if any(part.weights is not None for part in parts):
        each = [np.ones(len(p.indices)) if p.weights is None else p.weights for p in parts]
        weights = np.concatenate(each, dtype=np.float32)[order]
    return Csr.of_sizes(np.bincount(rows, minlength=count), indices[order], weights)


def _grouped(rows: RowArray, indices: RowArray, weights: Floats | None) -> Histories:
    kept = np.flatnonzero((rows != NO_ROW) & (indices != NO_ROW))
    kept = kept[np.argsort(rows[kept], kind="stable")]
    sources, sizes = np.unique(rows[kept], return_counts=True)
    return Histories(
        sources, Csr.of_sizes(sizes, indices[kept], None if weights is None else weights[kept])
    )
