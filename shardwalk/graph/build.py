"""Builds a shard from a scan: numbers the nodes, shuffles the edges into bins, and packs those.

Every member of a team fills all the bins with the edges that it has read. Each then collects the
bins of the sources that it owns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation, directions_of
from shardwalk.errors import UserError
from shardwalk.events import Progress
from shardwalk.formats.summary import EdgeCount, GraphSummary, digest
from shardwalk.graph.memory_guard import MemoryGuard
from shardwalk.graph.numbering import Numbering, without_rare_nodes
from shardwalk.graph.scan import READING_SHARE, Counts, End, Scan
from shardwalk.graph.store import PackedLists, Store
from shardwalk.parallel import Pool, chunks
from shardwalk.sizing import limits
from shardwalk.sizing.graph_size import GraphSize, RelationSize, feeds_of
from shardwalk.units import count_text

Allocator = Callable[[int, DTypeLike], NDArray[Any]]

_NO_AGES = _native.TimeSample().age_limits()
# The shuffle takes about this share of the time that is left after the scan.
_SHUFFLE_SHARE = 0.4


@dataclass(frozen=True)
class ShardSpec:
    """Which part of the graph to build, and the settings that shape it."""

    symmetry: bool
    shard_num: int
    server_id: int = 0
    servers: int = 1
    min_count: int = 1
    weighting: str = "raw"


@dataclass
class _Bins:
    """The edges that start at some ends of the relations, on their way to their sources' owners."""

    direction: Relation
    ends: list[End]
    edges: int
    layout: _native.BinLayout
    own: _native.EdgeBins
    extents: list[Counts]
    """For each member, rows of a bin, an offset and a size. They are known after the shuffle."""


