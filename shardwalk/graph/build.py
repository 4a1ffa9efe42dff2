"""Loads a shard in two passes: read and count every edge, then pack the owned ones."""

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
from shardwalk.graph.ingest import READING_SHARE, Counts, EdgeSpill, End, Ingest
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
    symmetry: bool
    shard_num: int
    server_id: int = 0
    servers: int = 1
    min_count: int = 1


@dataclass(frozen=True)
class _Numbered:
    """One type's nodes in their final order."""

    rows: TypeRows
    row_of: RowArray
    shard_starts: RowArray

    def by_row(self, by_arrival: NDArray[np.number]) -> NDArray[np.number]:
        rows = self.row_of[: len(by_arrival)]
        values = np.zeros(self.rows.count, by_arrival.dtype)
        values[rows[rows != _native.NO_ROW]] = by_arrival[rows != _native.NO_ROW]
        return values


def load(
    inputs: Inputs,
    placement: ShardSpec,
    room: MemoryGuard,
    pool: Pool,
    progress: Progress,
    zeros: Allocator = np.zeros,
) -> Store:
    """`zeros` makes the arrays that grow with the edges."""
    # glibc keeps freed memory up to twice the largest block that it has seen freed. Until it has
    # seen one like this, each block of a file faults its buffers in anew.
    np.empty(16 << 20, np.uint8)
    with Ingest(inputs, placement.symmetry, room, pool) as intake:
        intake.read(progress)
        if placement.min_count > 1:
            intake.leave_out_rare_nodes(placement.min_count)
        room.require_memory(intake.size())
        store = _Packing(intake, placement, room, pool, progress, zeros).run()
    _native.return_freed_memory()
    return store


