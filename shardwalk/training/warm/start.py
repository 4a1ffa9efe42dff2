"""Fills a new job's tables from an earlier job's, matched by type and id."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import LATEST
from shardwalk.errors import UserError, excerpt
from shardwalk.formats.job import NodeChanges, WarmStart
from shardwalk.formats.summary import TypeRows
from shardwalk.ids import Ids
from shardwalk.models.base import PhaseResult, Trainer, WorkerContext
from shardwalk.models.numbering import SLOTS, WEIGHTS, Numbering
from shardwalk.models.warm_start import KEPT, ORIGIN, PUBLISHED, WarmStartPolicy, warm_tables
from shardwalk.parallel import chunks
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.warm.source import SourceChunk, WarmStartSource, find_earlier, published_by

# A warm job's share of a cold one's length, and how fast that grows with the graph's change.
_MIN_SHARE, _SHARE_PER_CHANGE = 0.12, 1.5
# Embeddings are only part of what a model had learned.
_MIN_SHARE_FROM_EMBEDDINGS = 0.35
_NEIGHBOURS, _NODES_AT_ONCE, _ROUNDS = 16, 1 << 13, 2


def start_warm(
    bench: WorkerContext, step: Trainer, lease: pb.Lease, cold: PhaseResult
) -> PhaseResult:
    config, summary, heir = bench.config, bench.graph.summary, step.heir
    earlier = find_earlier(config, bench.parameters)
    if earlier is None:
        return replace(cold, notice="Starting cold, because this task has no finished job yet.")
    if problem := _misfit(earlier, heir, config.embed_size):
        return _cold_or_error(bench, cold, earlier, *problem)

    filling = _TableInitializer(bench, heir, step.numbering, lease)
    found = {
        name: count for name, count in filling.take(earlier).items() if name not in (SLOTS, WEIGHTS)
    }
    if not filling.kept.any():
        remedy = "Check that its types and ids are spelt as in the edge files."
        return _cold_or_error(bench, cold, earlier, "has none of this graph's nodes", remedy)
    if config.freeze and heir.propagates and earlier.manifest:
        published = published_by(config, earlier.manifest, config.freeze)
        if problem := _misfit(published, heir, config.embed_size):
            raise UserError("freeze", f"{published.place} {problem[0]}", problem[1])
        filling.take(published)
    filling.start_new_nodes()

    types = {}
    for of_type in summary.types:
        kept = int(filling.kept[of_type.first : of_type.rows.stop].sum())
        dropped = found.pop(of_type.name, kept) - kept
        table = heir.published_table(of_type.name)
        types[str(of_type.name)] = NodeChanges(kept, of_type.count - kept, dropped, table)
    if untyped := found.pop(None, 0):
        found[NodeType("unknown type")] = untyped - int(filling.kept.sum())
    types |= {str(name): NodeChanges(0, 0, count, "") for name, count in found.items() if count}
    counts = "; ".join(
        f"{name}: {one.kept:,} kept, {one.new:,} new, {one.dropped:,} dropped"
        for name, one in types.items()
    )
    return replace(
        heir.shortened(lease, _share(earlier, filling.kept, summary.edges), earlier.manifest),
        notice=f"Warm start from {earlier.place}. {counts}.",
        warm_start=WarmStart(str(earlier.place), types),
    )


def _misfit(
    earlier: WarmStartSource, heir: WarmStartPolicy, columns: int
) -> tuple[str, str] | None:
    """A cause and a remedy."""
    widths = {earlier.columns.get(name) for name in heir.tables}
    width = earlier.columns.get(PUBLISHED) or (None if None in widths else widths.pop())
    if width is None:
        return "is a checkpoint of another kind of model", "Name that job's embeddings instead."
    if width != columns:
        cause = f"has vectors of {width} values, and embed_size is {columns}"
        return cause, f"Set `embed_size: {width}`, or start cold."
    return None


def _cold_or_error(
    bench: WorkerContext, cold: PhaseResult, earlier: WarmStartSource, cause: str, remedy: str
) -> PhaseResult:
    """A changed config must not stop a nightly job for good, unless its vectors were to stay."""
    if bench.config.warm_start_from != LATEST or bench.config.freeze:
        raise UserError("warm_start_from", f"{earlier.place} {cause}", remedy)
    return replace(cold, notice=f"Starting cold, because {earlier.place} {cause}.")


def _share(earlier: WarmStartSource, kept: NDArray[np.bool_], edges: int) -> float:
    change = 1 - float(kept.mean())
    if earlier.manifest is None:
        return min(1.0, _MIN_SHARE_FROM_EMBEDDINGS + _SHARE_PER_CHANGE * change)
    change = max(change, 1 - earlier.manifest.job.graph.edges / edges)
    return min(1.0, _MIN_SHARE + _SHARE_PER_CHANGE * change)


class _TableInitializer:
    def __init__(
        self, bench: WorkerContext, heir: WarmStartPolicy, numbering: Numbering, lease: pb.Lease
    ) -> None:
        self._bench, self._heir, self._numbering, self._lease = bench, heir, numbering, lease
        self._summary = bench.graph.summary
        self.kept = np.zeros(self._summary.nodes, bool)

    def take(self, earlier: WarmStartSource) -> dict[NodeType | None, int]:
        """Returns its count of nodes of each type. It is read twice, to hold only its ids."""
        pieces: dict[NodeType | None, list[Ids]] = {}
        for piece in earlier.pieces():
            pieces.setdefault(piece.node_type, []).append(piece.ids)
        rows = {name: self._match(name, Ids.join(ids), earlier) for name, ids in pieces.items()}
        taken = dict.fromkeys(rows, 0)
        del pieces
        for piece in earlier.pieces():
            begin = taken[piece.node_type]
            taken[piece.node_type] = end = begin + len(piece.ids)
            self._take_piece(piece, rows[piece.node_type][begin:end])
        return taken

    def start_new_nodes(self) -> None:
        """Each takes the mean of its neighbours. A later round reaches those with only new ones."""
        known = self.kept.copy()
        for _ in range(_ROUNDS):
            new = np.flatnonzero(~known).astype(np.uint32)
            for span in chunks(0, len(new), _NODES_AT_ONCE):
                nodes = new[span.start : span.stop]
                neighbours = np.concatenate(list(self._neighbours(nodes)), axis=1)
                usable = neighbours != _native.NO_ROW
                usable[usable] = known[neighbours[usable]]
                counts = usable.sum(axis=1)
                nodes, counts = nodes[counts > 0], counts[counts > 0]
                for table in self._heir.tables if len(nodes) else ():
                    values = self._gather(table, neighbours[usable])
                    sums = np.add.reduceat(values, np.cumsum(counts) - counts)
                    self._assign(table, nodes, sums / counts[:, None].astype(np.float32))
                known[nodes] = True

    def _match(self, node_type: NodeType | None, ids: Ids, earlier: WarmStartSource) -> RowArray:
        rows = np.full(len(ids), _native.NO_ROW, np.uint32)
        for of_type in self._numbering.types if node_type else self._summary.types:
            if node_type in (None, of_type.name):
                places = Ids.join(list(self._numbering.ids(of_type.rows))).positions_of(ids)
                found = places != _native.NO_ROW
                if (twice := np.flatnonzero(found & (rows != _native.NO_ROW))).size:
                    shown = excerpt(next(iter(ids.take(twice[:1]))))
                    cause = f"it names no types, and {shown} is an id of several in this graph"
                    raise UserError(earlier.place, cause, "Use embeddings that Shardwalk wrote.")
                rows[found] = places[found] + np.uint32(of_type.first)
        return rows

    def _take_piece(self, piece: SourceChunk, all_rows: RowArray) -> None:
        origin_columns = warm_tables(self._bench.config)[-1].columns
        for of_type in self._numbering.types:
            if not (wanted := _within(all_rows, of_type)).any():
                continue
            rows = all_rows[wanted]
            earlier = {name: values[wanted] for name, values in piece.tables.items()}
            tables = self._heir.inherit(of_type.name, rows, earlier)
            tables[ORIGIN] = tables[self._heir.published_table(of_type.name)][:, :origin_columns]
            tables[KEPT] = np.ones((len(rows), 1), np.float32)
            for name, values in tables.items():
                self._assign(name, rows, values)
            self.kept[rows[rows < len(self.kept)]] = True

    def _neighbours(self, nodes: RowArray) -> Iterator[RowArray]:
        """For each direction, a row of neighbours or NO_ROW for each node."""
        quantiles = (np.arange(_NEIGHBOURS) + 0.5) / _NEIGHBOURS
        for counted in self._summary.directions:
            drawn = np.full((len(nodes), _NEIGHBOURS), _native.NO_ROW, np.uint32)
            asked = _within(nodes, self._summary.type(counted.relation.source))
            drawn[asked] = self._bench.graph.neighbours_at(
                counted.relation,
                np.repeat(nodes[asked], _NEIGHBOURS),
                np.tile(quantiles, int(asked.sum())),
            ).reshape(-1, _NEIGHBOURS)
            yield drawn

    def _gather(self, table: str, rows: RowArray) -> Floats:
        distinct, places = np.unique(rows, return_inverse=True)
        values = np.empty((len(distinct), self._bench.config.embed_size), np.float32)
        self._bench.parameters.gather(table, self._lease, self._numbering.count, distinct, values)
        return values[places]

    def _assign(self, table: str, rows: RowArray, values: Floats) -> None:
        self._bench.parameters.assign(table, self._lease, self._numbering.count, rows, values)


def _within(rows: RowArray, of_type: TypeRows) -> NDArray[np.bool_]:
    return (rows >= of_type.first) & (rows < of_type.rows.stop)
