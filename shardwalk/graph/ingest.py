"""The first pass of a load, which reads every edge into a spill file and counts the nodes.

Until all nodes are known, each has an arrival number: its place in the order of first appearance.
"""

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

# This pass takes about this share of a load's time.
READING_SHARE = 0.6
# The memory check is repeated whenever the nodes or the edges have grown by this factor.
_CHECK_GROWTH = 1.05
# A check takes time for each relation, so it also waits for this many new nodes or edges.
_CHECK_STEP = 10_000


@dataclass(frozen=True)
class EndTotals:
    """The degree and the total weight of each node at one end of a relation, by arrival number."""

    counts: Counts
    weights: NDArray[np.float64]
    """It is empty if the relation has no weights."""


class EdgeSpill:
    """One relation's edges in an unnamed file, which the system removes when the process ends."""

    def __init__(self, descriptor: int, weighted: bool, timed: bool) -> None:
        self._descriptor, self.weighted, self.timed = descriptor, weighted, timed
        self.edges = _native.EdgeLog(descriptor, weighted, timed)
        self.digest = self.time_digest = ""
        self.left_out = 0
        self.age_limits: list[float] = []
        """The quantiles of the edges' times, by which each edge's age is encoded."""

    def spans_backwards(self, step: int) -> list[range]:
        return list(chunks(0, len(self.edges), step))[::-1]

    def discard_from(self, edge: int) -> None:
        """Frees the disk space of this edge and all later ones."""
        os.ftruncate(self._descriptor, edge * self.edges.record_bytes)


