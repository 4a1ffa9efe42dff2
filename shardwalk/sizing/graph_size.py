"""Describes a graph by the few numbers that decide its cost, whether counted or projected."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from shardwalk import _native
from shardwalk.config.schema import NodeType, Relation, directions_of
from shardwalk.formats.summary import EdgeCount, GraphSummary, TypeRows


@dataclass(frozen=True)
class DegreeSkew:
    """How unevenly a relation's edges are spread over the nodes at one end."""

    skew: float = 1.0
    """The degree of a typical edge's node, as a geometric mean, over the mean degree."""
    largest_share: float = 0.0
    """The share of the edges that the node with the most has."""


@dataclass(frozen=True)
class RelationSize:
    """One relation's edges as they are read. `ends` is for the sources and the destinations."""

    edges: int
    weighted: bool
    ends: tuple[DegreeSkew, DegreeSkew] = (DegreeSkew(), DegreeSkew())
    timed: bool = False


@dataclass(frozen=True)
class DirectionSize:
    """The adjacency lists of one direction of a relation, as they are stored."""

    sources: int
    destinations: int
    edges: int
    weighted: bool
    largest_degree: int
    packed_bytes: int


@dataclass(frozen=True)
class FeatureSize:
    """The size of the features, summed over all nodes."""

    slot_entries: int = 0
    slot_values: int = 0
    """The distinct values of the categorical features. Each has a row in the tables."""
    dense_values: int = 0

    @staticmethod
    def of(summary: GraphSummary) -> "FeatureSize":
        if summary.features is None:
            return FeatureSize()
        types = summary.features.types
        return FeatureSize(
            sum(one.slot_entries for one in types.values()),
            summary.features.slot_values,
            sum(len(one.means) * summary.type(NodeType(name)).count for name, one in types.items()),
        )

    def scaled(self, factor: float) -> "FeatureSize":
        entries, dense = round(self.slot_entries * factor), round(self.dense_values * factor)
        return FeatureSize(entries, min(entries, self.slot_values), dense)


@dataclass(frozen=True)
class CatalogueSize:
    """The size of the tables that `features` names, summed over the types."""

    rows: int = 0
    array_bytes: int = 0
    extra_rows: int = 0
    """The rows beyond their type's count of nodes. They add vectors to the output."""


@dataclass(frozen=True)
class GraphSize:
    """The size of a whole graph. `types` counts the nodes of each type."""

    types: dict[NodeType, int]
    relations: dict[Relation, RelationSize]
    symmetry: bool
    id_length: float
    """The mean length of an id, in bytes of text."""
    text_ids: float = 0.0
    """The share of the ids that are not plain integers."""
    features: FeatureSize = FeatureSize()
    catalogues: CatalogueSize = CatalogueSize()

    @staticmethod
    def of(summary: GraphSummary, id_length: float) -> "GraphSize":
        """Size a loaded graph. A summary has no degrees, so no skew is assumed."""
        return GraphSize(
            {rows.name: rows.count for rows in summary.types},
            {
                one.relation: RelationSize(one.edges, one.weighted, timed=one.timed)
                for one in summary.relations
            },
            summary.stored_edges > summary.edges,
            id_length,
            features=FeatureSize.of(summary),
        )

    @property
    def nodes(self) -> int:
        return sum(self.types.values())

    @property
    def edges(self) -> int:
        return sum(one.edges for one in self.relations.values())

    @property
    def stored_edges(self) -> int:
        return self.edges * (1 + self.symmetry)

    @cached_property
    def directions(self) -> dict[Relation, DirectionSize]:
        directions = directions_of(list(self.relations), self.symmetry)
        return {direction: self._direction(direction) for direction in directions}

    @property
    def summary(self) -> GraphSummary:
        """A summary with these counts, for code that expects a loaded graph."""
        firsts = accumulate(self.types.values(), initial=0)
        return GraphSummary(
            [TypeRows(name, next(firsts), count) for name, count in self.types.items()],
            [EdgeCount(str(r), one.edges, one.weighted) for r, one in self.relations.items()],
            [EdgeCount(str(d), one.edges, one.weighted) for d, one in self.directions.items()],
            shard_num=1,
        )

    def scaled(self, edges: int, nodes: int) -> "GraphSize":
        """Return a graph with the same proportions and other totals."""
        return replace(
            self,
            types={name: max(1, count * nodes // self.nodes) for name, count in self.types.items()},
            relations={
                relation: replace(one, edges=max(1, one.edges * edges // self.edges))
                for relation, one in self.relations.items()
            },
            features=self.features.scaled(nodes / self.nodes),
        )

    def at_least(self, types: dict[NodeType, int], edges: dict[Relation, int]) -> "GraphSize":
        """Raise each count to what has really been seen so far."""
        return replace(
            self,
            types={name: max(count, types[name]) for name, count in self.types.items()},
            relations={
                relation: replace(one, edges=max(one.edges, edges.get(relation, 0)))
                for relation, one in self.relations.items()
            },
        )

    def _direction(self, direction: Relation) -> DirectionSize:
        feeds = [
            (self.relations[relation], self.relations[relation].ends[flipped])
            for relation, flipped in feeds_of(direction, self.symmetry)
            if relation in self.relations
        ]
        sources, destinations = self.types[direction.source], self.types[direction.destination]
        edges = sum(one.edges for one, _ in feeds)
        typical = sum(one.edges * end.skew for one, end in feeds) / max(1, sources)
        return DirectionSize(
            sources,
            destinations,
            edges,
            any(one.weighted for one, _ in feeds),
            max(round(typical), *(round(one.edges * end.largest_share) for one, end in feeds)),
            round(edges * _bytes_per_edge(typical, destinations)),
        )


def feeds_of(direction: Relation, symmetry: bool) -> list[tuple[Relation, bool]]:
    """List the relations whose edges a direction would hold, and whether each is reversed."""
    return [(direction, False), (direction.reversed, True)][: 1 + symmetry]


def _bytes_per_edge(degree: float, destinations: int) -> float:
    """Ask the native packer for the size of one typical adjacency list."""
    length = min(max(1, round(degree)), _native.NO_ROW)
    starts = _native.plan_lists(np.array([length], np.uint64), min(destinations, _native.NO_ROW))
    return int(starts[-1]) / length
