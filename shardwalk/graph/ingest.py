"""The first pass of a load: reads every edge into a log on disk, and counts the nodes."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.config.schema import NodeType, Relation
from shardwalk.data.sources import EdgeSource, Inputs
from shardwalk.errors import UserError
from shardwalk.events import Progress, log
from shardwalk.formats.summary import digest
from shardwalk.graph.memory_guard import MemoryGuard
from shardwalk.graph.size_sample import id_lengths, no_edges, survey
from shardwalk.parallel import Pool, chunks
from shardwalk.sizing import limits
from shardwalk.sizing.graph_size import DegreeSkew, GraphSize, RelationSize
from shardwalk.units import count_text, plural

Counts = NDArray[np.uint64]

READING_SHARE = 0.6
# The need is worked out again whenever the nodes or the edges have grown by this factor.
_CHECK_GROWTH = 1.05


@dataclass(frozen=True)
class End:
    """What a relation's edges add up to at one end, by arrival number."""

    counts: Counts
    weights: NDArray[np.float64]
    """Empty without weights."""


class EdgeSpill:
    """One relation's edges, in a file with no name, which goes away however the process ends."""

    def __init__(self, descriptor: int, weighted: bool) -> None:
        self._descriptor, self._record_bytes = descriptor, limits.spill_record_bytes(weighted)
        self.weighted = weighted
        self.edges = _native.EdgeLog(descriptor, weighted)
        self.digest = ""

    def spans_backwards(self, step: int) -> list[range]:
        return list(chunks(0, len(self.edges), step))[::-1]

    def discard_from(self, edge: int) -> None:
        """Gives the disk back. Those edges must not be read again."""
        os.ftruncate(self._descriptor, edge * self._record_bytes)


