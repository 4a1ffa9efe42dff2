"""The softmax loss for a group whose members each have a slice of the vectors' columns.

The positives are a product with the graph, so they stay in slices. The denominators need whole
rows. A member takes sources whose negatives are mostly its own sources of the other type, so each
row travels about once.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType, Relation
from shardwalk.models.ranking.matrix import Sample
from shardwalk.models.ranking.softmax import Draw, SoftmaxLoss
from shardwalk.models.ranking.split import Split
from shardwalk.parallel import even_split

Run = tuple[int, int]
"""A first row within a type, and a count. After the type's last row comes its first."""


def split_gradient(
    loss: SoftmaxLoss,
    split: Split,
    vectors: Floats,
    out: Floats,
    rng: "np.random.Generator",
    sample: Sample | None = None,
) -> float:
    """Do as `SoftmaxLoss.gradient`, on slices. Every member gets the whole loss."""
    if split.is_whole:
        return loss.gradient(vectors, out, rng, sample)
    group, turns, draws = split.group, loss.turns(copy.deepcopy(rng)), loss.draw(rng)
    tasks = [
        list(_tasks(split.types, turns, draws, rank, group.size)) for rank in range(group.size)
    ]
    held = [_HeldRows.of(split.types, draws, some) for some in tasks]
    wanted, own = [one.ranges for one in held], held[group.rank]
    rows = split.gather(vectors, wanted)
    total = loss.positives(vectors, out, sample) if vectors.size else 0.0
    gradients = split.spare(1, *rows.shape)
    gradients.fill(0)
    for direction, sources in tasks[group.rank]:
        draw = draws[direction]
        places = (
            own.place(direction.source, (sources.start, len(sources))),
            own.place(direction.destination, draw.window(sources)),
        )
        arrays = [table[at] for at in places for table in (rows, gradients)]
        total += loss.denominators(direction, draw, sources, *arrays, may_round=sample is not None)
    split.scatter(gradients, wanted, out, adds=True)
    return float(group.sum(np.array([total]))[0])


def _tasks(
    types: Mapping[NodeType, range],
    turns: Mapping[NodeType, float],
    draws: Mapping[Relation, Draw],
    rank: int,
    size: int,
) -> Iterator[tuple[Relation, range]]:
    """Yield one member's sources. Its share of each type is turned as the type is in the draws."""
    for direction, draw in draws.items():
        groups, sources = len(draw.rows), range(len(types[direction.source]))
        share = even_split(groups, rank, size)
        first = (share.start + round(turns[direction.source] * groups)) % groups
        for begin, end in ((first, first + len(share)), (0, max(0, first + len(share) - groups))):
            if some := sources[begin * draw.group : end * draw.group]:
                yield direction, some


@dataclass(frozen=True)
class _HeldRows:
    """The rows that one member needs, as runs that lie end to end in its array."""

    types: Mapping[NodeType, range]
    runs: list[tuple[NodeType, Run]]

    @staticmethod
    def of(
        types: Mapping[NodeType, range],
        draws: Mapping[Relation, Draw],
        tasks: list[tuple[Relation, range]],
    ) -> "_HeldRows":
        needed: dict[NodeType, list[Run]] = {name: [] for name in types}
        for direction, sources in tasks:
            needed[direction.source].append((sources.start, len(sources)))
            needed[direction.destination].append(draws[direction].window(sources))
        runs = [
            (name, run) for name in types for run in merged_runs(needed[name], len(types[name]))
        ]
        return _HeldRows(types, runs)

    @property
    def ranges(self) -> list[range]:
        """The runs as rows of the table."""
        ranges = []
        for name, (first, length) in self.runs:
            rows = self.types[name]
            ranges += [rows[first : first + length], rows[: max(0, first + length - len(rows))]]
        return [one for one in ranges if one]

    def place(self, node_type: NodeType, wanted: Run) -> slice:
        """Find a run in the array. One that wraps round a type that is held whole gets it all."""
        begin, count = 0, len(self.types[node_type])
        for name, (first, length) in self.runs:
            skipped = (wanted[0] - first) % count
            if name == node_type and skipped + wanted[1] <= length:
                return slice(begin + skipped, begin + skipped + wanted[1])
            if name == node_type and length == count:
                return slice(begin, begin + count)
            begin += length
        raise AssertionError("the run is not held")


def merged_runs(runs: list[Run], count: int) -> list[Run]:
    """Join the runs that overlap. If they cover all `count` rows, the result starts at 0."""
    spans: list[list[int]] = []
    for first, length in sorted(runs):
        if spans and first <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], first + length)
        else:
            spans.append([first, first + length])
    while len(spans) > 1 and spans[0][0] + count <= spans[-1][1]:
        spans[-1][1] = max(spans[-1][1], spans.pop(0)[1] + count)
    if any(end - first >= count for first, end in spans):
        return [(0, count)]
    return [(first, end - first) for first, end in spans]
