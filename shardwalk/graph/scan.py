"""The first step of a load, in which each member of a team parses its share of the inputs.

An edge goes to a log on disk, with each end as an arrival number: the node's place in the order of
first appearance. Those numbers hold within one segment of the scan. A server of a cluster starts a
new segment when its id tables grow large, so that it never holds all the ids that it has met.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.config.graph import GraphOptions
from shardwalk.config.schema import NodeType, Relation
from shardwalk.data.sources import EdgeSource, Inputs
from shardwalk.data.tables import TableEdges, shared_batches
from shardwalk.errors import UserError
from shardwalk.events import Progress, log
from shardwalk.graph.memory_guard import MemoryGuard
from shardwalk.graph.size_sample import id_lengths, no_edges, survey
from shardwalk.graph.team import Team, new_spill
from shardwalk.parallel import Pool
from shardwalk.sizing import limits
from shardwalk.sizing.graph_size import GraphSize, RelationSize
from shardwalk.units import count_text, plural

Counts = NDArray[np.uint64]
End = tuple[Relation, int]
"""A relation, and 0 for its sources or 1 for its destinations."""
Pending = tuple[int, Callable[[], _native.EdgeBatch]]

# The scan takes about this share of a load's time.
READING_SHARE = 0.6
# The memory check is repeated whenever the nodes or the edges have grown by this factor.
_CHECK_GROWTH = 1.05
# A check takes time for each relation, so it also waits for this many new nodes or edges.
_CHECK_STEP = 10_000


class IdRun(msgspec.Struct, frozen=True):
    """Where one segment's ids of one type lie in its member's spill. See IdRecords in ids.h."""

    records: int
    text: int
    starts: Counts
    text_starts: Counts
    places: int
    """The offset of each arrival number's place among the records."""

    @property
    def count(self) -> int:
        return int(self.starts[-1])


class EdgeTotals(msgspec.Struct, frozen=True):
    """Sums over some of a relation's edges."""

    edges: int = 0
    zero_weight: int = 0
    weighted: bool = False
    fingerprint: int = 0
    time_fingerprint: int = 0

    def __add__(self, other: "EdgeTotals") -> "EdgeTotals":
        return EdgeTotals(
            self.edges + other.edges,
            self.zero_weight + other.zero_weight,
            self.weighted or other.weighted,
            (self.fingerprint + other.fingerprint) % 2**64,
            (self.time_fingerprint + other.time_fingerprint) % 2**64,
        )


@dataclass(frozen=True)
class Segment:
    """The edges and the ids of one stretch of this member's scan."""

    logs: dict[Relation, _native.EdgeLog]
    totals: dict[Relation, EdgeTotals]
    ids: dict[NodeType, IdRun]
    shard_edges: Counts
    """How many stored edges start in each virtual shard."""


@dataclass(frozen=True)
class Scan:
    """What this member has read. It is all on disk."""

    team: Team
    sources: dict[Relation, EdgeSource]
    columns: dict[NodeType, list[End | None]]
    """What each count of an id's record is: its edges at that end, or else its self-loops."""
    segments: list[Segment]
    times: dict[Relation, list[Counts]]
    """Samples of the times, for each relation that has any."""
    held_out: "Scan | None" = None

    def totals(self) -> dict[Relation, EdgeTotals]:
        """The sums over the whole team."""
        own = [
            sum((one.totals.get(relation, EdgeTotals()) for one in self.segments), EdgeTotals())
            for relation in self.sources
        ]
        by_relation = zip(*self.team.gather(own, list[EdgeTotals]), strict=True)
        return dict(zip(self.sources, (sum(x, EdgeTotals()) for x in by_relation), strict=True))

    def age_limits(self, relation: Relation) -> list[float]:
        """The quantiles of the whole team's times, by which each edge's age is encoded."""
        sample = _native.TimeSample()
        for entries in itertools.chain(*self.team.gather(self.times[relation], list[Counts])):
            sample.add(entries)
        return sample.age_limits()

    def whole(self) -> "Scan":
        """The scan with its held-out edges."""
        assert self.held_out is not None
        times = {r: [*own, *self.held_out.times[r]] for r, own in self.times.items()}
        segments = self.segments + self.held_out.segments
        return replace(self, segments=segments, times=times, held_out=None)

    def only_held_out(self, relation: Relation) -> "Scan":
        """The scan of one relation's held-out edges."""
        assert self.held_out is not None
        held, ends = self.held_out, (relation.source, relation.destination)
        return Scan(
            held.team,
            {relation: held.sources[relation]},
            {name: columns for name, columns in held.columns.items() if name in ends},
            [segment for segment in held.segments if relation in segment.logs],
            {},
        )