class Ingest(contextlib.ExitStack):
    def __init__(self, inputs: Inputs, symmetry: bool, room: MemoryGuard, pool: Pool) -> None:
        super().__init__()
        self._inputs, self._symmetry, self._room, self._pool = inputs, symmetry, room, pool
        relations = sorted(inputs.edges)
        names = sorted({end for r in relations for end in (r.source, r.destination)})
        self.tables = {name: _native.IdTable() for name in names}
        self.logs: dict[Relation, EdgeSpill] = {}
        self.ends: dict[tuple[Relation, int], End] = {}
        self._read_size = 0
        self._next_nodes = self._next_edges = 0.0
        self._surveyed = False
        glance = survey(inputs, symmetry, pool, most_edges=1).size
        # So few edges say little about the nodes.
        self._expected = replace(
            glance,
            types=dict.fromkeys(names, 1),
            relations={r: RelationSize(n.edges, n.weighted) for r, n in glance.relations.items()},
        )

    def read(self, progress: Progress) -> None:
        self._check_so_far()
        for relation, source in sorted(self._inputs.edges.items()):
            self._read_edges(relation, source, progress)
        self._read_nodes()
        for relation in self.logs:
            self._take_ends(relation)

    def leave_out_rare_nodes(self, min_count: int) -> None:
        """Counts are those of the input: a node that falls short only afterwards stays."""
        appearances = self.appearances()
        for relation, logged in self.logs.items():
            if relation.source == relation.destination:
                appearances[relation.source] -= logged.edges.loops(
                    len(self.tables[relation.source])
                )
        keep = {name: counts >= min_count for name, counts in appearances.items()}
        for relation in self.logs:
            self._filter(relation, keep[relation.source], keep[relation.destination], min_count)
        for name, left in self.appearances().items():
            rare = int(np.count_nonzero((appearances[name] > 0) & ~keep[name]))
            stranded = int(np.count_nonzero(keep[name] & (left == 0)))
            log.info(
                "min_count: left out %s in fewer than %d edges, and %d that then had no edge",
                *(plural(rare, f"{name} node"), min_count, stranded),
            )

    def appearances(self) -> dict[NodeType, Counts]:
        """How many ends of edges each node is, by arrival number."""
        totals = {name: np.zeros(len(table), np.uint64) for name, table in self.tables.items()}
        for (relation, side), end in self.ends.items():
            totals[(relation.source, relation.destination)[side]][: len(end.counts)] += end.counts
        return totals

    def size(self) -> GraphSize:
        """Of the graph that is about to be packed."""
        types = {name: int(np.count_nonzero(n)) for name, n in self.appearances().items()}
        relations = {
            relation: RelationSize(
                len(logged.edges),
                logged.edges.has_weights,
                (
                    DegreeSkew.of(self.ends[relation, 0].counts, types[relation.source]),
                    DegreeSkew.of(self.ends[relation, 1].counts, types[relation.destination]),
                ),
            )
            for relation, logged in self.logs.items()
        }
        return GraphSize(types, relations, self._symmetry, *id_lengths(self.tables, types))

    def _new_log(self, weighted: bool) -> EdgeSpill:
        file = tempfile.TemporaryFile(prefix="shardwalk-", dir=self._room.spills.path)  # noqa: SIM115
        return EdgeSpill(self.enter_context(file).fileno(), weighted)

    def _take_ends(self, relation: Relation) -> None:
        for side in (0, 1):
            self.ends[relation, side] = End(*self.logs[relation].edges.take_end(side))

    def _read_edges(self, relation: Relation, source: EdgeSource, progress: Progress) -> None:
        logged = self.logs[relation] = self._new_log(source.weighted)
        edges = logged.edges
        total = max(1, sum(one.size for one in self._inputs.edges.values()))

        def add(pending: tuple[int, Callable[[], _native.EdgeBatch]]) -> int:
            size, make = pending
            edges.add(make(), self.tables[relation.source], self.tables[relation.destination])
            return size

        for size in self._pool.stream(add, source.batches()):
            self._read_size += size
            detail = f"read {count_text(len(edges))} {relation} edges"
            progress.update(READING_SHARE * self._read_size / total, detail)
            self._check_so_far()
        if edges.zero_weight_edges:
            log.info(
                "%s: left out %s of weight 0", relation, plural(edges.zero_weight_edges, "edge")
            )
        if not len(edges):
            raise no_edges(source, relation)
        logged.digest = f"{edges.fingerprint:016x}"

    def _read_nodes(self) -> None:
        def add(name: NodeType, pending: tuple[int, Callable[[], _native.NodeBatch]]) -> int:
            return self.tables[name].add_nodes(pending[1](), name)

        for name, source in self._inputs.nodes.items():
            if not sum(self._pool.stream(partial(add, name), source.batches())):
                remedy = "A node line is the type, a tab and the id."
                raise UserError(source, f"there is no node of type {name} here", remedy)

    def _check_so_far(self) -> None:
        """Judges by the nodes met so far, and the edges that the sources' sizes promise."""
        types = {name: len(table) for name, table in self.tables.items()}
        edges = {relation: len(logged.edges) for relation, logged in self.logs.items()}
        if sum(types.values()) < self._next_nodes and sum(edges.values()) < self._next_edges:
            return
        size = self._expected.at_least(types, edges)
        self._next_nodes, self._next_edges = _CHECK_GROWTH * size.nodes, _CHECK_GROWTH * size.edges
        if self._room.may_hold(size):
            return
        if not self._surveyed:
            # The verdict and its advice must hold for the nodes still to come.
            self._expected = survey(self._inputs, self._symmetry, self._pool).size
            self._surveyed = True
        self._room.require(self._expected.at_least(types, edges))

    def _filter(
        self, relation: Relation, sources: NDArray[np.bool], ends: NDArray[np.bool], min_count: int
    ) -> None:
        whole = self.logs[relation]
        kept = self.logs[relation] = self._new_log(whole.weighted)

        def copy(span: range) -> int:
            kept.edges.add_kept(whole.edges, span.start, len(span), sources, ends)
            return span.start

        for first in self._pool.stream(copy, whole.spans_backwards(limits.BIN_EDGES)):
            whole.discard_from(first)
        if not len(kept.edges):
            cause = f"no {relation} edge joins two nodes that are each in {min_count:,} edges"
            raise UserError("min_count", cause, "Lower it.")
        dropped = plural(len(whole.edges) - len(kept.edges), f"{relation} edge")
        log.info("min_count: left out %s of %s", dropped, f"{len(whole.edges):,}")
        # What is left of a relation depends on the others too, and they are in the fingerprint.
        kept.digest = digest([whole.digest, min_count])
        self._take_ends(relation)
