"""Fills a new job's tables from an earlier job's, matching the nodes by type and id."""

from dataclasses import dataclass, replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import LATEST, Config
from shardwalk.errors import UserError, excerpt
from shardwalk.formats.job import NodeChanges, WarmStart
from shardwalk.ids import Ids
from shardwalk.models.base import Trainer
from shardwalk.models.fold_in import neighbour_means
from shardwalk.models.numbering import SLOTS, WEIGHTS
from shardwalk.models.stored_ids import StoredIdMatcher
from shardwalk.models.warm_start import KEPT, ORIGIN, PUBLISHED, WarmStartPolicy, warm_tables
from shardwalk.models.work import PhaseResult, Tables, Work
from shardwalk.parallel import chunks
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.training.warm.source import SourceChunk, WarmStartSource, find_earlier, published_by

# A warm job's least share of a cold one's length, and how fast that grows with the graph's change.
_MIN_SHARE, _SHARE_PER_CHANGE = 0.12, 1.5
# Embeddings are only part of what a model had learnt, so a start from them trains longer.
_MIN_SHARE_FROM_EMBEDDINGS = 0.35
_NEIGHBOURS, _NODES_AT_ONCE, _ROUNDS = 16, 1 << 13, 2


def start_warm(
    trainer: Trainer, work: Work, tables: Tables, checkpoints: CheckpointClient, cold: PhaseResult
) -> tuple[PhaseResult, WarmStart | None]:
    """Copy the earlier vectors into the tables, and shorten the job.

    `cold` is what `Trainer.initialise` returned. It stands if the job has to start cold.
    """
    config, policy = trainer.context.config, trainer.warm_start
    earlier = find_earlier(config, checkpoints)
    if earlier is None:
        notice = "Starting cold, because this task has no finished job yet."
        return replace(cold, notice=notice), None
    if problem := _mismatch(earlier, policy, config.embed_size):
        return _cold_or_error(config, cold, earlier, *problem), None

    initializer = _TableInitializer(trainer, tables)
    earlier_counts = initializer.copy_from(earlier)
    if not initializer.kept.any():
        remedy = "Check that its types and ids are spelt as in the edge files."
        return _cold_or_error(config, cold, earlier, "has none of this graph's nodes", remedy), None
    if config.freeze and policy.propagates and earlier.manifest:
        # A frozen node's row is its vector, which here is not the checkpoint's row.
        published = published_by(config, earlier.manifest, config.freeze)
        if problem := _mismatch(published, policy, config.embed_size):
            raise UserError("freeze", f"{published.place} {problem[0]}", problem[1])
        initializer.copy_from(published)
    initializer.start_new_nodes()

    changes = initializer.changes(earlier_counts)
    counts = "; ".join(
        f"{name}: {one.kept:,} kept, {one.new:,} new, {one.dropped:,} dropped"
        for name, one in changes.items()
    )
    share = _training_share(earlier, initializer.kept, trainer.context.graph.summary.edges)
    warm = replace(cold, notice=f"Warm start from {earlier.place}. {counts}.")
    shortened = policy.shorten_schedule(warm.applied_to(work), share, earlier.manifest)
    return warm.then(shortened), WarmStart(str(earlier.place), changes, initializer.salt)


def _mismatch(
    earlier: WarmStartSource, policy: WarmStartPolicy, columns: int
) -> tuple[str, str] | None:
    """Return a cause and a remedy, if the earlier job's tables do not fit this model's."""
    widths = {earlier.columns.get(name) for name in policy.tables}
    width = earlier.columns.get(PUBLISHED) or (None if None in widths else widths.pop())
    if width is None:
        return "is a checkpoint of another kind of model", "Name that job's embeddings instead."
    if width != columns:
        cause = f"has vectors of {width} values, and embed_size is {columns}"
        return cause, f"Set `embed_size: {width}`, or start cold."
    return None


def _cold_or_error(
    config: Config, cold: PhaseResult, earlier: WarmStartSource, cause: str, remedy: str
) -> PhaseResult:
    """Start a nightly job cold after its config has changed, unless its vectors were to stay."""
    if config.warm_start_from != LATEST or config.freeze:
        raise UserError("warm_start_from", f"{earlier.place} {cause}", remedy)
    return replace(cold, notice=f"Starting cold, because {earlier.place} {cause}.")


def _training_share(earlier: WarmStartSource, kept: NDArray[np.bool_], edges: int) -> float:
    """Return the share of a cold start's training that the job needs, from how much is new."""
    change = 1 - float(kept.mean())
    if earlier.manifest is None:
        return min(1.0, _MIN_SHARE_FROM_EMBEDDINGS + _SHARE_PER_CHANGE * change)
    change = max(change, 1 - earlier.manifest.job.graph.edges / edges)
    return min(1.0, _MIN_SHARE + _SHARE_PER_CHANGE * change)