def shard_edges_of(
    records: NDArray[np.uint32], starts: Counts, columns: list[End | None], symmetry: bool
) -> Counts:
    """Sums the stored edges of each virtual shard's ids."""
    edges, filled = np.zeros(len(starts) - 1, np.uint64), np.flatnonzero(np.diff(starts))
    for at, end in enumerate(columns, _native.ID_WORDS):
        if end and (symmetry or end[1] == 0) and len(filled):
            edges[filled] += np.add.reduceat(
                records[:, at], starts[filled].astype(int), 0, np.uint64
            )
    return edges


@dataclass
class _Writer:
    """Fills segments, one after another."""

    scan: Scan
    options: GraphOptions
    tables: dict[NodeType, _native.IdTable]
    samples: dict[Relation, _native.TimeSample]
    logs: dict[Relation, _native.EdgeLog] = field(default_factory=dict)

    @staticmethod
    def of(inputs: Inputs, options: GraphOptions, team: Team) -> "_Writer":
        sources = dict(sorted(inputs.edges.items()))
        columns: dict[NodeType, list[End | None]] = {}
        for relation in sources:
            columns.setdefault(relation.source, []).append((relation, 0))
            columns.setdefault(relation.destination, []).append((relation, 1))
        loops = [None] * (options.min_count > 1)
        columns = {name: [*ends, *loops] for name, ends in sorted(columns.items())}
        return _Writer(
            Scan(team, sources, columns, [], {}),
            options,
            {name: _native.IdTable() for name in columns},
            {relation: _native.TimeSample() for relation, one in sources.items() if one.timed},
        )

    @property
    def ids(self) -> int:
        return sum(map(len, self.tables.values()))

    def open(self, relation: Relation) -> None:
        spill, weighted = new_spill(self.scan.team.folder), self.scan.sources[relation].weighted
        self.logs[relation] = _native.EdgeLog(spill, weighted, self.samples.get(relation))

    def add(self, relation: Relation, batch: _native.EdgeBatch) -> int:
        tables = self.tables[relation.source], self.tables[relation.destination]
        self.logs[relation].add(batch, *tables)
        return len(batch)

    def end_segment(self, pool: Pool) -> None:
        runs, shard_edges = zip(*pool.stream(self._write_ids, self.tables), strict=True)
        totals = {
            relation: EdgeTotals(
                len(one),
                one.zero_weight_edges,
                one.has_weights,
                one.fingerprint,
                one.time_fingerprint,
            )
            for relation, one in self.logs.items()
        }
        ids = dict(zip(self.tables, runs, strict=True))
        self.scan.segments.append(Segment(self.logs, totals, ids, np.sum(shard_edges, axis=0)))
        self.logs = {}

    def finish(self) -> Scan:
        return replace(self.scan, times={r: [one.entries()] for r, one in self.samples.items()})

    def _write_ids(self, name: NodeType) -> tuple[IdRun, Counts]:
        table, columns, put = self.tables[name], self.scan.columns[name], self.scan.team.put
        words, text, starts, text_starts, places = table.take_records(
            self.options.shard_num, [self._counts(name, end) for end in columns]
        )
        records = words.reshape(-1, _native.ID_WORDS + len(columns))
        edges = shard_edges_of(records, starts, columns, self.options.symmetry)
        return IdRun(put(words), put(text), starts, text_starts, put(places)), edges

    def _counts(self, name: NodeType, end: End | None) -> NDArray[np.uint32]:
        if end:
            edges = self.logs.get(end[0])
            return np.zeros(0, np.uint32) if edges is None else edges.take_degrees(end[1])
        loops = np.zeros(len(self.tables[name]), np.uint32)
        for relation, edges in self.logs.items():
            if relation.source == relation.destination == name:
                loops += edges.loops(len(loops))
        return loops


