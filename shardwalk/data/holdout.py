"""Keeps `eval.hold_out`'s edges out of a source, or keeps only those."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import EdgeBatch
from shardwalk.data.batches import EdgeSource
from shardwalk.errors import UserError
from shardwalk.parallel import Pool

Rule = Callable[[EdgeBatch], NDArray[np.bool_]]
"""Which of a batch's edges are held out."""
# The same pairs are held out whatever a job's seed, so that jobs can be compared.
_SEED = 0
_MAX_TIMES = 1 << 20


@dataclass(frozen=True)
class FilteredSource:
    """The edges of a source that a rule holds out, or all the others."""

    whole: EdgeSource
    rule: Rule
    keeps_held: bool

    @property
    def size(self) -> int:
        return self.whole.size

    @property
    def weighted(self) -> bool:
        return self.whole.weighted

    @property
    def timed(self) -> bool:
        return self.whole.timed

    @property
    def left_out(self) -> int:
        return self.whole.left_out

    def __str__(self) -> str:
        return f"{self.whole}, {'within' if self.keeps_held else 'outside'} eval.hold_out"

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        return ((size, partial(self._divide, make)) for size, make in self.whole.batches())

    def _divide(self, make: Callable[[], EdgeBatch]) -> EdgeBatch:
        batch = make()
        batch.keep_only(self.rule(batch) == self.keeps_held)
        return batch


def at_random(share: float) -> Rule:
    """Holds out random pairs. All the copies of a pair fall on the same side."""
    return lambda batch: batch.lots(_SEED) < share


def latest(share: float, source: EdgeSource, pool: Pool) -> Rule:
    """Holds out the latest edges. The cut comes from a sample that ignores the rows' order."""
    sampled, pieces = 1.0, [np.empty((2, 0))]

    def times_of(pending: tuple[int, Callable[[], EdgeBatch]]) -> NDArray[np.float64]:
        batch = pending[1]()
        times = batch.times()
        # The time is mixed in, so that a pair with many events does not come whole or not at all.
        return np.stack([(batch.lots(_SEED) + times * math.pi) % 1, times])

    count = 0
    for piece in pool.stream(times_of, source.batches()):
        pieces.append(piece[:, piece[0] <= sampled])
        count += pieces[-1].shape[1]
        while count > _MAX_TIMES and sampled > 1e-9:
            sampled /= 2
            pieces = [one[:, one[0] <= sampled] for one in pieces]
            count = sum(one.shape[1] for one in pieces)
    times = np.sort(np.hstack(pieces)[1])
    later = times[times > times[0]] if len(times) else times
    if not len(later):
        remedy = "Choose another eval.time_column, or leave it out to hold edges out at random."
        raise UserError(source, "no edge is later than another", remedy)
    cut = max(later[0], times[int(len(times) * (1 - share))])
    return lambda batch: batch.times() >= cut
