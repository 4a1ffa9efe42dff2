"""Estimates a graph's size by reading the start of each input."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.config.graph import GraphOptions
from shardwalk.config.schema import NodeType, Relation
from shardwalk.data.sources import EdgeSource, Inputs
from shardwalk.errors import UserError
from shardwalk.machine import allowed_memory, memory_status
from shardwalk.parallel import Pool
from shardwalk.sizing.graph_size import DegreeSkew, FeatureSize, GraphSize, RelationSize

THOROUGH_EDGES = 30_000_000
# An id in the sample takes up to 150 bytes, and the sample may use a third of the free memory.
_MEMORY_PER_ID = 450
_COUNT_EVERY = 1 << 20
_MAX_FEATURES = 5_000_000

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class SizeSample:
    """An estimated size, and the number of edges that it rests on."""

    size: GraphSize
    edges_read: int


@dataclass
class _EndCounts:
    """How often each node, by arrival number, appeared at one end of a relation."""

    lines: Counts = field(default_factory=lambda: np.zeros(0, np.int64))
    runs: Counts = field(default_factory=lambda: np.zeros(0, np.int64))
    """Like `lines`, but adjacent repeats count once. Otherwise a file that is sorted by this end
    would have no rare nodes, and would seem to have no unseen ones."""
    pending: list[RowArray] = field(default_factory=list)

    def count(self) -> None:
        if self.pending:
            numbers, self.pending = np.concatenate(self.pending), []
            firsts = np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])
            self.lines, self.runs = _add_counts(self.lines, numbers), _add_counts(self.runs, firsts)

    @property
    def seen(self) -> int:
        return int(np.count_nonzero(self.lines))

    def nodes(self, share: float) -> float:
        """Estimates the distinct nodes by Chao's method, with Chiu's correction for skew."""
        once, twice, thrice, four = (int(np.count_nonzero(self.runs == n)) for n in (1, 2, 3, 4))
        if share >= 1 or not once:
            return self.seen
        unseen = once * once / (2 * twice + 1)
        unseen += thrice / (4 * four + 4) * max(0, once - twice * thrice / (2 * four + 2))
        return self.seen - unseen * math.expm1(-once * (1 / share - 1) / unseen)

    def degrees(self, share: float, type_nodes: int) -> DegreeSkew:
        counts, lines = self.lines[self.lines > 0], int(self.lines.sum())
        nodes = self.nodes(share)
        grouped = 2 * self.runs.sum() < lines
        # A small count in a sample is mostly chance, so it is shrunk towards the mean.
        prior = 0.0 if grouped else 1 - share
        relative = (counts + prior) / (lines / (self.seen if grouped else nodes) + prior)
        skew = math.exp(np.average(np.log(relative), weights=counts)) * type_nodes / nodes
        return DegreeSkew(max(1.0, skew), int(counts.max()) / lines * (share if grouped else 1))


@dataclass(frozen=True)
class _Sample:
    """What was read of one relation, and the share of its input that this is."""

    share: float
    edges: int
    has_weights: bool
    ends: tuple[_EndCounts, _EndCounts]


def survey(inputs: Inputs, symmetry: bool, pool: Pool, most_edges: int | None = None) -> SizeSample:
    """Estimates the size from about `most_edges` edges. The counts of a smaller input are exact."""
    most_edges = most_edges or THOROUGH_EDGES
    names = sorted({end for r in inputs.edges for end in (r.source, r.destination)})
    tables = {name: _native.IdTable() for name in names}
    total = max(1, sum(source.size for source in inputs.edges.values()))
    max_ids = (allowed_memory() - memory_status("RssAnon")) // _MEMORY_PER_ID
    samples: dict[Relation, _Sample] = {}
    for relation, source in sorted(inputs.edges.items()):
        part = source.size / total
        pair = (tables[relation.source], tables[relation.destination])
        samples[relation] = _sample(source, pair, pool, most_edges * part, max_ids * part)
        if not samples[relation].edges:
            raise no_edges(source, relation)

    ends_of: dict[NodeType, list[tuple[_EndCounts, float]]] = {name: [] for name in names}
    for relation, sample in samples.items():
        ends_of[relation.source].append((sample.ends[0], sample.share))
        ends_of[relation.destination].append((sample.ends[1], sample.share))

    def nodes_of(name: NodeType) -> int:
        ends = ends_of[name]
        elsewhere = len(tables[name]) - max(end.seen for end, _ in ends)
        return round(max(end.nodes(share) for end, share in ends)) + elsewhere

    types = {name: nodes_of(name) for name in names}
    relations = {
        relation: RelationSize(
            round(sample.edges / sample.share),
            sample.has_weights,
            (
                sample.ends[0].degrees(sample.share, types[relation.source]),
                sample.ends[1].degrees(sample.share, types[relation.destination]),
            ),
            inputs.edges[relation].timed,
        )
        for relation, sample in samples.items()
    }
    size = GraphSize(types, relations, symmetry, *id_lengths(tables, types))
    return SizeSample(size, sum(sample.edges for sample in samples.values()))


def survey_features(sources: Collection[EdgeSource], options: GraphOptions) -> FeatureSize:
    """Estimates the size of the node features from the start of each node file."""
    vocabulary, seen = _native.IdTable(), _EndCounts()
    entries = dense_values = 0.0
    for source in sources:
        size = slots = numbers = 0
        for batch_size, make in source.batches():
            _, values, _, dense, _, _ = make().features(
                options.slots, options.dense_features, vocabulary
            )
            size, slots, numbers = size + batch_size, slots + len(values), numbers + len(dense)
            seen.pending.append(values)
            if size and slots + numbers > _MAX_FEATURES:
                slots, numbers = slots * source.size // size, numbers * source.size // size
                break
        entries, dense_values = entries + slots, dense_values + numbers
    seen.count()
    distinct = seen.nodes(int(seen.lines.sum()) / max(1, entries))
    return FeatureSize(round(entries), round(distinct), round(dense_values))


def id_lengths(
    tables: dict[NodeType, _native.IdTable], types: dict[NodeType, int]
) -> tuple[float, float]:
    """Returns the ids' mean length, and the share that are not integers, at these node counts."""
    weights = {name: types[name] / max(1, len(table)) for name, table in tables.items()}
    nodes = max(1, sum(types.values()))
    return (
        sum(table.id_bytes * weights[name] for name, table in tables.items()) / nodes,
        sum(table.text_ids * weights[name] for name, table in tables.items()) / nodes,
    )


