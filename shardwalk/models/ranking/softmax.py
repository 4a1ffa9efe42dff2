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
from shardwalk.config.schema import Relation
from shardwalk.machine import instruction_set
from shardwalk.models.ranking.dense import as_slice, by_rows, in_parallel
from shardwalk.models.ranking.matrix import Factors, GraphMatrix
from shardwalk.parallel import chunks
from shardwalk.serving.ranking import empty_lists

# The sources that share their negatives. Larger groups spend less of their time fetching those.
_MIN_GROUP, _MAX_GROUP = 48, 384


@dataclass(frozen=True)
class Negatives:
    """How one direction draws `size` negatives: uniformly, or with a chance for each node."""

    size: int
    chances: Floats | None = None

    def draw(self, groups: int, count: int, rng: "np.random.Generator") -> RowArray:
        """Return a row for each group. Over the groups, each node gets close to its due share."""
        if self.chances is None:
            shuffled = rng.permutation(np.arange(count, dtype=np.uint32))
            return np.resize(shuffled, (groups, min(count, self.size)))
        ends = np.cumsum(self.chances, dtype=np.float64)
        points = (np.arange(self.size) + rng.random((groups, 1))) * (ends[-1] / self.size)
        return np.searchsorted(ends[:-1], points, "right").astype(np.uint32)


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

    def gradient(self, vectors: Floats, out: Floats, rng: "np.random.Generator") -> float:
        """Return the mean loss. `out` gets the gradient of its sum, times the temperature."""
        self._positives.multiply(self._pulls, vectors, out)
        # Each positive's score is in the rows of both its ends.
        loss = 0.5 * sum(
            by_rows(
                self._seen.pool, out, lambda at: float(np.einsum("ij,ij->", vectors[at], out[at]))
            )
        )
        for direction in self._negatives:
            loss += self._add_denominators(direction, vectors, out, rng)
        return loss / self._temperature / self._mass

    def _add_denominators(
        self, direction: Relation, vectors: Floats, out: Floats, rng: "np.random.Generator"
    ) -> float:
        graph, kernels, negatives = self._seen, instruction_set(), self._negatives[direction]
        sources, destinations = (
            graph.of_type(vectors, end) for end in (direction.source, direction.destination)
        )
        of_sources = graph.of_type(out, direction.source)
        is_one_type = direction.source == direction.destination
        # Where they can, the groups between them draw every destination.
        group = min(_MAX_GROUP, max(_MIN_GROUP, len(sources) * negatives.size // len(destinations)))
        group -= group % _MIN_GROUP
        drawn = negatives.draw(math.ceil(len(sources) / group), len(destinations), rng)

        def add_block(block: range) -> tuple[float, RowArray, Floats]:
            seen = empty_lists(len(block)) if is_one_type else graph.lists(direction, block)
            loss = 0.0
            rows = drawn[block.start // group : math.ceil(block.stop / group)]
            gradients = np.empty((*rows.shape, vectors.shape[1]), np.float32)
            for number, members in enumerate(chunks(block.start, block.stop, group)):
                at, first = as_slice(members), members.start - block.start
                loss += _native.softmax_denominators(
                    sources[at],
                    destinations,
                    self._masses[direction][at],
                    rows[number],
                    self._shifts.get(direction),
                    (
                        seen.offsets[first : first + len(members) + 1],
                        seen.indices,
                        None,
                        None,
                        None,
                    ),
                    self._temperature,
                    of_sources[at],
                    gradients[number],
                    kernels,
                )
            return loss, rows.ravel(), gradients.reshape(rows.size, -1)

        results = in_parallel(graph.pool, add_block, graph.blocks(direction.source, group))
        total = 0.0
        # One thread adds the negatives' gradients, in order, and never to rows that others write.
        for loss, rows, gradients in list(results) if is_one_type else results:
            _native.add_rows(rows, gradients, graph.of_type(out, direction.destination))
            total += loss
        return total
