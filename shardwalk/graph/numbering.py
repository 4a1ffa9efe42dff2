"""The second step of a load, which gives each node its row.

A type's rows are in the order of the virtual shards, and then of the ids. So a block of virtual
shards can be numbered alone, from the ids that all the segments have in it. The owner of a block
does that, or another member of the team if the owner is not in it.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.formats.summary import TypeRows
from shardwalk.graph.ownership import Ownership, balanced_cuts
from shardwalk.graph.scan import Counts, End, IdRun, Scan, Segment, shard_edges_of
from shardwalk.ids import Ids
from shardwalk.parallel import Pool, chunks
from shardwalk.sizing import limits
from shardwalk.sizing.graph_size import DegreeSkew
from shardwalk.units import plural

_SEGMENTS_A_FETCH = 8


@dataclass(frozen=True)
class _Block:
    """Some of one server's virtual shards of one type."""

    type: NodeType
    shards: range
    owner: int
    rank: int
    """The member that numbers it."""


class _Numbered(msgspec.Struct, frozen=True):
    """A block's counts, and the offsets of its arrays in the spill of the member that made it."""

    ids: int
    with_edges: int
    rows: int
    text_ids: int
    text_bytes: int
    logarithms: list[float]
    """For each column, the sum of each degree times its logarithm."""
    largest: list[int]
    rows_at: int
    """The row within the block of each segment's each record, or NO_ROW."""
    text_at: int
    ends_at: int
    degrees_at: int
    """Each column's degrees in turn, by row."""


