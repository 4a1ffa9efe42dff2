"""Builds a shard in two passes.

The first pass, in ingest.py, reads every edge into a spill file and counts the nodes. The second
numbers the nodes, and packs the edges that this server owns into compressed adjacency lists.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation, directions_of
from shardwalk.data.sources import Inputs
from shardwalk.errors import UserError
from shardwalk.events import Progress
from shardwalk.formats.summary import EdgeCount, GraphSummary, TypeRows
from shardwalk.graph.ingest import READING_SHARE, Counts, EdgeSpill, EndTotals, Ingest
from shardwalk.graph.memory_guard import MemoryGuard
from shardwalk.graph.ownership import Ownership
from shardwalk.graph.store import PackedLists, Store
from shardwalk.ids import Ids
from shardwalk.parallel import Pool
from shardwalk.sizing.graph_size import feeds_of
from shardwalk.sizing.limits import BIN_EDGES, bin_growth
from shardwalk.units import count_text

Allocator = Callable[[int, DTypeLike], NDArray[Any]]


@dataclass(frozen=True)
class ShardSpec:
    """Which part of the graph to build, and the settings that shape it."""

    symmetry: bool
    shard_num: int
    server_id: int = 0
    servers: int = 1
    min_count: int = 1
    weighting: str = "raw"


@dataclass(frozen=True)
class _NumberedType:
    """One type's nodes, with the row that each arrival number was given."""

    rows: TypeRows
    row_of: RowArray
    shard_starts: RowArray

    def by_row(self, by_arrival: NDArray[np.number]) -> NDArray[np.number]:
        rows = self.row_of[: len(by_arrival)]
        values = np.zeros(self.rows.count, by_arrival.dtype)
        values[rows[rows != _native.NO_ROW]] = by_arrival[rows != _native.NO_ROW]
        return values


def build_shard(
    inputs: Inputs,
    spec: ShardSpec,
    guard: MemoryGuard,
    pool: Pool,
    progress: Progress,
    zeros: Allocator = np.zeros,
) -> Store:
    """Reads the inputs and packs them. `zeros` allocates the arrays that grow with the edges."""
    # glibc keeps freed memory for reuse up to twice the largest block that it has seen freed.
    # Freeing a large one now saves the page faults of fresh buffers for each block of a file.
    np.empty(16 << 20, np.uint8)
    with Ingest(inputs, spec.symmetry, guard, pool) as ingest:
        ingest.read(progress)
        if spec.min_count > 1:
            ingest.leave_out_rare_nodes(spec.min_count)
        if spec.weighting != "raw":
            ingest.reweigh(spec.weighting)
        guard.require_memory(ingest.size())
        store = _ShardBuilder(ingest, spec, guard, pool, progress, zeros).run()
    _native.return_freed_memory()
    return store