class Ingest(contextlib.ExitStack):
    """Holds the id tables and the spill files of one load, and closes the files on exit."""

    def __init__(self, inputs: Inputs, symmetry: bool, guard: MemoryGuard, pool: Pool) -> None:
        super().__init__()
        self._inputs, self._symmetry, self._guard, self._pool = inputs, symmetry, guard, pool
        relations = sorted(inputs.edges)
        names = sorted({end for r in relations for end in (r.source, r.destination)})
        self.tables = {name: _native.IdTable() for name in names}
        self.spills: dict[Relation, EdgeSpill] = {}
        self.ends: dict[tuple[Relation, int], EndTotals] = {}
        self._read_size = self._edges = 0
        self._total_size = max(1, sum(source.size for source in inputs.edges.values()))
        self._next_nodes = self._next_edges = 0.0
        self._surveyed = False
        sampled = survey(inputs, symmetry, pool, most_edges=1).size
        # One batch is enough to project a source's edges, but not its nodes.
        self._expected = replace(
            sampled,
            types=dict.fromkeys(names, 1),
            relations={
                r: RelationSize(n.edges, n.weighted, timed=n.timed)
                for r, n in sampled.relations.items()
            },
        )

    def read(self, progress: Progress) -> None:
        self._check_size()
        for relation, source in sorted(self._inputs.edges.items()):
            self._read_edges(relation, source, progress)
        self._read_nodes()
        for relation in self.spills:
            self._take_ends(relation)

    def leave_out_rare_nodes(self, min_count: int) -> None:
        """Applies min_count once, so a node that falls short only afterwards is kept."""
        appearances = self.appearances()
        for relation, spill in self.spills.items():
            if relation.source == relation.destination:
                appearances[relation.source] -= spill.edges.loops(len(self.tables[relation.source]))
        keep = {name: counts >= min_count for name, counts in appearances.items()}
        for relation in self.spills:
            self._filter(relation, keep[relation.source], keep[relation.destination], min_count)
        for name, left in self.appearances().items():
            rare = int(np.count_nonzero((appearances[name] > 0) & ~keep[name]))
            isolated = int(np.count_nonzero(keep[name] & (left == 0)))
            log.info(
                "min_count: left out %s in fewer than %d edges, and %d that then had no edge",
                *(plural(rare, f"{name} node"), min_count, isolated),
            )

    def reweigh(self, weighting: str) -> None:
        """Replaces each pair's total weight by its logarithm (`log`), or by 1 (`none`)."""
        for relation in self.spills:
            self._reweigh(relation, weighting)

    def appearances(self) -> dict[NodeType, Counts]:
        """Returns each node's degree over all relations, by arrival number."""
        totals = {name: np.zeros(len(table), np.uint64) for name, table in self.tables.items()}
        for (relation, side), end in self.ends.items():
            totals[(relation.source, relation.destination)[side]][: len(end.counts)] += end.counts
        return totals

    def size(self) -> GraphSize:
        """Returns the exact size of the graph that is about to be packed."""
        types = {name: int(np.count_nonzero(n)) for name, n in self.appearances().items()}
        relations = {
            relation: RelationSize(
                len(spill.edges),
                spill.edges.has_weights,
                (
                    DegreeSkew.of(self.ends[relation, 0].counts, types[relation.source]),
                    DegreeSkew.of(self.ends[relation, 1].counts, types[relation.destination]),
                ),
                spill.timed,
            )
            for relation, spill in self.spills.items()
        }
        return GraphSize(types, relations, self._symmetry, *id_lengths(self.tables, types))

    def _new_spill(self, weighted: bool, timed: bool) -> EdgeSpill:
        file = tempfile.TemporaryFile(prefix="shardwalk-", dir=self._guard.spills.path)  # noqa: SIM115
        return EdgeSpill(self.enter_context(file).fileno(), weighted, timed)

    def _take_ends(self, relation: Relation) -> None:
        for side in (0, 1):
            self.ends[relation, side] = EndTotals(*self.spills[relation].edges.take_end(side))

    def _read_edges(self, relation: Relation, source: EdgeSource, progress: Progress) -> None:
        spill = self.spills[relation] = self._new_spill(source.weighted, source.timed)
        edges = spill.edges
        earlier_edges = self._edges

        def add(pending: tuple[int, Callable[[], _native.EdgeBatch]]) -> int:
            size, make = pending
            edges.add(make(), self.tables[relation.source], self.tables[relation.destination])
            return size

        for size in self._pool.stream(add, source.batches()):
            self._read_size += size
            self._edges = earlier_edges + len(edges)
            detail = f"read {count_text(len(edges))} {relation} edges"
            progress.update(READING_SHARE * self._read_size / self._total_size, detail)
            self._check_size()
        if edges.zero_weight_edges:
            log.info(
                "%s: left out %s of weight 0", relation, plural(edges.zero_weight_edges, "edge")
            )
        if not len(edges):
            raise no_edges(source, relation)
        spill.left_out, spill.age_limits = source.left_out, edges.age_limits()
        spill.time_digest = f"{edges.time_fingerprint:016x}" if spill.timed else ""
        spill.digest = f"{edges.fingerprint:016x}"

    def _read_nodes(self) -> None:
        def add(name: NodeType, pending: tuple[int, Callable[[], _native.NodeBatch]]) -> int:
            return self.tables[name].add_nodes(pending[1](), name)

        for name, source in self._inputs.nodes.items():
            if not sum(self._pool.stream(partial(add, name), source.batches())):
                remedy = "A node line is the type, a tab and the id."
                raise UserError(source, f"there is no node of type {name} here", remedy)

    def _check_size(self) -> None:
        """Stops the load if the nodes seen so far and the projected edges will not fit."""
        types = {name: len(table) for name, table in self.tables.items()}
        if sum(types.values()) < self._next_nodes and self._edges < self._next_edges:
            return
        edges = {relation: len(spill.edges) for relation, spill in self.spills.items()}
        size = self._expected.at_least(types, edges)
        self._next_nodes = _CHECK_GROWTH * size.nodes + _CHECK_STEP
        self._next_edges = _CHECK_GROWTH * size.edges + _CHECK_STEP
        if self._guard.may_hold(size):
            return
        if not self._surveyed:
            # A larger sample makes the advice in the refusal hold for the nodes still to come.
            self._expected = survey(self._inputs, self._symmetry, self._pool).size
            self._surveyed = True
        self._guard.require(self._expected.at_least(types, edges))

    def _filter(
        self, relation: Relation, sources: NDArray[np.bool], ends: NDArray[np.bool], min_count: int
    ) -> None:
        whole = self.spills[relation]
        kept = self._replace_spill(relation, whole.weighted, min_count)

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
        self._take_ends(relation)

    def _reweigh(self, relation: Relation, weighting: str) -> None:
        old, new = self.spills[relation], self._replace_spill(relation, True, weighting)
        degrees, destinations = self.ends[relation, 0].counts, len(self.ends[relation, 1].counts)
        starts = _native.plan_lists(degrees, destinations)
        bin_edges = round(limits.BIN_EDGES * limits.bin_growth(len(old.edges)))
        # The edges are sorted only to bring repeats together, so the nodes keep their numbers.
        same = np.arange(max(len(degrees), destinations), dtype=np.uint32)

        def scatter(span: range) -> int:
            sorter.scatter(old.edges, span.start, len(span), False, same, same)
            return span.start

        with tempfile.TemporaryFile(prefix="shardwalk-", dir=self._guard.spills.path) as bins:
            sorter = _native.EdgeSorter(bins.fileno(), old.edges, destinations, starts, bin_edges)
            for first in self._pool.stream(scatter, old.spans_backwards(bin_edges)):
                old.discard_from(first)
            reweigh = partial(sorter.reweigh, logarithm=weighting == "log", out=new.edges)
            self._pool.each(reweigh, range(sorter.bins))
        self._take_ends(relation)

    def _replace_spill(self, relation: Relation, weighted: bool, setting: object) -> EdgeSpill:
        """Starts an empty spill for a relation's edges as a setting will change them."""
        old = self.spills[relation]
        new = self.spills[relation] = self._new_spill(weighted, old.timed)
        # The result may also depend on the other relations, whose digests are in the fingerprint.
        new.digest = digest([old.digest, setting])
        new.time_digest, new.age_limits, new.left_out = (
            old.time_digest,
            old.age_limits,
            old.left_out,
        )
        return new
