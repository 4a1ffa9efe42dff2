"""Chooses the edges that `eval.hold_out` keeps from training."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import EdgeBatch
from shardwalk.data.batches import EdgeSource
from shardwalk.data.shares import Readers
from shardwalk.data.tables import shared_batches
from shardwalk.errors import UserError
from shardwalk.parallel import Pool

Rule = Callable[[EdgeBatch], NDArray[np.bool_]]
"""Which of a batch's edges are held out."""
Times = NDArray[np.float64]
"""Two rows: a random fraction for each edge, and its time."""
# The same pairs are held out whatever a job's seed, so that jobs can be compared.
_SEED = 0
_MAX_TIMES = 1 << 20


@dataclass(frozen=True)
class HeldOut:
    """The edges of a source that a rule holds out."""

    whole: EdgeSource
    rule: Rule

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
        return f"{self.whole}, within eval.hold_out"

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        return ((size, partial(self._divide, make)) for size, make in self.whole.batches())

    def _divide(self, make: Callable[[], EdgeBatch]) -> EdgeBatch:
        batch = make()
        batch.keep_only(self.rule(batch))
        return batch


def at_random(share: float) -> Rule:
    """Holds out random pairs. All the copies of a pair fall on the same side."""
    return lambda batch: batch.lots(_SEED) < share


def latest(share: float, source: EdgeSource, pool: Pool, readers: Readers) -> Rule:
    """Holds out the latest edges. The cut comes from a sample that ignores the rows' order."""

    def times_of(pending: tuple[int, Callable[[], EdgeBatch]]) -> Times:
        batch = pending[1]()
        times = batch.times()
        # The time is mixed in, so that a pair with many events does not come whole or not at all.
        return np.stack([(batch.lots(_SEED) + times * math.pi) % 1, times])

    share_kept, own = _sample(pool.stream(times_of, shared_batches(source, readers)), 1.0)
    shares, samples = zip(*readers.gather((share_kept, own), tuple[float, Times]), strict=True)
    times = np.sort(_sample(samples, min(shares))[1][1])
    later = times[times > times[0]] if len(times) else times
    if not len(later):
        remedy = "Choose another eval.time_column, or leave it out to hold edges out at random."
        raise UserError(source, "no edge is later than another", remedy)
    cut = max(later[0], times[int(len(times) * (1 - share))])
    return lambda batch: batch.times() >= cut


def _sample(stream: Iterable[Times], share: float) -> tuple[float, Times]:
    """Halves the share until few enough fractions are below it. Returns it, and those edges."""
    pieces, count = [np.empty((2, 0))], 0
    for piece in stream:
        pieces.append(piece[:, piece[0] <= share])
        count += pieces[-1].shape[1]
        while count > _MAX_TIMES and share > 1e-9:
            share /= 2
            pieces = [one[:, one[0] <= share] for one in pieces]
            count = sum(one.shape[1] for one in pieces)
    return share, np.hstack(pieces)
