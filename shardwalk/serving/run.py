"""One published run in memory: its vectors, and what it knows of popularity and histories."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray, lengths
from shardwalk.config.schema import NodeType, Relation
from shardwalk.csr import Csr
from shardwalk.errors import UserError, nearest_hint
from shardwalk.formats.embeddings import EmbeddingsReader, Vectors
from shardwalk.formats.histories import HISTORIES, POPULAR, EdgeLists, Popular, decode_histories
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.ids import Ids
from shardwalk.serving.fold_in import FoldIn, FoldInSolver
from shardwalk.serving.histories import Histories, concatenated
from shardwalk.serving.nodes import IdList, Nodes

Value = TypeVar("Value")
# Rows are in hash order, so the first ones are a random sample.
_SAMPLE = 10_000


@dataclass(frozen=True)
class LoadedRun:
    """It never changes, so threads can share it. `fold_in` makes another that shares its arrays."""

    manifest: EmbeddingsManifest
    nodes: dict[str, Nodes]
    by_relation: dict[tuple[str, str], Nodes]
    """The further vectors that a model such as GATNE gives a type for each relation."""
    side_files: dict[str, bytes]
    edges: Mapping[str, EdgeLists] | None
    """The training edges of each relation, or None if they are not known."""
    recent: dict[str, Histories] = field(default_factory=dict)
    """The edges that `fold_in` has been given since."""
    cache: dict[tuple[str, Relation], tuple[object, Any]] = field(default_factory=dict)
    """What each method has prepared for a relation, with what it was made from."""

    @staticmethod
    def read(folder: Path) -> "LoadedRun":
        with EmbeddingsReader(folder) as reader:
            manifest, side_files = reader.manifest, reader.side_files()
            nodes = {str(name): _nodes(reader.read(name)) for name in manifest.nodes}
            by_relation = {
                (str(name), relation): _nodes(reader.read(name, relation))
                for name in manifest.nodes
                for relation in reader.relations(name)
            }
        edges = decode_histories(side_files[HISTORIES]) if HISTORIES in side_files else None
        return LoadedRun(manifest, nodes, by_relation, side_files, edges)

    def of(self, node_type: str) -> Nodes:
        if node_type not in self.nodes:
            hint = nearest_hint(str(node_type), self.nodes)
            raise KeyError(f"there is no node type {node_type!r}. {hint}")
        return self.nodes[node_type]

    def of_relation(self, node_type: str, relation: str) -> Nodes:
        if (node_type, relation) not in self.by_relation:
            known = ", ".join(one for name, one in self.by_relation if name == node_type) or "none"
            raise KeyError(f"{node_type} has no vectors for {relation!r}. It has them for: {known}")
        return self.by_relation[node_type, relation]

    def warmed_like(self, other: "LoadedRun") -> "LoadedRun":
        """Prepares what another run's queries have needed, so that none waits for it later."""
        for nodes in self.nodes.values():
            nodes.rows_of(Ids.of([]))
        for kind, relation in list(other.cache):
            if {relation.source, relation.destination} <= self.nodes.keys():
                getattr(self, kind)(relation)
        return self

    def ranking(self, node_type: str, among: str | None) -> Relation:
        """Chooses the relation by which a type ranks another, which may be one reversed."""
        declared = self._declared
        for name in (node_type, among or node_type):
            self.of(name)
        ours = [
            one for one in declared if one.source == node_type and among in (None, one.destination)
        ]
        ours = ours or [
            one.reversed
            for one in declared
            if one.destination == node_type and among in (None, one.source)
        ]
        types = sorted({one.destination for one in ours})
        if len(types) > 1 and self.manifest.target not in map(str, ours):
            cause = f"{node_type} has edges to several types"
            raise UserError("among", cause, f"Pass among= one of: {', '.join(types)}.")
        return ours[0] if ours else Relation(NodeType(node_type), "", NodeType(among or node_type))

    def knows(self, relation: Relation, rows: RowArray) -> NDArray[np.bool_]:
        """Tells whose histories are known. Edges that `fold_in` was given count as a history."""
        is_known = np.full(len(rows), self.edges is not None)
        is_known |= rows >= len(self.nodes[relation.source].published)
        for histories in self._between(relation, self.recent):
            is_known |= histories.take(rows).sizes > 0
        return is_known

    def history(self, relation: Relation, rows: RowArray) -> Csr:
        """Lists what the sources have an edge to, in any relation between the two types."""
        parts = [*self._trained_histories(relation), *self._between(relation, self.recent)]
        return concatenated([one.take(rows) for one in parts], len(rows))

    def popularity(self, relation: Relation) -> Floats:
        """Gives each destination its weight of edges, or else its score for the mean source."""
        sources, items = self.nodes[relation.source], self.nodes[relation.destination]

        def weights() -> Floats:
            found = self._weights(relation)
            return items.values @ sources.published_values.mean(axis=0) if found is None else found

        return self._cached(("popularity", relation), items, weights)

    def solver(self, relation: Relation) -> FoldInSolver:
        """Prepares the model's rule for turning a history into a vector."""
        items = self.nodes[relation.destination]

        def make() -> FoldInSolver:
            rule = msgspec.convert(self.manifest.fold_ins.get(str(relation), {}), FoldIn)
            return FoldInSolver(rule, items.values, self._weights(relation))

        return self._cached(("solver", relation), items, make)

    def with_vectors(self, node_type: str, ids: Ids, values: Floats) -> "LoadedRun":
        changed = self.nodes[node_type].with_vectors(ids, values)
        return replace(self, nodes=self.nodes | {node_type: changed})

    def with_edges(self, edges: Mapping[str, EdgeLists]) -> "LoadedRun":
        """Adds to the histories, and gives each source a vector for all that is known of it."""
        run, touched = self, dict[Relation, list[Ids]]()
        for name, given in edges.items():
            relation = Relation.parse(name)
            ways = [given, *[given.reversed()] * self._is_undirected(relation)]
            for one in ways:
                is_known = self.nodes[relation.destination].rows_of(one.destinations) != NO_ROW
                reached = np.unique(one.lists.rows[is_known[one.lists.indices]])
                main = self.ranking(relation.source, relation.destination)
                touched.setdefault(main, []).append(one.sources.take(reached))
        sources = {relation: Ids.join(ids).distinct()[0] for relation, ids in touched.items()}
        for relation, ids in sources.items():
            new = ids.take(np.flatnonzero(run.nodes[relation.source].rows_of(ids) == NO_ROW))
            zeros = np.zeros((len(new), self.manifest.dim), np.float32)
            run = run.with_vectors(relation.source, new, zeros)
        recent = dict(self.recent)
        for name, later in run.aligned(edges).items():
            recent[name] = recent[name].followed_by(later) if name in recent else later
        run = replace(run, recent=recent)
        # Where a source has edges to several types, the first declared relation has the last word.
        for relation in (one for one in reversed(self._declared) if one in sources):
            nodes, ids = run.nodes[relation.source], sources[relation]
            rows = nodes.rows_of(ids)
            # Without its old edges, a known source's published vector stands for them.
            is_old = (rows < len(nodes.published)) & (self.edges is None)
            prior = nodes.published_values[np.where(is_old, rows, 0)] * is_old[:, None]
            values = run.solver(relation).vectors(run.history(relation, rows), prior)
            run = run.with_vectors(relation.source, ids, values)
        return run

    def with_destinations(self, edges: Mapping[str, EdgeLists]) -> "LoadedRun":
        """Gives each new destination of these edges a vector that is fitted to its sources'."""
        run = self
        for name, given in edges.items():
            relation = Relation.parse(name)
            items = run.of(relation.destination)
            if not len(new := np.flatnonzero(items.rows_of(given.destinations) == NO_ROW)):
                continue
            sources = run.with_edges(edges).of(relation.source)
            lists = given.reversed().lists.take(new).renumbered(sources.rows_of(given.sources))
            reached = np.flatnonzero(lists.sizes)
            rule = FoldIn(mean_degree=max(1, self.manifest.edges.get(name, 0) / len(items)))
            units = FoldInSolver(rule, sources.values).vectors_of_pairs(lists.take(reached))
            # A vector's length stands for popularity, and a new node has little.
            length = np.quantile(lengths(items.published_values[:_SAMPLE]), 0.25)
            ids = given.destinations.take(new[reached])
            run = run.with_vectors(relation.destination, ids, units * np.float32(length))
        return run

    @property
    def _declared(self) -> list[Relation]:
        """The relations that were trained on, with the target first."""
        names = sorted(self.manifest.edges, key=lambda name: name != self.manifest.target)
        return [Relation.parse(name) for name in names]

    def _weights(self, relation: Relation) -> Floats | None:
        """Each destination's weight of edges, if the folder lists the popular ones."""
        stored = msgspec.json.decode(self.side_files.get(POPULAR, b"{}"), type=dict[str, Popular])
        if (popular := stored.get(str(relation))) is None:
            return None
        items = self.nodes[relation.destination]
        found, rows = np.zeros(len(items), np.float32), items.rows_of(Ids.of(popular.ids))
        found[rows[rows != NO_ROW]] = np.array(popular.weights)[rows != NO_ROW]
        return found

    def _trained_histories(self, relation: Relation) -> list[Histories]:
        def make() -> list[Histories]:
            return self._between(relation, self.aligned(self.edges or {}, relation))

        return self._cached(("_trained_histories", relation), self.edges, make)

    def _is_undirected(self, relation: Relation) -> bool:
        is_symmetric = bool(self.manifest.reading.get("symmetry", True))
        return is_symmetric and relation.source == relation.destination

    def aligned(
        self, edges: Mapping[str, EdgeLists], between: Relation | None = None
    ) -> dict[str, Histories]:
        """Numbers edges by the rows of the vectors. `between` keeps only those of its two types."""
        relations = {name: Relation.parse(name) for name in edges}
        return {
            name: Histories.of(edges[name], self.of(one.source), self.of(one.destination))
            for name, one in relations.items()
            if not between or {one.source, one.destination} == {between.source, between.destination}
        }

    def _between(self, relation: Relation, histories: Mapping[str, Histories]) -> list[Histories]:
        ends, found = (relation.source, relation.destination), []
        # The relation that is ranked comes last, so that its edges count as the latest.
        for name in sorted(histories, key=lambda name: name == str(relation)):
            declared = Relation.parse(name)
            is_forward = (declared.source, declared.destination) == ends
            if (declared.destination, declared.source) == ends and (
                not is_forward or self._is_undirected(declared)
            ):
                found.append(histories[name].reversed)
            if is_forward:
                found.append(histories[name])
        return found

    def _cached(self, key: tuple[str, Relation], basis: object, make: Callable[[], Value]) -> Value:
        """Keeps a value while what it was made from is the same. Two threads may both make it."""
        entry = self.cache.get(key)
        if entry is None or entry[0] is not basis:
            entry = self.cache[key] = (basis, make())
        return entry[1]


def _nodes(vectors: Vectors) -> Nodes:
    return Nodes(vectors.node_type, IdList(vectors.ids), vectors.values)
