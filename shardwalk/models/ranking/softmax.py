"""The softmax loss over all edges at once, with one denominator for each source.

A source's denominator does not depend on which of its edges is the positive. So the positives are
one sparse product, and the negatives cost sources times samples, however many edges there are.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType, Relation
from shardwalk.csr import Csr, empty_lists, sliced
from shardwalk.machine import instruction_set
from shardwalk.models.dense import by_rows, in_parallel
from shardwalk.models.ranking.matrix import Factors, GraphMatrix, Sample, entries_of
from shardwalk.parallel import as_slice, chunks

# The sources that share their negatives. Larger groups spend less of their time fetching those.
_MIN_GROUP, _MAX_GROUP = 48, 384
# The gradients of this many negatives are still in the cache when they are added up.
_BLOCK_NEGATIVES = 4096
# Within a virtual shard, rows are sorted by id. So a run is spread over this share of its type.
_MIN_SPAN = 0.01


@dataclass(frozen=True)
class Negatives:
    """How one direction draws `size` negatives: uniformly, or with a chance for each node."""

    size: int
    chances: Floats | None = None


@dataclass(frozen=True)
class Draw:
    """One step's negatives in one direction. Each `group` of consecutive sources shares a row."""

    group: int
    rows: RowArray
    destinations: int
    span: int
    """Each row lies within this many destinations from its first, and starts further on than the
    row before. After the last destination comes the first."""

    def of(self, sources: range) -> RowArray:
        """The sources must start on a multiple of `group`."""
        return self.rows[sources.start // self.group : math.ceil(sources.stop / self.group)]

    def window(self, sources: range) -> tuple[int, int]:
        """Return the start and the length of a run that holds all these sources' negatives."""
        firsts = self.of(sources)[:, 0].astype(np.int64)
        if not len(firsts):
            return 0, 0
        length = int((np.diff(firsts) % self.destinations).sum()) + self.span
        return (int(firsts[0]), length) if length < self.destinations else (0, self.destinations)


class SoftmaxLoss:
    """In each direction of `negatives`, a source must pick its neighbours out of their type.

    `factors` weigh the entries of `positives`, alike in a direction and in its reverse. A source's
    neighbours in `seen` are not counted among its negatives, unless they are of its own type: there
    that lets small cliques collapse.
    """

    def __init__(
        self,
        positives: GraphMatrix,
        factors: Factors,
        negatives: Mapping[Relation, Negatives],
        seen: GraphMatrix,
        temperature: float,
    ) -> None:
        self._positives, self._negatives, self._seen = positives, negatives, seen
        self._temperature = temperature
        self._masses = {
            direction: positives.row_sums(direction, factors) for direction in negatives
        }
        self._mass = sum(float(masses.sum(dtype=float)) for masses in self._masses.values())
        self._pulls = {
            direction: (
                -((direction in negatives) + (direction.reversed in negatives)) * left,
                right,
            )
            for direction, (left, right) in factors.items()
        }
        # Subtracting its log chance makes a negative count as if it had been drawn uniformly.
        self._shifts = {
            direction: -np.float32(temperature) * np.log(one.chances.clip(min=1e-30))
            for direction, one in negatives.items()
            if one.chances is not None
        }

    def gradient(
        self, vectors: Floats, out: Floats, rng: "np.random.Generator", sample: Sample | None = None
    ) -> float:
        """Return the mean loss. `out` gets the gradient of its sum, times the temperature."""
        graph, loss = self._seen, self.positives(vectors, out, sample)
        for direction, draw in self.draw(rng).items():
            ends = direction.source, direction.destination
            arrays = [graph.of_type(table, end) for end in ends for table in (vectors, out)]
            loss += self.denominators(
                direction, draw, range(len(arrays[0])), *arrays, may_round=sample is not None
            )
        return loss

    def positives(self, vectors: Floats, out: Floats, sample: Sample | None = None) -> float:
        """Write their gradient, and return their part of the loss. Any slice of columns will do."""
        self._positives.multiply(self._pulls, vectors, out, None, sample)
        scores = by_rows(
            self._seen.pool, out, lambda at: float(np.einsum("ij,ij->", vectors[at], out[at]))
        )
        # Each positive's score is in the rows of both its ends.
        return 0.5 * sum(scores) / self._temperature / self._mass

    def turns(self, rng: "np.random.Generator") -> dict[NodeType, float]:
        """Return the share of its rows by which each type is turned in a step's `draw`."""
        has_runs = any(one.chances is None for one in self._negatives.values())
        return {name: rng.random() if has_runs else 0.0 for name in self._seen.types}

    def draw(self, rng: "np.random.Generator") -> dict[Relation, Draw]:
        """Over the groups, each destination gets close to its due share.

        Rows are in random order, so a run of them is a uniform sample. Two types face each other
        like wheels, each turned at random, and a group takes the run that lies opposite.
        """
        turns, draws = self.turns(rng), {}
        for direction, negatives in self._negatives.items():
            ends = direction.source, direction.destination
            sources, count = (len(self._seen.types[end]) for end in ends)
            size = min(negatives.size, count)
            # Where they can, the groups between them draw every destination, and equally often.
            group = max(_MIN_GROUP, sources * size // count)
            if negatives.chances is None:
                group //= math.ceil(group / _MAX_GROUP)
            else:
                group = min(_MAX_GROUP, group - group % _MIN_GROUP)
            numbers, span = np.arange(math.ceil(sources / group))[:, None], count
            if negatives.chances is None:
                turn = rng.random() if ends[0] == ends[1] else turns[ends[1]] - turns[ends[0]]
                # This many groups take turns along one run.
                stride = max(1, int(_MIN_SPAN * count / size))
                places = (numbers // stride * stride * group / sources + turn) % 1
                # One of two directions looks further on, so that it scores other pairs.
                firsts = (places * count).astype(np.int64) + _MAX_GROUP * (
                    direction > direction.reversed
                )
                rows = (firsts + numbers % stride + stride * np.arange(size)) % count
                span = stride * size
            else:
                bounds = np.cumsum(negatives.chances, dtype=np.float64)
                points = (np.arange(size) + rng.random(numbers.shape)) * (bounds[-1] / size)
                rows = np.searchsorted(bounds[:-1], points, "right")
            draws[direction] = Draw(group, rows.astype(np.uint32), count, span)
        return draws

    def denominators(
        self,
        direction: Relation,
        draw: Draw,
        sources: range,
        vectors: Floats,
        out: Floats,
        window: Floats,
        window_out: Floats,
        *,
        may_round: bool = False,
    ) -> float:
        """Add the gradients of some sources' denominators, and return their part of the loss.

        `vectors` and `out` have a row for each of those sources. `window` and `window_out` have the
        destinations of `draw.window(sources)`, or else all of them in their own order. With
        `may_round`, a processor that is faster in 16 bits uses them.
        """
        graph, kernels, count = self._seen, instruction_set(), draw.destinations
        first = 0 if len(window) == count else draw.window(sources)[0]
        is_one_type = direction.source == direction.destination

        def placed(rows: RowArray) -> RowArray:
            return ((rows.astype(np.int64) - first) % count).astype(np.uint32) if first else rows

        def add_block(block: range) -> tuple[float, RowArray, Floats]:
            seen = empty_lists(len(block)) if is_one_type else self._seen_in(direction, draw, block)
            seen, rows = Csr(seen.offsets, placed(seen.indices)), placed(draw.of(block))
            loss, gradients = 0.0, np.empty((*rows.shape, vectors.shape[1]), np.float32)
            for number, members in enumerate(chunks(0, len(block), draw.group)):
                of_type = block[as_slice(members)]
                at = slice(of_type.start - sources.start, of_type.stop - sources.start)
                loss += _native.softmax_denominators(
                    vectors[at],
                    window,
                    self._masses[direction][as_slice(of_type)],
                    rows[number],
                    self._shifts.get(direction),
                    entries_of(sliced(seen, members)),
                    self._temperature,
                    out[at],
                    gradients[number],
                    kernels,
                    may_round,
                )
            return loss, rows.ravel(), gradients.reshape(rows.size, -1)

        groups = math.ceil(len(sources) / draw.group / (2 * graph.pool.threads))
        step = draw.group * max(1, min(groups, _BLOCK_NEGATIVES // draw.rows.shape[1]))
        results = in_parallel(graph.pool, add_block, chunks(sources.start, sources.stop, step))
        total = 0.0
        # One thread adds the negatives' gradients, in order, and never to rows that others write.
        for loss, rows, gradients in list(results) if is_one_type else results:
            _native.add_rows(rows, gradients, window_out)
            total += loss
        return total / self._temperature / self._mass

    def _seen_in(self, direction: Relation, draw: Draw, sources: range) -> Csr:
        """Return the sources' neighbours, or at least those among their negatives."""
        windows = None
        if draw.span < draw.destinations:
            starts = draw.of(sources)[:, 0].repeat(draw.group)[: len(sources)]
            windows = starts, np.full_like(starts, draw.span)
        return self._seen.lists(direction, sources, weights=False, times=False, windows=windows)