class ShardBuilder:
    """Turns a scan into this server's Store. `zeros` makes the arrays that grow with the edges."""

    def __init__(
        self,
        scan: Scan,
        spec: ShardSpec,
        guard: MemoryGuard,
        pool: Pool,
        progress: Progress,
        zeros: Allocator = np.zeros,
    ) -> None:
        self._scan_bytes = scan.team.spill.size
        if spec.min_count > 1:
            scan, numbering = without_rare_nodes(
                scan, spec.min_count, spec.symmetry, spec.servers, pool
            )
        else:
            numbering = Numbering(scan, spec.servers, pool)
        self._scan, self._team, self._numbering, self._spec = scan, scan.team, numbering, spec
        self._guard, self._pool, self._progress, self._zeros = guard, pool, progress, zeros
        self._totals, self._ownership = scan.totals(), numbering.ownership()
        self._weighted = {relation: one.weighted for relation, one in self._totals.items()}
        self._weighting = _native.Weighting[spec.weighting.upper()]
        self._directions = directions_of(list(scan.sources), spec.symmetry)
        self._done = 0.0

    def size(self) -> GraphSize:
        relations = {
            relation: RelationSize(
                one.edges,
                self._weighted[relation],
                (
                    self._numbering.skew((relation, 0), one.edges),
                    self._numbering.skew((relation, 1), one.edges),
                ),
                relation in self._scan.times,
            )
            for relation, one in self._totals.items()
        }
        types = {name: rows.count for name, rows in self._numbering.types.items()}
        return GraphSize(types, relations, self._spec.symmetry, *self._numbering.id_lengths())

    def build(self, all_ids: bool = False, keeps_scan: bool = False) -> Store:
        """The scan's logs are used up, unless `keeps_scan` is set."""
        server = self._spec.server_id
        self._guard.require_memory(self.size())
        bins = self._shuffle(keeps_scan)
        if self._weighting != _native.Weighting.RAW:
            self._weighted = {r: self._has_new_weights(bins[r, 0]) for r in self._weighted}
            self._guard.require_memory(self.size())
        _native.return_freed_memory()
        summary, lists, strengths = self._summary(), [], {}
        # This fills the time in which one thread plans the first lists.
        fetching_ids = self._pool.submit(self._numbering.ids, None if all_ids else server)
        for direction, counted in zip(self._directions, summary.directions, strict=True):
            share = (1 - _SHUFFLE_SHARE) * counted.edges / summary.edges / (1 + self._spec.symmetry)
            own = bins[self._ends(direction)[0]]
            packed, strengths[counted.name] = self._pack(own, counted, share)
            lists.append(packed)
            if not self._spec.symmetry:
                strengths[f"{direction}.in"] = self._incoming(direction, bins.get((direction, 1)))
        ids = fetching_ids.result()
        if self._team.size == 1:
            self._team.spill.truncate(self._scan_bytes if keeps_scan else 0)
        self._progress.detail = f"{count_text(summary.edges)} edges"
        _native.return_freed_memory()
        return Store(summary, self._ownership, server, ids, lists, strengths)

    def _ends(self, direction: Relation) -> list[End]:
        """Returns the ends of the relations that a direction's edges start at."""
        feeds = feeds_of(direction, self._spec.symmetry)
        return [(relation, int(flipped)) for relation, flipped in feeds if relation in self._totals]

    def _summary(self) -> GraphSummary:
        relations, spec = {}, self._spec
        for relation, totals in self._totals.items():
            edges = f"{totals.fingerprint:016x}"
            # The result may also depend on the other relations, whose digests are in the summary.
            edges = digest([edges, spec.min_count]) if spec.min_count > 1 else edges
            relations[relation] = EdgeCount(
                str(relation),
                totals.edges,
                self._weighted[relation],
                edges if spec.weighting == "raw" else digest([edges, spec.weighting]),
                self._scan.sources[relation].left_out,
                f"{totals.time_fingerprint:016x}" if relation in self._scan.times else "",
            )
        directions = [
            EdgeCount(
                str(direction),
                sum(relations[relation].edges for relation, _ in self._ends(direction)),
                any(relations[relation].weighted for relation, _ in self._ends(direction)),
                # Times are kept only in the direction that the input declares.
                time_digest=relations[direction].time_digest if direction in relations else "",
            )
            for direction in self._directions
        ]
        types = list(self._numbering.types.values())
        return GraphSummary(types, list(relations.values()), directions, spec.shard_num)

    def _new_bins(self, direction: Relation, ends: list[End]) -> _Bins:
        types, edges = self._numbering.types, sum(self._totals[r].edges for r, _ in ends)
        sources, destinations = types[direction.source].count, types[direction.destination].count
        layout = _native.BinLayout(
            sources,
            destinations,
            limits.bin_shift(sources, edges),
            self._weighting != _native.Weighting.RAW or any(self._weighted[r] for r, _ in ends),
            (direction, 0) in ends and direction in self._scan.times,
        )
        extent = edges * layout.record_bytes // (4 * layout.bins * self._team.size)
        wanted = np.zeros(layout.bins, bool)
        for server in self._team.servers:
            owned = _bins_of(self._owned(direction, server), layout)
            wanted[owned.start : owned.stop] = True
        own = _native.EdgeBins(self._team.spill, layout, extent, wanted.tolist())
        return _Bins(direction, ends, edges, layout, own, [])

    def _shuffle(self, keeps_scan: bool) -> dict[End, _Bins]:
        every = [self._new_bins(direction, self._ends(direction)) for direction in self._directions]
        if not self._spec.symmetry:
            # These serve only to sum the weights that arrive at each destination.
            has_weights = self._weighting != _native.Weighting.RAW
            weighted = [r for r in self._totals if has_weights or self._weighted[r]]
            every += [self._new_bins(relation.reversed, [(relation, 1)]) for relation in weighted]
        bins = {end: one for one in every for end in one.ends}
        edges = sum(len(log) for segment in self._scan.segments for log in segment.logs.values())
        for number, segment in enumerate(self._scan.segments):
            rows = {
                name: self._numbering.rows_of(number, name, self._pool)
                for name in self._scan.columns
            }
            for relation, log in segment.logs.items():
                spans = list(chunks(0, len(log), limits.bin_edges(bins[relation, 0].edges)))
                scatter = partial(_scatter, log, relation, rows, bins)
                # A log is read from its end, so that it can give its disk space back as it goes.
                for span in self._pool.stream(scatter, reversed(spans)):
                    if not keeps_scan:
                        log.discard_from(span.start)
                    self._advance(_SHUFFLE_SHARE * len(span) / edges, f"sorting {relation}")
            del rows
        gathered = self._team.gather(
            [one.own.extents().reshape(-1, 3) for one in every], list[Counts]
        )
        for at, one in enumerate(every):
            one.extents = [theirs[at] for theirs in gathered]
        return bins

    def _has_new_weights(self, bins: _Bins) -> bool:
        """Whether the weighting gives any edge of the bins' own relation a weight other than 1."""
        lists = _without_arrays(self._plan(bins))
        weigh = partial(self._pack_group, bins, lists, np.zeros(0, np.float32), _NO_AGES)
        # The first bin nearly always answers it.
        groups = self._groups(bins)
        found = any(map(weigh, groups[:1])) or sum(self._pool.stream(weigh, groups[1:])) > 0
        return any(self._team.gather(found, bool))

    def _incoming(self, relation: Relation, bins: _Bins | None) -> Floats:
        if bins is None:
            return self._numbering.degrees([(relation, 1)], self._spec.server_id).astype(np.float32)
        strengths = np.zeros(len(self._sources(bins)), np.float32)
        lists = _without_arrays(self._plan(bins))
        self._pool.each(
            partial(self._pack_group, bins, lists, strengths, _NO_AGES), self._groups(bins)
        )
        return strengths

    def _pack(self, bins: _Bins, counted: EdgeCount, share: float) -> tuple[PackedLists, Floats]:
        starts = self._plan(bins)
        lists = PackedLists(
            starts,
            self._zeros(int(starts[-1]) + _native.BIT_PADDING, np.uint8),
            self._zeros(int(starts[-2]) if counted.weighted else 0, np.uint64),
            self._zeros(int(starts[-2]) if counted.timed else 0, np.uint16),
        )
        strengths = np.zeros(len(self._sources(bins)), np.float32)
        ages = self._scan.age_limits(bins.direction) if counted.timed else _NO_AGES
        groups = self._groups(bins)
        for _ in self._pool.stream(partial(self._pack_group, bins, lists, strengths, ages), groups):
            self._advance(share / len(groups), f"packing {bins.direction}")
        return lists, strengths

    def _owned(self, direction: Relation, server: int) -> range:
        """Returns the sources that a server owns, numbered within their type."""
        rows = self._numbering.types[direction.source]
        owned = self._ownership.rows(rows, server)
        return range(owned.start - rows.first, owned.stop - rows.first)

    def _sources(self, bins: _Bins) -> range:
        return self._owned(bins.direction, self._spec.server_id)

    def _plan(self, bins: _Bins) -> Counts:
        """Returns where each owned source's adjacency list will start."""
        degrees = self._numbering.degrees(bins.ends, self._spec.server_id)
        if degrees.max(initial=0) >= _native.NO_ROW:
            cause = f"one node has more edges than the limit, which is {_native.NO_ROW - 1:,}"
            raise UserError(bins.direction, cause, "Merge repeated edges into weights.")
        return _native.plan_lists(degrees, self._numbering.types[bins.direction.destination].count)

    def _groups(self, bins: _Bins) -> list[range]:
        """Returns the owned bins. A member has only a part of each, so one call fetches several."""
        owned = _bins_of(self._sources(bins), bins.layout)
        return list(chunks(owned.start, owned.stop, limits.bins_a_fetch(self._team.size)))

    def _pack_group(
        self, bins: _Bins, lists: PackedLists, strengths: Floats, ages: list[float], group: range
    ) -> bool:
        """Fills the arrays that are not empty. Returns whether the relation has weights there."""
        pieces = []
        for rank, extents in enumerate(bins.extents):
            firsts = np.searchsorted(extents[:, 0], np.array([*group, group.stop], np.uint64))
            wanted = extents[firsts[0] : firsts[-1], 1:]
            ends = np.cumulative_sum(wanted[:, 1] // 4, include_initial=True).astype(int)
            words = self._team.get(rank, wanted, np.uint32)
            pieces.append(np.split(words, ends[firsts[1:-1] - firsts[0]]))
        how = (bins.layout, self._sources(bins).start, self._weighting, ages)
        pack: Callable[..., bool] = _native.pack_bin
        pack = partial(pack, *how, *lists.arrays, strengths)
        have_weights = [pack(number, own) for number, *own in zip(group, *pieces, strict=True)]
        return any(have_weights)

    def _advance(self, share: float, detail: str) -> None:
        self._done += share
        self._progress.update(READING_SHARE + (1 - READING_SHARE) * self._done, detail)


def _scatter(
    log: _native.EdgeLog,
    relation: Relation,
    rows: dict[NodeType, RowArray],
    bins: dict[End, _Bins],
    span: range,
) -> range:
    backward = bins[relation, 1].own if (relation, 1) in bins else None
    ends = rows[relation.source], rows[relation.destination]
    _native.shuffle_edges(log, span.start, len(span), *ends, bins[relation, 0].own, backward)
    return span


def _bins_of(sources: range, layout: _native.BinLayout) -> range:
    last = (sources.stop - 1) >> layout.shift
    return range(sources.start >> layout.shift, last + 1) if sources else range(0)


def _without_arrays(starts: Counts) -> PackedLists:
    return PackedLists(starts, np.zeros(0, np.uint8), np.zeros(0, np.uint64))