class Numbering:
    """Every node's row. It holds only counts, and fetches the rest from the team's spills."""

    def __init__(self, scan: Scan, servers: int, pool: Pool, min_count: int = 1) -> None:
        self._scan, self._team, self._servers = scan, scan.team, servers
        self._columns = {
            end: (name, at) for name, ends in scan.columns.items() for at, end in enumerate(ends)
        }
        own = [[segment.ids[name] for name in scan.columns] for segment in scan.segments]
        gathered = self._team.gather(own, list[list[IdRun]])
        self._first_segment = sum(map(len, gathered[: self._team.rank]))
        self._runs = {
            name: [(rank, runs[at]) for rank, theirs in enumerate(gathered) for runs in theirs]
            for at, name in enumerate(scan.columns)
        }
        edges = np.sum([segment.shard_edges for segment in scan.segments], axis=0)
        cuts = balanced_cuts(np.sum(self._team.gather(edges, Counts), axis=0), servers)
        blocks = [block for name in scan.columns for block in self._blocks_of(name, cuts)]
        ours = [block for block in blocks if block.rank == self._team.rank]
        made = list(pool.stream(lambda block: self._number(block, min_count), ours))
        results = list(map(iter, self._team.gather(made, list[_Numbered])))
        self._blocks: dict[NodeType, list[tuple[_Block, _Numbered]]] = {n: [] for n in scan.columns}
        for block in blocks:
            self._blocks[block.type].append((block, next(results[block.rank])))

        self.types: dict[NodeType, TypeRows] = {}
        first = 0
        for name in scan.columns:
            rows = self.total(name, lambda one: one.rows)
            self.types[name] = TypeRows(
                name, first, rows, self.total(name, lambda one: one.ids) - rows
            )
            first += rows
        if first >= _native.NO_ROW:
            cause = f"the graph has {first:,} nodes, and the limit is {_native.NO_ROW - 1:,}"
            raise UserError("etype2files", cause, "Leave out the rarest nodes with min_count.")

    def total(self, name: NodeType, count: Callable[[_Numbered], int]) -> int:
        return sum(count(numbered) for _, numbered in self._blocks[name])

    def ownership(self) -> Ownership:
        sizes = np.zeros((len(self.types), self._servers), int)
        for of_type, blocks in zip(sizes, self._blocks.values(), strict=True):
            for block, numbered in blocks:
                of_type[block.owner] += numbered.rows
        starts = np.cumulative_sum(sizes.ravel(), include_initial=True)[:-1]
        return Ownership(starts.tolist(), list(range(self._servers)) * len(self.types))

    def id_lengths(self) -> tuple[float, float]:
        """The ids' mean length, and the share that are not integers."""
        blocks = [numbered for of_type in self._blocks.values() for _, numbered in of_type]
        return (
            sum(one.text_bytes for one in blocks) / sum(one.rows for one in blocks),
            sum(one.text_ids for one in blocks) / sum(one.ids for one in blocks),
        )

    def skew(self, end: End, edges: int) -> DegreeSkew:
        name, column = self._columns[end]
        blocks = [numbered for _, numbered in self._blocks[name]]
        typical = np.exp(sum(one.logarithms[column] for one in blocks) / edges)
        largest = max(one.largest[column] for one in blocks)
        return DegreeSkew(float(typical) * self.types[name].count / edges, largest / edges)

    def rows_of(self, segment: int, name: NodeType, pool: Pool) -> RowArray:
        """Returns the row within its type of each arrival number of one of our segments."""
        runs = [run for _, run in self._runs[name]]
        own = runs[self._first_segment + segment]
        before = sum((run.starts for run in runs[: self._first_segment + segment]), own.starts * 0)
        rows, first = np.empty(own.count, np.uint32), 0
        for rank, group in itertools.groupby(self._blocks[name], lambda pair: pair[0].rank):
            blocks = list(group)
            extents = [
                (one.rows_at + 4 * _within(before, block)[1], 4 * _within(own.starts, block)[1])
                for block, one in blocks
            ]
            fetched, at = (
                self._team.get(rank, extents, np.uint32),
                _within(own.starts, blocks[0][0])[0],
            )
            rows[at : at + len(fetched)] = fetched
            for block, numbered in blocks:
                piece = rows[own.starts[block.shards.start] : own.starts[block.shards.stop]]
                np.add(piece, first, out=piece, where=piece != _native.NO_ROW)
                first += numbered.rows
        places = self._team.get(self._team.rank, [(own.places, 4 * own.count)], np.uint32)

        def look_up(span: range) -> None:
            places[span.start : span.stop] = rows.take(places[span.start : span.stop])

        pool.each(look_up, chunks(0, len(places), 1 << 16))
        return places

    def ids(self, server: int | None) -> Ids:
        """Returns the ids of that server's rows, or of all."""
        blocks = [pair for name in self.types for pair in self._owned(name, server)]
        text = np.empty(sum(one.text_bytes for _, one in blocks), np.uint8)
        offsets = np.zeros(1 + sum(one.rows for _, one in blocks), np.uint64)
        row = 0
        for block, one in blocks:
            first = offsets[row]
            ends = self._team.get(block.rank, [(one.ends_at, 8 * one.rows)], np.uint64)
            np.add(ends, first, out=offsets[row + 1 : row + 1 + one.rows])
            row += one.rows
            extent = (one.text_at, one.text_bytes)
            text[first : offsets[row]] = self._team.get(block.rank, [extent], np.uint8)
        return Ids(text, offsets)

    def degrees(self, ends: list[End], server: int) -> Counts:
        """Returns the edges at those ends, which have one type, of each of the server's rows."""
        blocks = self._owned(self._columns[ends[0]][0], server)
        degrees, row = np.zeros(sum(one.rows for _, one in blocks), np.uint64), 0
        for block, one in blocks:
            for end in ends:
                extent = (one.degrees_at + 4 * one.rows * self._columns[end][1], 4 * one.rows)
                degrees[row : row + one.rows] += self._team.get(block.rank, [extent], np.uint32)
            row += one.rows
        return degrees

    def _owned(self, name: NodeType, server: int | None) -> list[tuple[_Block, _Numbered]]:
        return [pair for pair in self._blocks[name] if server in (pair[0].owner, None)]

    def _blocks_of(self, name: NodeType, cuts: list[int]) -> Iterator[_Block]:
        members, runs = self._team.servers, self._runs[name]
        shards = len(runs[0][1].starts) - 1
        # A larger team has larger blocks, so that each member's part of one is worth a call.
        most = limits.BLOCK_IDS * max(2, len(members)) // 2
        step = max(1, most * shards // max(1, sum(run.count for _, run in runs)))
        for owner, (begin, end) in enumerate(itertools.pairwise([*cuts, shards])):
            rank = members.index(owner) if owner in members else owner % len(members)
            yield from (_Block(name, span, owner, rank) for span in chunks(begin, end, step))

    def _number(self, block: _Block, min_count: int) -> _Numbered:
        team, columns, runs = self._team, self._scan.columns[block.type], self._runs[block.type]
        width = 4 * (_native.ID_WORDS + len(columns))
        merger = _native.IdMerger(
            len(columns), max(_within(run.starts, block)[1] for _, run in runs)
        )
        numbers = []
        for (rank, _), group in itertools.groupby(
            enumerate(runs), lambda pair: (pair[1][0], pair[0] // _SEGMENTS_A_FETCH)
        ):
            words, text = [], []
            for _, (_, run) in group:
                first, count = _within(run.starts, block)
                words.append((run.records + width * first, width * count))
                first, count = _within(run.text_starts, block)
                text.append((run.text + first, count))
            numbers.append(
                merger.add(team.get(rank, words, np.uint32), team.get(rank, text, np.uint8))
            )

        totals = merger.take_totals().reshape(-1, len(columns)).T
        edges = np.zeros(totals.shape[1], np.uint64)
        for end, counts in zip(columns, totals, strict=True):
            # A self-loop is at both ends, but is one edge. That column comes last.
            edges = edges + counts if end else edges - counts
        row_of, starts, (spelt, offsets) = merger.table.number(
            edges >= min_count, len(runs[0][1].starts) - 1
        )
        rows = int(starts[-1])
        # The nodes that are left out all land in one more place at the end.
        degrees, places = np.zeros((len(columns), rows + 1), np.uint32), np.minimum(row_of, rows)
        for by_row, counts in zip(degrees, totals, strict=True):
            by_row[places] = np.minimum(counts, _native.NO_ROW)
        degrees = degrees[:, :rows]
        return _Numbered(
            len(edges),
            int(np.count_nonzero(edges)),
            rows,
            merger.table.text_ids,
            len(spelt),
            [_sum_of_logarithms(one) for one in degrees],
            degrees.max(axis=1, initial=0).tolist(),
            team.put(np.concatenate([row_of.take(some) for some in numbers])),
            team.put(spelt),
            team.put(offsets[1:]),
            team.put(degrees),
        )


def without_rare_nodes(
    scan: Scan, min_count: int, symmetry: bool, servers: int, pool: Pool
) -> tuple[Scan, Numbering]:
    """Applies min_count once, so a node that falls short only afterwards is kept."""
    common, before = Numbering(scan, servers, pool, min_count), scan.totals()
    segments = [_recounted(scan, at, common, symmetry, pool) for at in range(len(scan.segments))]
    scan = replace(scan, segments=segments)
    for relation, totals in scan.totals().items():
        if not totals.edges:
            cause = f"no {relation} edge joins two nodes that are each in {min_count:,} edges"
            raise UserError("min_count", cause, "Lower it.")
        dropped = plural(before[relation].edges - totals.edges, f"{relation} edge")
        log.info("min_count: left out %s of %s", dropped, f"{before[relation].edges:,}")
    numbering = Numbering(scan, servers, pool)
    for name, rows in common.types.items():
        rare = common.total(name, lambda one: one.with_edges) - rows.count
        log.info(
            "min_count: left out %s in fewer than %d edges, and %d that then had no edge",
            *(plural(rare, f"{name} node"), min_count, rows.count - numbering.types[name].count),
        )
    return scan, numbering


def _recounted(scan: Scan, number: int, common: Numbering, symmetry: bool, pool: Pool) -> Segment:
    """Returns a segment whose counts cover only the edges between the nodes that have a row."""
    team, segment = scan.team, scan.segments[number]
    rows = {name: common.rows_of(number, name, pool) for name in scan.columns}

    def recount(relation: Relation) -> None:
        segment.logs[relation].recount(rows[relation.source], rows[relation.destination])

    pool.each(recount, segment.logs)
    ids, totals, shard_edges = {}, dict(segment.totals), np.zeros_like(segment.shard_edges)
    for name, columns in scan.columns.items():
        run, width = segment.ids[name], _native.ID_WORDS + len(columns)
        places = team.get(team.rank, [(run.places, 4 * run.count)], np.uint32)
        records = team.get(team.rank, [(run.records, 4 * width * run.count)], np.uint32)
        records = records.reshape(-1, width)
        records[:, _native.ID_WORDS :] = 0
        for at, end in enumerate(columns, _native.ID_WORDS):
            if end and (edges := segment.logs.get(end[0])) is not None:
                degrees = edges.take_degrees(end[1])
                records[places[: len(degrees)], at] = degrees
                totals[end[0]] = msgspec.structs.replace(
                    totals[end[0]], edges=int(degrees.sum()), weighted=edges.has_weights
                )
        ids[name] = msgspec.structs.replace(run, records=team.put(records))
        shard_edges += shard_edges_of(records, run.starts, columns, symmetry)
    return Segment(segment.logs, totals, ids, shard_edges)


def _within(starts: Counts, block: _Block) -> tuple[int, int]:
    """Returns the block's first item and its count, from each virtual shard's first item."""
    first = int(starts[block.shards.start])
    return first, int(starts[block.shards.stop]) - first


def _sum_of_logarithms(degrees: NDArray[np.uint32]) -> float:
    values = np.maximum(degrees, 1).astype(np.float32)
    return float((values * np.log(values)).sum())