class Scanner:
    """Reads this member's share, and stops early if the graph will not fit."""

    def __init__(
        self,
        inputs: Inputs,
        options: GraphOptions,
        team: Team,
        guard: MemoryGuard,
        pool: Pool,
        progress: Progress,
    ) -> None:
        self._inputs, self._options, self._team = inputs, options, team
        self._guard, self._pool, self._progress = guard, pool, progress
        self._kept = _Writer.of(inputs, options, team)
        self._held: _Writer | None = None
        self._read_size = 0
        self._total_size = max(1, sum(source.size for source in inputs.edges.values()))
        self._projected = {relation: RelationSize(0, False) for relation in inputs.edges}
        self._edges = 0
        self._next_nodes = self._next_edges = 0.0
        self._surveyed: GraphSize | None = None

    def run(self, keeps_held_out: bool) -> Scan:
        """With `keeps_held_out`, the edges that stay out of the graph get a scan of their own."""
        # A fault at the start of any input should not wait until the others are read.
        for relation, source in self._kept.scan.sources.items():
            if isinstance(source, TableEdges) and source.head is None:
                raise no_edges(source, relation)
        if keeps_held_out and self._inputs.held_out:
            self._held = _Writer.of(self._inputs, self._options, self._team)
        for relation, source in self._kept.scan.sources.items():
            self._read_edges(relation, source)
        for name, source in sorted(self._inputs.nodes.items()):
            self._read_nodes(name, source)
        self._kept.end_segment(self._pool)
        scan = replace(self._kept.finish(), held_out=self._held.finish() if self._held else None)
        for relation, totals in scan.totals().items():
            if totals.zero_weight:
                log.info(
                    "%s: left out %s of weight 0", relation, plural(totals.zero_weight, "edge")
                )
            if not totals.edges:
                outside = ", outside eval.hold_out" * (relation in self._inputs.held_out)
                raise no_edges(f"{scan.sources[relation]}{outside}", relation)
        return scan

    def _read_edges(self, relation: Relation, source: EdgeSource) -> None:
        rule = self._inputs.held_out.get(relation)
        if rule and self._held:
            self._held.open(relation)

        def add(pending: Pending) -> tuple[int, int]:
            batch = pending[1]()
            if rule:
                held = batch.take_out(rule(batch))
                if self._held:
                    self._held.add(relation, held)
            return pending[0], self._kept.add(relation, batch)

        size = edges = 0
        earlier = self._edges
        for batches in self._in_segments(source):
            self._kept.open(relation)
            for batch_size, batch_edges in self._pool.stream(add, batches):
                size, edges = size + batch_size, edges + batch_edges
                self._read_size += batch_size * self._team.size
                self._progress.update(
                    READING_SHARE * min(1, self._read_size / self._total_size),
                    f"read {count_text(edges)} {relation} edges",
                )
                expected = max(edges, edges * source.size // size if size else 0)
                weighted = self._kept.logs[relation].has_weights
                self._projected[relation] = RelationSize(expected, weighted, timed=source.timed)
                self._edges = earlier + expected
                self._check_size()
        if rule and self._held:
            self._held.end_segment(self._pool)

    def _read_nodes(self, name: NodeType, source: EdgeSource) -> None:
        def add(pending: Pending) -> int:
            return len(self._kept.tables[name].add_end(pending[1](), 0))

        nodes = sum(sum(self._pool.stream(add, some)) for some in self._in_segments(source))
        if not any(self._team.gather(nodes, int)):
            remedy = "A node line is the type, a tab and the id."
            raise UserError(source, f"there is no node of type {name} here", remedy)

    def _in_segments(self, source: EdgeSource) -> Iterator[Iterator[Pending]]:
        """Yields this member's batches for one segment at a time, and ends each that is full."""
        batches, is_full = shared_batches(source, self._team), False

        def until_full() -> Iterator[Pending]:
            nonlocal is_full
            for pending in batches:
                yield pending
                if is_full := self._kept.ids > self._most_ids():
                    return

        yield until_full()
        while is_full:
            self._kept.end_segment(self._pool)
            is_full = False
            yield until_full()

    def _most_ids(self) -> float:
        servers = self._guard.servers
        return limits.segment_ids(self._edges, servers) if servers > 1 else math.inf

    def _check_size(self) -> None:
        """Stops the load if the nodes seen so far and the projected edges will not fit."""
        if self._kept.ids < self._next_nodes and self._edges < self._next_edges:
            return
        tables = self._kept.tables
        types = {name: max(1, len(table)) for name, table in tables.items()}
        size = GraphSize(types, self._projected, self._options.symmetry, *id_lengths(tables, types))
        self._next_nodes = _CHECK_GROWTH * size.nodes + _CHECK_STEP
        self._next_edges = _CHECK_GROWTH * size.edges + _CHECK_STEP
        if self._guard.may_hold(size):
            return
        # A large sample makes the advice in the refusal hold for the nodes still to come.
        self._surveyed = self._surveyed or survey(self._inputs, size.symmetry, self._pool).size
        self._guard.require(
            self._surveyed.at_least(types, {r: one.edges for r, one in size.relations.items()})
        )