class _ShardBuilder:
    """The second pass, which turns spilled edges into a Store."""

    def __init__(
        self,
        ingest: Ingest,
        spec: ShardSpec,
        guard: MemoryGuard,
        pool: Pool,
        progress: Progress,
        zeros: Allocator,
    ) -> None:
        self.ingest, self.spills, self.spec = ingest, ingest.spills, spec
        self.guard, self.pool, self.progress, self.zeros = guard, pool, progress, zeros
        self.directions = directions_of(list(self.spills), spec.symmetry)
        self.types: dict[NodeType, _NumberedType] = {}
        self.packed_edges = self.total_edges = 0
        # A spill gives its disk space back during the last direction that reads it.
        self.last_reads = {
            r: (d, flipped) for d in self.directions for r, flipped in self._feeds(d)
        }

    def run(self) -> Store:
        ids = self._number_nodes()
        degrees, strengths = self._sum_degrees(self.ingest.ends)
        self.ingest.ends.clear()
        summary = self._summary(degrees)
        ownership = self._assign_owners(degrees)
        starts = {d: self._plan(d, degrees.pop(d), ownership) for d in self.directions}
        self.total_edges = sum(one.edges for one in summary.directions)
        lists = [
            self._pack(direction, counted, starts[direction], ownership)
            for direction, counted in zip(self.directions, summary.directions, strict=True)
        ]
        self.progress.detail = f"{count_text(summary.edges)} edges"
        return Store(summary, ownership, self.spec.server_id, ids, lists, strengths)

    def _number_nodes(self) -> Ids:
        keep = {name: counts > 0 for name, counts in self.ingest.appearances().items()}
        pieces, first = [], 0
        for name, kept in keep.items():
            _native.return_freed_memory()
            row_of, shard_starts, ids = self.ingest.tables.pop(name).number(
                kept, self.spec.shard_num
            )
            rows = TypeRows(name, first, int(shard_starts[-1]), int(np.count_nonzero(~kept)))
            self.types[name] = _NumberedType(rows, row_of, shard_starts)
            pieces.append(Ids(*ids))
            first += rows.count
        if first >= _native.NO_ROW:
            cause = f"the graph has {first:,} nodes, and the limit is {_native.NO_ROW - 1:,}"
            raise UserError("etype2files", cause, "Leave out the rarest nodes with min_count.")
        _native.return_freed_memory()
        return Ids.join(pieces)

    def _sum_degrees(
        self, ends: dict[tuple[Relation, int], EndTotals]
    ) -> tuple[dict[Relation, Counts], dict[str, Floats]]:
        """Returns each direction's degrees and weighted degrees, by row."""
        degrees, strengths = {}, {}
        for direction in self.directions:
            source, destination = self.types[direction.source], self.types[direction.destination]
            feeds = [ends[relation, int(flipped)] for relation, flipped in self._feeds(direction)]
            degrees[direction] = np.sum([source.by_row(end.counts) for end in feeds], axis=0)
            strengths[str(direction)] = _weighted_degrees(source, feeds)
            if not self.spec.symmetry:
                strengths[f"{direction}.in"] = _weighted_degrees(destination, [ends[direction, 1]])
        return degrees, strengths

    def _feeds(self, direction: Relation) -> list[tuple[Relation, bool]]:
        """Returns the relations that fill a direction, and whether each is read backwards."""
        return [feed for feed in feeds_of(direction, self.spec.symmetry) if feed[0] in self.spills]

    def _summary(self, degrees: dict[Relation, Counts]) -> GraphSummary:
        relations = [
            EdgeCount(
                str(relation),
                len(spill.edges),
                spill.edges.has_weights,
                spill.digest,
                spill.left_out,
                spill.time_digest,
            )
            for relation, spill in self.spills.items()
        ]
        directions = [
            EdgeCount(
                str(direction),
                int(degrees[direction].sum()),
                any(self.spills[r].edges.has_weights for r, _ in self._feeds(direction)),
                # Times are kept only in the direction that the input declares.
                time_digest=self.spills[direction].time_digest if direction in self.spills else "",
            )
            for direction in self.directions
        ]
        types = [numbered.rows for numbered in self.types.values()]
        return GraphSummary(types, relations, directions, self.spec.shard_num)

    def _assign_owners(self, degrees: dict[Relation, Counts]) -> Ownership:
        shard_edges = np.zeros(self.spec.shard_num, np.uint64)
        for direction, of_rows in degrees.items():
            before = np.cumulative_sum(of_rows, include_initial=True)
            shard_edges += np.diff(before[self.types[direction.source].shard_starts])
        starts = [one.shard_starts + np.uint32(one.rows.first) for one in self.types.values()]
        return Ownership.balanced(shard_edges, starts, self.spec.servers)

    def _owned(self, direction: Relation, ownership: Ownership) -> slice:
        """Returns the direction's sources that this server owns, numbered within their type."""
        rows = self.types[direction.source].rows
        owned = ownership.rows(rows, self.spec.server_id)
        return slice(owned.start - rows.first, owned.stop - rows.first)

    def _plan(self, direction: Relation, degrees: Counts, ownership: Ownership) -> Counts:
        """Returns where each owned source's adjacency list will start."""
        owned = degrees[self._owned(direction, ownership)]
        if owned.max(initial=0) > _native.NO_ROW:
            cause = f"one node has {int(owned.max()):,} edges, and the limit is {_native.NO_ROW:,}"
            raise UserError(direction, cause, "Merge repeated edges into weights.")
        # Walks read this at random. The copy is faster, as numpy puts its arrays on huge pages.
        return _native.plan_lists(owned, self.types[direction.destination].rows.count).copy()

    def _pack(
        self, direction: Relation, counted: EdgeCount, starts: Counts, ownership: Ownership
    ) -> PackedLists:
        source, destination = self.types[direction.source], self.types[direction.destination]
        if counted.edges > BIN_EDGES:
            # Trimming scans the whole heap, which is not worth it for a small direction.
            _native.return_freed_memory()
        lists = PackedLists(
            starts,
            self.zeros(int(starts[-1]) + _native.BIT_PADDING, np.uint8),
            self.zeros(int(starts[-2]) if counted.weighted else 0, np.uint64),
            self.zeros(int(starts[-2]) if counted.timed else 0, np.uint16),
        )
        # Any limits will do for a direction without times.
        age_limits = self.spills[self._feeds(direction)[0][0]].age_limits
        bin_edges = round(BIN_EDGES * bin_growth(counted.edges))

        def report(share: float) -> None:
            done = (self.packed_edges + share * counted.edges) / self.total_edges
            self.progress.update(READING_SHARE + (1 - READING_SHARE) * done, f"packing {direction}")

        def scatter(task: tuple[EdgeSpill, range, bool]) -> range:
            spill, span, flipped = task
            rows = (source.row_of, destination.row_of)
            packer.scatter(spill.edges, span.start, len(span), flipped, *rows)
            return span

        with tempfile.TemporaryFile(prefix="shardwalk-", dir=self.guard.spills.path) as bins:
            first = self._owned(direction, ownership).start
            arrays = (lists.starts, lists.packed, lists.alias)
            packer = _native.Packer(
                bins.fileno(),
                first,
                destination.rows.count,
                *arrays,
                bin_edges,
                lists.times,
                age_limits,
            )
            scattered = 0
            for relation, flipped in self._feeds(direction):
                spill = self.spills[relation]
                tasks = ((spill, span, flipped) for span in spill.spans_backwards(bin_edges))
                for span in self.pool.stream(scatter, tasks):
                    if self.last_reads[relation] == (direction, flipped):
                        spill.discard_from(span.start)
                    scattered += len(span)
                    report(scattered / counted.edges / 2)
            for done, _ in enumerate(self.pool.stream(packer.pack, range(packer.bins)), 1):
                report((1 + done / packer.bins) / 2)
        self.packed_edges += counted.edges
        return lists


def _weighted_degrees(nodes: _NumberedType, ends: list[EndTotals]) -> Floats:
    totals = [nodes.by_row(end.weights if len(end.weights) else end.counts) for end in ends]
    return np.minimum(np.sum(totals, axis=0), np.finfo(np.float32).max).astype(np.float32)
