"""The edges that a ranking model reads: a whole graph's, or those of a validation sample."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.csr import Csr, grouped, merged, sliced, transposed
from shardwalk.graph.client import GraphClient
from shardwalk.graph.store import Store
from shardwalk.serving.fold_in import Weighting, WeightingKind

Windows = tuple[RowArray, RowArray]
"""For each row, the first column to keep and how many. After the last column comes the first."""

_SAMPLE_ENTRIES = 1 << 16
# No weight counts for more than a few times this quantile, so that a wild one can do no harm.
_CAP_QUANTILE, _CAP_FACTOR = 0.99, 3
_MIN_MOVED = 0.03


@dataclass(frozen=True)
class Edges:
    """Sorted lists with raw weights and repeats. Nodes are numbered within their types.

    The reverse of each direction is there too, and holds the same edges.
    """

    counts: Mapping[NodeType, int]
    sizes: Mapping[Relation, int]
    """The edges of each direction."""
    declared: Collection[Relation]
    read: Callable[[Relation, range], Csr]
    """Returns some sources' lists, with their times if the direction has any."""
    store: Store | None = None
    """The same edges, if they are packed in this process."""

    @staticmethod
    def of(graph: GraphClient) -> "Edges":
        """The graph must have been loaded with symmetry."""

        def read(direction: Relation, rows: range) -> Csr:
            return Csr.join([piece for _, piece in graph.list_pieces(direction, rows, times=True)])

        summary = graph.summary
        counts = {one.name: one.count for one in summary.types}
        sizes = {one.relation: one.edges for one in summary.directions if one.edges}
        return Edges(counts, sizes, {one.relation for one in summary.relations}, read, graph.store)

    @staticmethod
    def held(
        counts: Mapping[NodeType, int],
        lists: Mapping[Relation, Csr],
        declared: Collection[Relation],
    ) -> "Edges":
        """Take one direction of each relation. Within one type, a pair is listed only once."""
        both: dict[Relation, Csr] = {}
        for relation, ours in lists.items():
            if relation == relation.reversed:
                rows, indices = np.r_[ours.indices, ours.rows], np.r_[ours.rows, ours.indices]
                weights = None if ours.weights is None else np.tile(ours.weights, 2)
                # Each source is below its destination, so the reversed edges sort first.
                both[relation] = grouped(rows, indices, weights, len(ours))
            else:
                both[relation] = ours
                both[relation.reversed] = transposed(ours, counts[relation.destination])
        sizes = {direction: len(one.indices) for direction, one in both.items() if len(one.indices)}
        return Edges(counts, sizes, declared, lambda direction, rows: sliced(both[direction], rows))

    def pairs(
        self,
        direction: Relation,
        rows: range,
        weights: bool,
        times: bool,
        windows: Windows | None = None,
    ) -> Csr:
        """Return lists with an entry for each pair, and if asked its total weight and last time."""
        if (store := self.store) is None:
            lists = self.read(direction, rows)
            return merged_within(lists, self.counts[direction.destination], weights, times, windows)
        number = store.summary.direction_number(direction)
        ages = (
            store.lists[number].times if times and store.summary.directions[number].timed else None
        )
        offsets, indices, totals, latest = _native.merge_packed_lists(
            store.shard, number, rows.start, rows.stop, weights, ages, windows
        )
        return Csr(offsets, indices, totals if weights else None, None if ages is None else latest)

    def sample(self, direction: Relation) -> Csr:
        """Return the first sources' merged lists. Rows are in random order, so they are typical."""
        sources = self.counts[direction.source]
        wanted = math.ceil(sources * _SAMPLE_ENTRIES / self.sizes[direction])
        while not len((lists := self.read(direction, range(min(wanted, sources)))).indices):
            wanted *= 4
        return merged(lists)

    def weighting(self, relation: Relation, kind: WeightingKind) -> Weighting:
        """Fit a kind of weighting to a relation, alike for both its directions."""
        weights = None if kind == "none" else self.sample(min(relation, relation.reversed)).weights
        if weights is None:
            return Weighting(kind, cap=_CAP_FACTOR)
        median, high = np.quantile(weights, [0.5, _CAP_QUANTILE]).clip(min=1e-30).tolist()
        return Weighting(kind, median, _CAP_FACTOR * high)

    def is_weighted(self, direction: Relation) -> bool:
        """Tell whether weights or repeats move enough of the weight to be worth trials."""
        weights = self.weighting(direction, "raw").apply(self.sample(direction)).weights
        if weights is None:
            return False
        return bool(np.abs(weights - np.median(weights)).sum() > _MIN_MOVED * weights.sum())


def merged_within(
    lists: Csr, columns: int, weights: bool, times: bool, windows: Windows | None
) -> Csr:
    """Do as `Edges.pairs`, for lists that are not packed."""
    ages = lists.times if times else None
    offsets, indices, totals, latest = _native.merge_plain_lists(
        lists.offsets, lists.indices, lists.weights, columns, weights, ages, windows
    )
    return Csr(offsets, indices, totals if weights else None, None if ages is None else latest)