def no_edges(source: object, relation: Relation) -> UserError:
    remedy = f"Check the job that writes it, or take {relation} out of etype2files."
    return UserError(source, "there is no edge here", remedy)


def _sample(
    source: EdgeSource,
    tables: tuple[_native.IdTable, _native.IdTable],
    pool: Pool,
    most_edges: float,
    max_ids: float,
) -> _Sample:
    ends, ids_before = (_EndCounts(), _EndCounts()), sum(map(len, tables))
    edges = size = counted = 0
    whole, has_weights = True, False

    def batches() -> Iterator[tuple[int, Callable[[], _native.EdgeBatch]]]:
        nonlocal whole
        for pending in source.batches():
            if edges and size and (edges > most_edges or new_ids() > max_ids):
                whole = False
                return
            yield pending

    def new_ids() -> int:
        return sum(map(len, tables)) - ids_before

    def number(pending: tuple[int, Callable[[], _native.EdgeBatch]]) -> tuple[int, list[RowArray]]:
        nonlocal has_weights
        batch = pending[1]()
        if _native.has_weights(batch):
            has_weights = True
        return pending[0], [table.add_end(batch, end) for end, table in enumerate(tables)]

    for batch_size, numbers in pool.stream(number, batches()):
        size, edges = size + batch_size, edges + len(numbers[0])
        for end, of_end in zip(ends, numbers, strict=True):
            end.pending.append(of_end)
        if edges - counted > max(_COUNT_EVERY, new_ids() // 4):
            counted = edges
            pool.each(_EndCounts.count, ends)
    pool.each(_EndCounts.count, ends)
    return _Sample(1.0 if whole else min(1.0, size / source.size), edges, has_weights, ends)


def _add_counts(counts: Counts, numbers: RowArray) -> Counts:
    more = np.bincount(numbers, minlength=len(counts))
    more[: len(counts)] += counts
    return more
