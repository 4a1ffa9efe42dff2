"""Holds a loaded shard as plain arrays, and gives the native core a view of them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.feature_store import FeatureStore
from shardwalk.graph.ownership import Ownership
from shardwalk.ids import Ids
from shardwalk.sizing.graph_size import GraphSize


@dataclass(frozen=True)
class PackedLists:
    """One direction's adjacency lists on this server. native/adjacency.h gives the layout."""

    starts: NDArray[np.uint64]
    packed: NDArray[np.uint8]
    alias: NDArray[np.uint64]
    times: NDArray[np.uint16] = field(default_factory=lambda: np.zeros(0, np.uint16))
    """How recent each edge is, as native/edge_times.h encodes it. It is empty without times."""

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.starts, self.packed, self.alias, self.times]

    @property
    def edges(self) -> int:
        return int(self.starts[-2])

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@dataclass(frozen=True)
class Store:
    """One server's part of the graph."""

    summary: GraphSummary
    ownership: Ownership
    server_id: int
    ids: Ids
    """The ids of the owned rows. With features, or from an old cache, those of all the rows."""
    lists: list[PackedLists]
    strengths: dict[str, Floats]
    """Each owned source's weighted degree, by direction. With symmetry, a destination's is found
    under the reverse direction. Without it, it is under `<direction>.in`."""
    features: FeatureStore | None = None

    @cached_property
    def fingerprint(self) -> str:
        return self.summary.fingerprint

    @cached_property
    def shard(self) -> _native.Shard:
        adjacencies = []
        for number, (direction, lists) in enumerate(
            zip(self.summary.directions, self.lists, strict=True)
        ):
            source = self.summary.type(direction.relation.source)
            destination = self.summary.type(direction.relation.destination)
            owned = self.ownership.rows(source, self.server_id)
            adjacencies.append(
                _native.Adjacency(
                    owned.start,
                    destination.first,
                    destination.count,
                    lists.starts,
                    lists.packed,
                    lists.alias,
                    self.strengths_of(number, incoming=False),
                )
            )
        return _native.Shard(adjacencies)

    def strengths_of(self, direction: int, incoming: bool) -> Floats:
        """Returns the weighted degrees of the direction's owned sources, or destinations."""
        counted = self.summary.directions[direction]
        key = f"{counted.name}.in" if incoming else counted.name
        values = self.strengths[key if key in self.strengths else str(counted.relation.reversed)]
        rows = self.summary.type(
            counted.relation.destination if incoming else counted.relation.source
        )
        owned = self.ownership.rows(rows, self.server_id)
        # Formats 1 and 2 of the cache hold those of all the rows.
        skip = owned.start - rows.first if len(values) == rows.count else 0
        return values[skip : skip + len(owned)]

    def places_of(self, rows: range) -> range:
        """Returns the places in `ids` of some owned rows of one type. Others have none."""
        if len(self.ids) == self.summary.nodes:
            return rows
        before = 0
        for of_type in self.summary.types:
            owned = self.ownership.rows(of_type, self.server_id)
            if owned.start <= rows.start and rows.stop <= owned.stop:
                return range(before + rows.start - owned.start, before + rows.stop - owned.start)
            before += len(owned)
        return range(0)

    def times_of(self, direction: int, begin: int, end: int) -> NDArray[np.uint16]:
        """Returns the encoded times of the edges of the owned rows from `begin` up to `end`."""
        source = self.summary.type(self.summary.directions[direction].relation.source)
        first, lists = self.ownership.rows(source, self.server_id).start, self.lists[direction]
        return lists.times[lists.starts[2 * (begin - first)] : lists.starts[2 * (end - first)]]

    @property
    def size(self) -> GraphSize:
        return GraphSize.of(self.summary, len(self.ids.text) / max(1, len(self.ids)))

    @property
    def stored_edges(self) -> int:
        return sum(lists.edges for lists in self.lists)

    @property
    def adjacency_bytes(self) -> int:
        return sum(lists.size for lists in self.lists)
