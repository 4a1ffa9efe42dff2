"""Batches of training pairs, from edges or from walks, with their negatives."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graph_server.client import Graph
from shardwalk_core import _native
from shardwalk_core.arrays import RowArray
from shardwalk_core.settings import Config
from shardwalk_core.summary import TypeRows
from trainer.gradient.normalisation import Normalisation
from trainer.gradient.split import Split
from trainer.walks import Walking

# A job's items are groups of this many pairs, which share their negatives.
GROUP_PAIRS = 512
# Recall is averaged over sources, so busy ones get a little less than their share of the pairs.
SOURCE_POWER = 0.75

Pairs = tuple[TypeRows, RowArray, RowArray]


@dataclass(frozen=True)
class Batch:
    """Groups end to end. Each is its sources, then its targets, then its negatives."""

    nodes: RowArray
    group_pairs: list[int]
    negatives: int

    @property
    def pairs(self) -> int:
        return sum(self.group_pairs)

    def groups(self) -> Iterator[tuple[slice, slice, slice]]:
        at = 0
        for pairs in self.group_pairs:
            end = at + 2 * pairs + self.negatives
            yield (
                slice(at, at + pairs),
                slice(at + pairs, at + 2 * pairs),
                slice(at + 2 * pairs, end),
            )
            at = end


def tickets(chance: np.random.Generator, count: int) -> RowArray:
    return chance.integers(1 << 32, size=count, dtype=np.uint32)


class Positives:
    def __init__(
        self, config: Config, graph: Graph, normalisation: Normalisation, negatives: int
    ) -> None:
        self._graph, self._negatives = graph, negatives
        self._walking = Walking.of(config, graph.summary) if config.positives == "walks" else None
        self._relations = [counted.relation for counted in graph.summary.relations]
        shares = np.sqrt([counted.edges for counted in graph.summary.relations])
        self._shares = shares / shares.sum()
        strengths = [normalisation.strengths[relation] for relation in self._relations]
        self._samplers = [
            _native.NegativeSampler(weights ** np.float32(SOURCE_POWER), [0, len(weights)])
            for weights in strengths
        ]

    def batch(self, pairs: int, split: Split | None, chance: np.random.Generator) -> Batch:
        """About that many pairs, none of them held out by the split."""
        draw = self._from_walks if self._walking else self._from_edges
        pieces, sizes = [np.empty(0, np.uint32)], []
        for of_type, sources, targets in draw(pairs, split, chance):
            for at in range(0, len(sources), GROUP_PAIRS):
                rows = of_type.rows
                negatives = chance.integers(rows.start, rows.stop, self._negatives, dtype=np.uint32)
                pieces += [
                    sources[at : at + GROUP_PAIRS],
                    targets[at : at + GROUP_PAIRS],
                    negatives,
                ]
                sizes.append(len(pieces[-2]))
        return Batch(np.concatenate(pieces), sizes, self._negatives)

    def _from_edges(
        self, pairs: int, split: Split | None, chance: np.random.Generator
    ) -> Iterator[Pairs]:
        summary, counts = self._graph.summary, chance.multinomial(pairs, self._shares)
        for relation, sampler, count in zip(self._relations, self._samplers, counts, strict=True):
            sources = sampler.draw(0, int(chance.integers(1 << 63)), count)
            sources += summary.type(relation.source).first
            targets = self._graph.draw(relation, sources, tickets(chance, count))
            kept = targets != _native.NO_ROW
            if split:
                kept &= ~split.is_held(relation, sources, targets)
            yield summary.type(relation.destination), sources[kept], targets[kept]

    def _from_walks(
        self, pairs: int, split: Split | None, chance: np.random.Generator
    ) -> Iterator[Pairs]:
        assert self._walking is not None
        summary, plan, window = self._graph.summary, self._walking.plan, self._walking.window
        first, key = (int(value) for value in chance.integers(1 << 48, size=2))
        # A few pairs from each of many walks make a better batch than all the pairs of a few.
        nodes, lengths = self._graph.walks(plan, range(first, first + 1 + pairs // plan.length))
        block = _native.WalkBlock(nodes, lengths, summary.nodes, 1, 0, window, key)
        sources, targets = block.pairs(0, 0)
        picked = chance.permutation(len(sources))[:pairs]
        sources, targets = sources[picked], targets[picked]
        kept = np.ones(len(sources), bool)
        for direction in summary.directions if split else []:
            assert split is not None
            of_types = _within(sources, summary.type(direction.relation.source))
            of_types &= _within(targets, summary.type(direction.relation.destination))
            kept &= ~(of_types & split.is_held(direction.relation, sources, targets))
        for of_type in summary.types:
            wanted = kept & _within(targets, of_type)
            yield of_type, sources[wanted], targets[wanted]


def _within(nodes: RowArray, of_type: TypeRows) -> "np.typing.NDArray[np.bool_]":
    return (nodes >= of_type.first) & (nodes < of_type.rows.stop)