class _Packing:
    def __init__(
        self,
        intake: Ingest,
        placement: ShardSpec,
        room: MemoryGuard,
        pool: Pool,
        progress: Progress,
        zeros: Allocator,
    ) -> None:
        self.intake, self.logs, self.placement = intake, intake.logs, placement
        self.room, self.pool, self.progress, self.zeros = room, pool, progress, zeros
        self.directions = directions_of(list(self.logs), placement.symmetry)
        self.types: dict[NodeType, _Numbered] = {}
        self.packed_edges = 0
        self.last_reads = {
            r: (d, flipped) for d in self.directions for r, flipped in self._feeds(d)
        }

    def run(self) -> Store:
        ids = self._number_nodes()
        degrees, strengths = self._add_up(self.intake.ends)
        self.intake.ends.clear()
        summary = self._summary(degrees)
        ownership = self._share_out(degrees)
        starts = {d: self._plan(d, degrees.pop(d), ownership) for d in self.directions}
        lists = [self._pack(d, starts[d], ownership, summary) for d in self.directions]
        self.progress.detail = f"{count_text(summary.edges)} edges"
        return Store(summary, ownership, self.placement.server_id, ids, lists, strengths)

    def _number_nodes(self) -> Ids:
        keep = {name: counts > 0 for name, counts in self.intake.appearances().items()}
        pieces, first = [], 0
        for name, kept in keep.items():
            _native.return_freed_memory()
            row_of, shard_starts, ids = self.intake.tables.pop(name).number(
                kept, self.placement.shard_num
            )
            rows = TypeRows(name, first, int(shard_starts[-1]), int(np.count_nonzero(~kept)))
            self.types[name] = _Numbered(rows, row_of, shard_starts)
            pieces.append(Ids(*ids))
            first += rows.count
        if first >= _native.NO_ROW:
            cause = f"the graph has {first:,} nodes, and the limit is {_native.NO_ROW - 1:,}"
            raise UserError("etype2files", cause, "Leave out the rarest nodes with min_count.")
        _native.return_freed_memory()
        return Ids.join(pieces)

    def _add_up(
        self, ends: dict[tuple[Relation, int], End]
    ) -> tuple[dict[Relation, Counts], dict[str, Floats]]:
        """Each direction's degrees and strengths, by row."""
        degrees, strengths = {}, {}
        for direction in self.directions:
            source, destination = self.types[direction.source], self.types[direction.destination]
            feeds = [ends[relation, int(flipped)] for relation, flipped in self._feeds(direction)]
            degrees[direction] = np.sum([source.by_row(end.counts) for end in feeds], axis=0)
            strengths[str(direction)] = _strengths(source, feeds)
            if not self.placement.symmetry:
                strengths[f"{direction}.in"] = _strengths(destination, [ends[direction, 1]])
        return degrees, strengths

    def _feeds(self, direction: Relation) -> list[tuple[Relation, bool]]:
        return [
            feed for feed in feeds_of(direction, self.placement.symmetry) if feed[0] in self.logs
        ]

    def _summary(self, degrees: dict[Relation, Counts]) -> GraphSummary:
        relations = [
            EdgeCount(str(relation), len(logged.edges), logged.edges.has_weights, logged.digest)
            for relation, logged in self.logs.items()
        ]
        directions = [
            EdgeCount(
                str(direction),
                int(degrees[direction].sum()),
                any(self.logs[r].edges.has_weights for r, _ in self._feeds(direction)),
            )
            for direction in self.directions
        ]
        types = [numbered.rows for numbered in self.types.values()]
        return GraphSummary(types, relations, directions, self.placement.shard_num)

    def _share_out(self, degrees: dict[Relation, Counts]) -> Ownership:
        shard_edges = np.zeros(self.placement.shard_num, np.uint64)
        for direction, of_rows in degrees.items():
            before = np.cumulative_sum(of_rows, include_initial=True)
            shard_edges += np.diff(before[self.types[direction.source].shard_starts])
        starts = [one.shard_starts + np.uint32(one.rows.first) for one in self.types.values()]
        return Ownership.balanced(shard_edges, starts, self.placement.servers)

    def _owned(self, direction: Relation, ownership: Ownership) -> slice:
        """The direction's sources on this server, numbered within their type."""
        rows = self.types[direction.source].rows
        owned = ownership.rows(rows, self.placement.server_id)
        return slice(owned.start - rows.first, owned.stop - rows.first)

    def _plan(self, direction: Relation, degrees: Counts, ownership: Ownership) -> Counts:
        owned = degrees[self._owned(direction, ownership)]
        if owned.max(initial=0) > _native.NO_ROW:
            cause = f"one node has {int(owned.max()):,} edges, and the limit is {_native.NO_ROW:,}"
            raise UserError(direction, cause, "Merge repeated edges into weights.")
        # Every step of a walk reads this at random, and numpy puts its own arrays on huge pages.
        return _native.plan_lists(owned, self.types[direction.destination].rows.count).copy()

    def _pack(
        self, direction: Relation, starts: Counts, ownership: Ownership, summary: GraphSummary
    ) -> PackedLists:
        source, destination = self.types[direction.source], self.types[direction.destination]
        counted = summary.directions[summary.direction_number(direction)]
        _native.return_freed_memory()
        lists = PackedLists(
            starts,
            self.zeros(int(starts[-1]) + _native.BIT_PADDING, np.uint8),
            self.zeros(int(starts[-2]) if counted.weighted else 0, np.uint64),
        )
        all_edges = sum(one.edges for one in summary.directions)
        bin_edges = round(BIN_EDGES * bin_growth(counted.edges))

        def report(share: float) -> None:
            done = (self.packed_edges + share * counted.edges) / all_edges
            self.progress.update(READING_SHARE + (1 - READING_SHARE) * done, f"packing {direction}")

        def scatter(task: tuple[EdgeSpill, range, bool]) -> range:
            logged, span, flipped = task
            rows = (source.row_of, destination.row_of)
            packer.scatter(logged.edges, span.start, len(span), flipped, *rows)
            return span

        with tempfile.TemporaryFile(prefix="shardwalk-", dir=self.room.spills.path) as bins:
            first = self._owned(direction, ownership).start
            arrays = (lists.starts, lists.packed, lists.alias)
            packer = _native.Packer(
                bins.fileno(), first, destination.rows.count, *arrays, bin_edges
            )
            scattered = 0
            for relation, flipped in self._feeds(direction):
                logged = self.logs[relation]
                tasks = ((logged, span, flipped) for span in logged.spans_backwards(bin_edges))
                for span in self.pool.stream(scatter, tasks):
                    if self.last_reads[relation] == (direction, flipped):
                        logged.discard_from(span.start)
                    scattered += len(span)
                    report(scattered / counted.edges / 2)
            for done, _ in enumerate(self.pool.stream(packer.pack, range(packer.bins)), 1):
                report((1 + done / packer.bins) / 2)
        self.packed_edges += counted.edges
        return lists


def _strengths(nodes: _Numbered, ends: list[End]) -> Floats:
    totals = [nodes.by_row(end.weights if len(end.weights) else end.counts) for end in ends]
    return np.minimum(np.sum(totals, axis=0), np.finfo(np.float32).max).astype(np.float32)