class _TableInitializer:
    """Writes the tables' first values. `kept` flags the nodes that the earlier job had."""

    def __init__(self, trainer: Trainer, tables: Tables) -> None:
        self._config, self._graph = trainer.context.config, trainer.context.graph
        self._policy, self._numbering, self._tables = trainer.warm_start, trainer.numbering, tables
        self.kept = np.zeros(self._graph.summary.nodes, bool)
        self.salt = 0

    def copy_from(self, earlier: WarmStartSource) -> dict[NodeType | None, int]:
        """Copy the rows of the ids that both jobs have, and count the source's ids of each type.

        The source is read twice, so that only its ids are ever held whole.
        """
        ids: dict[NodeType | None, list[Ids]] = {}
        for chunk in earlier.pieces():
            ids.setdefault(chunk.node_type, []).append(chunk.ids)
        rows = {name: self._match(name, Ids.join(some), earlier) for name, some in ids.items()}
        counts = dict.fromkeys(rows, 0)
        del ids
        for chunk in earlier.pieces():
            begin = counts[chunk.node_type]
            counts[chunk.node_type] = end = begin + len(chunk.ids)
            self._copy_chunk(chunk, rows[chunk.node_type][begin:end])
        return counts

    def start_new_nodes(self) -> None:
        """Give new nodes their neighbours' mean. A later round reaches those with only new ones."""
        names, is_new = self._policy.tables, ~self.kept
        lookup = _SideBySide(
            self._tables, names, (len(is_new), len(names) * self._config.embed_size)
        )
        for of_type in self._graph.summary.types * _ROUNDS:
            new = of_type.first + np.flatnonzero(is_new[of_type.first : of_type.rows.stop])
            for span in chunks(0, len(new), _NODES_AT_ONCE):
                nodes = new[span.start : span.stop].astype(np.uint32)
                means, counts = neighbour_means(
                    self._graph, lookup, is_new, of_type.name, nodes, draws=_NEIGHBOURS
                )
                for name, values in zip(names, np.hsplit(means, len(names)), strict=True):
                    self._tables.write(name, nodes[counts > 0], values[counts > 0])
                is_new[nodes[counts > 0]] = False

    def changes(self, earlier_counts: dict[NodeType | None, int]) -> dict[str, NodeChanges]:
        """Count each type's kept, new and dropped nodes."""
        left = {name: n for name, n in earlier_counts.items() if name not in (SLOTS, WEIGHTS)}
        changes = {}
        for of_type in self._graph.summary.types:
            kept = int(self.kept[of_type.first : of_type.rows.stop].sum())
            dropped = left.pop(of_type.name, kept) - kept
            table = self._policy.published_table(of_type.name)
            changes[str(of_type.name)] = NodeChanges(kept, of_type.count - kept, dropped, table)
        if untyped := left.pop(None, 0):
            left[NodeType("unknown type")] = untyped - int(self.kept.sum())
        return changes | {str(name): NodeChanges(0, 0, n, "") for name, n in left.items() if n}

    def _match(self, node_type: NodeType | None, ids: Ids, earlier: WarmStartSource) -> RowArray:
        """Return each id's row in this job, or NO_ROW. An id with no type may be of any."""
        rows = np.full(len(ids), NO_ROW, np.uint32)
        for of_type in self._numbering.types if node_type else self._graph.summary.types:
            if node_type in (None, of_type.name):
                own = Ids.join(list(self._numbering.ids(of_type.rows)))
                places = StoredIdMatcher(own).positions_of(ids)
                found = places != NO_ROW
                if (twice := np.flatnonzero(found & (rows != NO_ROW))).size:
                    shown = excerpt(next(iter(ids.take(twice[:1]))))
                    cause = f"it names no types, and {shown} is an id of several in this graph"
                    raise UserError(earlier.place, cause, "Use embeddings that Shardwalk wrote.")
                rows[found] = places[found] + np.uint32(of_type.first)
        return rows

    def _copy_chunk(self, chunk: SourceChunk, all_rows: RowArray) -> None:
        origin_columns = warm_tables(self._config)[-1].columns
        for of_type in self._numbering.types:
            wanted = (all_rows >= of_type.first) & (all_rows < of_type.rows.stop)
            if not wanted.any():
                continue
            rows = all_rows[wanted]
            earlier = {name: values[wanted] for name, values in chunk.tables.items()}
            tables = self._policy.init_from(of_type.name, rows, earlier)
            origin = tables[self._policy.published_table(of_type.name)][:, :origin_columns]
            self.salt = self.salt or xxhash.xxh32_intdigest(origin.tobytes())
            if self._policy.shrinkage and of_type.name not in self._config.freeze:
                scale = np.float32(1 - self._policy.shrinkage)
                tables = {name: values * scale for name, values in tables.items()}
            tables |= {ORIGIN: origin, KEPT: np.ones((len(rows), 1), np.float32)}
            for name, values in tables.items():
                self._tables.write(name, rows, values)
            self.kept[rows[rows < len(self.kept)]] = True


@dataclass(frozen=True)
class _SideBySide:
    """Looks rows up in several tables at once, as if those were one wide array."""

    tables: Tables
    names: tuple[str, ...]
    shape: tuple[int, ...]

    def __getitem__(self, rows: RowArray) -> Floats:
        distinct, places = np.unique(rows, return_inverse=True)
        values = np.hstack([self.tables.read(name, distinct) for name in self.names])
        return values[places.reshape(rows.shape)]
