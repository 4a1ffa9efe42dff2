"""Summarises a loaded graph, for servers to compare and for checkpoints to store."""

import msgspec
import xxhash

from shardwalk.config.schema import NodeType, Relation
from shardwalk.units import plural


class TypeRows(msgspec.Struct, frozen=True):
    """The consecutive rows that one node type has."""

    name: NodeType
    first: int
    count: int
    without_edges: int = 0
    """Nodes that the input names but that have no edge, and so no row."""

    @property
    def rows(self) -> range:
        return range(self.first, self.first + self.count)


class EdgeCount(msgspec.Struct, frozen=True):
    """The count and the digest of one relation's edges."""

    name: str
    edges: int
    weighted: bool
    digest: str = ""
    left_out: int = 0
    """Rows of the input that are not edges, because of an empty id or a negative weight."""
    time_digest: str = ""
    """A digest of the edges' times, or empty if they have none."""

    @property
    def timed(self) -> bool:
        return bool(self.time_digest)

    @property
    def relation(self) -> Relation:
        return Relation.parse(self.name)


class _Edges(msgspec.Struct, frozen=True):
    """What a fingerprint takes from a relation. Stored jobs depend on exactly these fields."""

    name: str
    edges: int
    weighted: bool
    digest: str


class TypeFeatureSummary(msgspec.Struct, frozen=True):
    """Statistics of one node type's features."""

    loose: int
    """Nodes that have features, but no edge and so no row."""
    slot_entries: int
    means: list[float]
    spreads: list[float]
    """The standard deviation of each dense feature."""


class FeatureSummary(msgspec.Struct, frozen=True):
    """Statistics and a digest of all the node files' features."""

    slot_values: int
    types: dict[str, TypeFeatureSummary]
    digest: str


class GraphSummary(msgspec.Struct, frozen=True):
    """A graph's counts and digests. They do not depend on the number of servers."""

    types: list[TypeRows]
    relations: list[EdgeCount]
    directions: list[EdgeCount]
    shard_num: int
    features: FeatureSummary | None = None

    @property
    def fingerprint(self) -> str:
        return digest(
            [
                [_Edges(one.name, one.edges, one.weighted, one.digest) for one in self.relations],
                [_Edges(one.name, one.edges, one.weighted, one.digest) for one in self.directions],
                self.shard_num,
                *([self.features.digest] if self.features else []),
            ]
        )

    @property
    def nodes(self) -> int:
        return sum(rows.count for rows in self.types)

    @property
    def edges(self) -> int:
        return sum(relation.edges for relation in self.relations)

    @property
    def stored_edges(self) -> int:
        return sum(direction.edges for direction in self.directions)

    @property
    def is_symmetric(self) -> bool:
        """Whether every edge is stored both ways."""
        return self.stored_edges == 2 * self.edges

    def type(self, name: NodeType) -> TypeRows:
        return next(rows for rows in self.types if rows.name == name)

    def direction_number(self, direction: Relation) -> int:
        return [known.name for known in self.directions].index(str(direction))

    def roles(self) -> tuple[set[NodeType], set[NodeType]]:
        """Returns the types that get rankings, and the types that are ranked. One may be both."""
        declared = {counted.relation for counted in self.relations}
        one_way = [relation for relation in declared if relation.reversed not in declared]
        return {r.source for r in one_way}, {r.destination for r in one_way}

    def contents(self) -> dict[str, str]:
        """Describes each relation in words, to say where two graphs differ."""
        edges = {r.name: f"{plural(r.edges, 'edge')} (digest {r.digest})" for r in self.relations}
        return edges | ({"the features' digest": self.features.digest} if self.features else {})

    def __str__(self) -> str:
        nodes = ", ".join(f"{rows.count:,} {rows.name}" for rows in self.types)
        edges = ", ".join(
            f"{r.edges:,} {r.name}{' (weighted)' if r.weighted else ''}" for r in self.relations
        )
        slots = (
            f"; slot values: {self.features.slot_values:,}"
            if self.features and self.features.slot_values
            else ""
        )
        return f"nodes: {nodes}; edges: {edges}{slots}"


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value, order="deterministic"))
