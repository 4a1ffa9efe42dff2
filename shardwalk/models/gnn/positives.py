"""Makes batches of training pairs, from edges or from walks, and draws their negatives."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.settings import Config
from shardwalk.formats.summary import TypeRows
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.hyperparams import GROUP_PAIRS
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.models.seeds import derive_seed
from shardwalk.models.walks import WalkConfig, WalkStyle, pairs_of
from shardwalk.parallel import as_slice, even_split

Pairs = tuple[TypeRows, RowArray, RowArray, int | None]
"""The targets' type, the sources, the targets, and for edges their relation's number."""


@dataclass(frozen=True)
class PairBatch:
    """Groups of pairs, end to end. Each lists its sources, its targets and then its negatives."""

    nodes: RowArray
    group_pairs: list[int]
    negatives: int
    relations: list[int] | None = None
    """The number of each group's relation, if the pairs are edges."""

    def part(self, number: int, parts: int) -> "PairBatch":
        """Return one of `parts` nearly equal runs of the groups."""
        groups = even_split(len(self.group_pairs), number, parts)
        begin, end = (
            2 * sum(self.group_pairs[:at]) + at * self.negatives
            for at in (groups.start, groups.stop)
        )
        own = as_slice(groups)
        return PairBatch(
            self.nodes[begin:end],
            self.group_pairs[own],
            self.negatives,
            self.relations and self.relations[own],
        )

    @property
    def pairs(self) -> int:
        return sum(self.group_pairs)

    def groups(self) -> Iterator[tuple[slice, slice, slice]]:
        """Yield where each group's sources, targets and negatives stand in `nodes`."""
        at = 0
        for pairs in self.group_pairs:
            end = at + 2 * pairs + self.negatives
            yield (
                slice(at, at + pairs),
                slice(at + pairs, at + 2 * pairs),
                slice(at + 2 * pairs, end),
            )
            at = end


def uniform_rows(of_type: TypeRows, count: int, rng: np.random.Generator) -> RowArray:
    """Draw rows uniformly. None comes twice before all have come once, which lowers the noise."""
    order = rng.choice(of_type.count, min(count, of_type.count), replace=False)
    # A small type comes round several times, each time from a new place in the order.
    turns = np.arange(count)
    shifts = rng.integers(of_type.count, size=count // of_type.count + 1)
    places = (turns + shifts[turns // of_type.count]) % max(1, len(order))
    return (of_type.first + order[places]).astype(np.uint32)


class _EdgeOrder:
    """Goes through a relation's edges in a scattered order, each as often as its weight asks.

    Independent draws would miss a third of the edges in each pass.
    """

    def __init__(self, degrees: Floats, edges: int, seed: int) -> None:
        self._ends, self._edges, self._seed = np.cumsum(degrees, dtype=np.float64), edges, seed
        self._degrees = degrees

    def at(self, numbers: range, rng: np.random.Generator) -> tuple[RowArray, NDArray[np.float64]]:
        """Return each edge's source, within its type, and its quantile in that source's list."""
        slots, begin = [np.empty(0, np.int64)], numbers.start
        while begin < numbers.stop:
            turn, first = divmod(begin, self._edges)
            count = min(numbers.stop - begin, self._edges - first)
            key = derive_seed(self._seed, turn)
            stride = next(
                step
                for step in itertools.count(self._edges // 4 + key % (self._edges // 8 + 1))
                if math.gcd(step, self._edges) == 1
            )
            slots.append(
                ((key + first * stride) % self._edges + np.arange(count) * stride) % self._edges
            )
            begin += count
        places = np.concatenate(slots) + rng.random(len(numbers))
        places *= self._ends[-1] / self._edges
        sources = np.searchsorted(self._ends, places, "right").clip(max=len(self._ends) - 1)
        degrees = np.maximum(self._degrees[sources], np.finfo(np.float32).tiny)
        return sources.astype(np.uint32), 1 - (self._ends[sources] - places) / degrees


class Positives:
    """The job's pairs: edges, or with `walks` the pairs of such walks.

    Each relation gets a share of the edges by the square root of its edge count.
    """

    def __init__(
        self,
        config: Config,
        graph: GraphClient,
        normalisation: Normalisation,
        negatives: int,
        walks: WalkStyle | None = None,
    ) -> None:
        self._graph, self._negatives = graph, negatives
        self._walks = WalkConfig.of(config, graph.summary, walks) if walks else None
        self._relations = [counted.relation for counted in graph.summary.relations]
        shares = np.sqrt([counted.edges for counted in graph.summary.relations])
        self._shares = shares / shares.sum()
        self._orders = [
            _EdgeOrder(normalisation.capped_degrees[counted.relation], counted.edges, config.seed)
            for counted in graph.summary.relations
        ]

    def batch(
        self, numbers: range, split: ValidationSplit | None, rng: np.random.Generator
    ) -> PairBatch:
        """Return the job's pairs with these numbers, without those that the split holds out."""
        draw = self._from_walks if self._walks else self._from_edges
        pieces, sizes, relations = [np.empty(0, np.uint32)], [], []
        for of_type, sources, targets, relation in draw(numbers, split, rng):
            starts = range(0, len(sources), GROUP_PAIRS)
            negatives = uniform_rows(of_type, len(starts) * self._negatives, rng)
            for at, shared in zip(starts, negatives.reshape(-1, self._negatives), strict=True):
                pieces += [sources[at : at + GROUP_PAIRS], targets[at : at + GROUP_PAIRS], shared]
                sizes.append(len(pieces[-2]))
                relations += [] if relation is None else [relation]
        return PairBatch(np.concatenate(pieces), sizes, self._negatives, relations or None)

    def _from_edges(
        self, numbers: range, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Iterator[Pairs]:
        summary = self._graph.summary
        for number, relation in enumerate(self._relations):
            order, part = self._orders[number], self._shares[number]
            sources, quantiles = order.at(
                range(int(numbers.start * part), int(numbers.stop * part)), rng
            )
            sources += summary.type(relation.source).first
            targets = self._graph.neighbours_at(relation, sources, quantiles)
            kept = targets != _native.NO_ROW
            if split:
                kept &= ~split.is_held(relation, sources, targets)
            yield summary.type(relation.destination), sources[kept], targets[kept], number

    def _from_walks(
        self, numbers: range, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Iterator[Pairs]:
        assert self._walks is not None
        pairs = len(numbers)
        summary, plan, window = self._graph.summary, self._walks.plan, self._walks.window
        first, key = (int(value) for value in rng.integers(1 << 48, size=2))
        # A few pairs from each of many walks make a better batch than all the pairs of a few.
        walks = self._graph.walks(plan, range(first, first + 1 + pairs // plan.length))
        sources, targets = pairs_of(walks, summary.nodes, window, key)
        picked = rng.permutation(len(sources))[:pairs]
        sources, targets = sources[picked], targets[picked]
        kept = np.ones(len(sources), bool)
        for direction in summary.directions if split else []:
            assert split is not None
            of_types = _within(sources, summary.type(direction.relation.source))
            of_types &= _within(targets, summary.type(direction.relation.destination))
            kept &= ~(of_types & split.is_held(direction.relation, sources, targets))
        for of_type in summary.types:
            wanted = kept & _within(targets, of_type)
            yield of_type, sources[wanted], targets[wanted], None


def _within(nodes: RowArray, of_type: TypeRows) -> NDArray[np.bool_]:
    return (nodes >= of_type.first) & (nodes < of_type.rows.stop)
