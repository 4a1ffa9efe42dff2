"""Loads a shard in two passes: read and count every edge, then pack the owned ones."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from graph_server.ownership import Ownership
from graph_server.sources import EdgeSource, Inputs
from graph_server.store import PackedLists, Store
from shardwalk_core import _native
from shardwalk_core.arrays import Floats, RowArray
from shardwalk_core.durable import writing_to
from shardwalk_core.errors import UserError
from shardwalk_core.events import Progress, log
from shardwalk_core.ids import Ids
from shardwalk_core.parallel import Pool, spans
from shardwalk_core.schema import NodeType, Relation, directions_of
from shardwalk_core.summary import EdgeCount, GraphSummary, TypeRows
from shardwalk_core.units import count_text, plural

Counts = NDArray[np.uint64]

# Each thread holds this many edges at a time while packing.
BIN_EDGES = 1 << 19
_READING_SHARE = 0.6


@dataclass(frozen=True)
class Placement:
    symmetry: bool
    shard_num: int
    server_id: int = 0
    servers: int = 1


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


def load(inputs: Inputs, placement: Placement, pool: Pool, progress: Progress) -> Store:
    with writing_to(tempfile.gettempdir(), "TMPDIR"), contextlib.ExitStack() as scratch:
        return _Load(inputs, placement, pool, progress, scratch).run()


class _Load:
    def __init__(
        self,
        inputs: Inputs,
        placement: Placement,
        pool: Pool,
        progress: Progress,
        scratch: contextlib.ExitStack,
    ) -> None:
        self.inputs, self.placement, self.pool = inputs, placement, pool
        self.progress, self.scratch = progress, scratch
        self.relations = sorted(inputs.edges)
        self.directions = directions_of(self.relations, placement.symmetry)
        names = sorted({end for r in self.relations for end in (r.source, r.destination)})
        self.tables = {name: _native.IdTable() for name in names}
        self.logs: dict[Relation, _native.EdgeLog] = {}
        self.types: dict[NodeType, _Numbered] = {}
        self.read_size = self.packed_edges = 0

    def run(self) -> Store:
        for relation in self.relations:
            self.logs[relation] = self._read_edges(relation, self.inputs.edges[relation])
        self._read_nodes()
        ends = {(r, end): self.logs[r].take_end(end) for r in self.relations for end in (0, 1)}
        ids = self._number_nodes({key: counts for key, (counts, _) in ends.items()})

        degrees: dict[Relation, Counts] = {}
        strengths: dict[str, Floats] = {}
        for direction in self.directions:
            source, destination = self.types[direction.source], self.types[direction.destination]
            feeds = [ends[relation, int(flipped)] for relation, flipped in self._feeds(direction)]
            degrees[direction] = np.sum([source.by_row(counts) for counts, _ in feeds], axis=0)
            strengths[str(direction)] = _strengths(source, feeds)
            if not self.placement.symmetry:
                strengths[f"{direction}.in"] = _strengths(destination, [ends[direction, 1]])
        del ends, feeds

        summary = self._summary(degrees)
        ownership = self._share_out(degrees)
        lists = [self._pack(d, degrees.pop(d), ownership, summary) for d in self.directions]
        self.progress.detail = f"{count_text(summary.edges)} edges"
        return Store(summary, ownership, self.placement.server_id, ids, lists, strengths)

    def _spill(self, owner: contextlib.ExitStack) -> int:
        """A file with no name, which goes away however the process ends."""
        return owner.enter_context(tempfile.TemporaryFile(prefix="shardwalk-")).fileno()

    def _read_edges(self, relation: Relation, source: EdgeSource) -> _native.EdgeLog:
        edges = _native.EdgeLog(self._spill(self.scratch), source.weighted)
        total = max(1, sum(one.size for one in self.inputs.edges.values()))

        def add(pending: tuple[int, Callable[[], _native.EdgeBatch]]) -> int:
            size, make = pending
            edges.add(make(), self.tables[relation.source], self.tables[relation.destination])
            return size

        for size in self.pool.stream(add, source.batches()):
            self.read_size += size
            detail = f"read {count_text(len(edges))} {relation} edges"
            self.progress.update(_READING_SHARE * self.read_size / total, detail)
        if edges.zero_weight_edges:
            log.info(
                "%s: left out %s of weight 0", relation, plural(edges.zero_weight_edges, "edge")
            )
        if not len(edges):
            remedy = f"Check the job that writes it, or take {relation} out of etype2files."
            raise UserError(source, "there is no edge here", remedy)
        return edges

    def _read_nodes(self) -> None:
        def add(name: NodeType, pending: tuple[int, Callable[[], _native.NodeBatch]]) -> int:
            return self.tables[name].add_nodes(pending[1](), name)

        for name, source in self.inputs.nodes.items():
            if not sum(self.pool.stream(partial(add, name), source.batches())):
                remedy = "A node line is the type, a tab and the id."
                raise UserError(source, f"there is no node of type {name} here", remedy)

    def _number_nodes(self, ends: dict[tuple[Relation, int], Counts]) -> Ids:
        pieces, first = [], 0
        for name in list(self.tables):
            table = self.tables.pop(name)
            keep = np.zeros(len(table), bool)
            for (relation, end), counts in ends.items():
                if (relation.source, relation.destination)[end] == name:
                    keep[: len(counts)] |= counts > 0
            row_of, shard_starts, ids = table.number(keep, self.placement.shard_num)
            rows = TypeRows(name, first, int(shard_starts[-1]), int(np.count_nonzero(~keep)))
            self.types[name] = _Numbered(rows, row_of, shard_starts)
            pieces.append(Ids(*ids))
            first += rows.count
        if first >= _native.NO_ROW:
            cause = f"the graph has {first:,} nodes, and the limit is {_native.NO_ROW - 1:,}"
            raise UserError("etype2files", cause, "Leave out the rarest nodes.")
        return Ids.join(pieces)

    def _feeds(self, direction: Relation) -> list[tuple[Relation, bool]]:
        """The relations whose edges a direction holds, and whether it holds them backwards."""
        feeds = [(direction, False), (direction.reversed, True)][: 1 + self.placement.symmetry]
        return [(relation, flipped) for relation, flipped in feeds if relation in self.logs]

    def _summary(self, degrees: dict[Relation, Counts]) -> GraphSummary:
        relations = [
            EdgeCount(str(relation), len(edges), edges.has_weights, f"{edges.fingerprint:016x}")
            for relation, edges in self.logs.items()
        ]
        directions = [
            EdgeCount(
                str(direction),
                int(degrees[direction].sum()),
                any(self.logs[relation].has_weights for relation, _ in self._feeds(direction)),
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

    def _pack(
        self, direction: Relation, degrees: Counts, ownership: Ownership, summary: GraphSummary
    ) -> PackedLists:
        source, destination = self.types[direction.source], self.types[direction.destination]
        owned = ownership.rows(source.rows, self.placement.server_id)
        first = owned.start - source.rows.first
        starts = _native.plan_lists(degrees[first : first + len(owned)], destination.rows.count)
        del degrees
        counted = summary.directions[summary.direction_number(direction)]
        lists = PackedLists(
            starts,
            np.zeros(int(starts[-1]) + _native.BIT_PADDING, np.uint8),
            np.zeros(int(starts[-2]) if counted.weighted else 0, np.uint64),
        )
        all_edges = sum(one.edges for one in summary.directions)

        def report(share: float) -> None:
            done = (self.packed_edges + share * counted.edges) / all_edges
            self.progress.update(
                _READING_SHARE + (1 - _READING_SHARE) * done, f"packing {direction}"
            )

        def scatter(task: tuple[_native.EdgeLog, range, bool]) -> int:
            edges, span, flipped = task
            packer.scatter(edges, span.start, len(span), flipped, source.row_of, destination.row_of)
            return len(span)

        with contextlib.ExitStack() as bins:
            arrays = (lists.starts, lists.packed, lists.alias)
            packer = _native.Packer(
                self._spill(bins), first, destination.rows.count, *arrays, BIN_EDGES
            )
            tasks = (
                (self.logs[relation], span, flipped)
                for relation, flipped in self._feeds(direction)
                for span in spans(0, len(self.logs[relation]), BIN_EDGES)
            )
            scattered = 0
            for count in self.pool.stream(scatter, tasks):
                scattered += count
                report(scattered / counted.edges / 2)
            for done, _ in enumerate(self.pool.stream(packer.pack, range(packer.bins)), 1):
                report((1 + done / packer.bins) / 2)
        self.packed_edges += counted.edges
        return lists


def _strengths(nodes: _Numbered, ends: list[tuple[Counts, NDArray[np.float64]]]) -> Floats:
    totals = [nodes.by_row(weights if len(weights) else counts) for counts, weights in ends]
    return np.minimum(np.sum(totals, axis=0), np.finfo(np.float32).max).astype(np.float32)
