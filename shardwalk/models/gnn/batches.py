"""Prepares each step's batch, neighbourhood and rows on other threads, ahead of the arithmetic."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.hyperparams import GROUP_PAIRS
from shardwalk.models.gnn.labels import LabelBatch, LabelledNodes
from shardwalk.models.gnn.positives import PairBatch, Positives
from shardwalk.models.gnn.sampling import Sample, Sampler
from shardwalk.models.gnn.storage import EmbeddingStorage, StepRows
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.models.meter import Meter
from shardwalk.models.work import Tables, Work
from shardwalk.parallel import even_split

_SAMPLED_AHEAD = 2


@dataclass(frozen=True)
class Step:
    """What one gradient step trains on."""

    item: float
    """How far the job has come at this step, in groups of pairs."""
    batch: PairBatch | LabelBatch
    sample: Sample
    dropout: DropoutRng


class BatchLoader:
    """Cuts a piece of work into steps.

    With `reads_ahead`, a step's rows are read while the step before it is computed. They then
    miss that step's update, which is worth it only where rows have to travel.
    """

    def __init__(
        self,
        source: Positives | LabelledNodes,
        sampler: Sampler,
        storage: EmbeddingStorage,
        first_row: int,
        reads_ahead: bool,
    ) -> None:
        self._source, self._sampler, self._storage = source, sampler, storage
        self._first_row, self._reads_ahead = first_row, reads_ahead
        self._sampling, self._reading = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def steps(
        self,
        work: Work,
        tables: Tables,
        meter: Meter,
        step_pairs: int,
        split: ValidationSplit | None,
        frozen: NDArray[np.bool_] | None,
    ) -> Iterator[tuple[Step, StepRows]]:
        """Yield each step with its rows. The edges that `split` holds out are left out."""
        episode = range(work.first * GROUP_PAIRS, (work.first + work.count) * GROUP_PAIRS)
        pairs = _cut(episode, work.part, work.parts)
        steps = max(1, round(len(pairs) / step_pairs))

        def sample(number: int) -> Step:
            rng = np.random.default_rng([work.seed, work.first, work.part, number])
            batch = self._source.batch(_cut(pairs, number, steps), split, rng)
            found = self._sampler.sample(batch.nodes, split, rng, frozen)
            dropout = DropoutRng(int(rng.integers(1 << 63)), self._first_row)
            return Step(work.first + work.count * number / steps, batch, found, dropout)

        def read(step: Future[Step]) -> StepRows:
            return self._storage.read(tables, step.result().sample)

        ahead = deque(self._sampling.submit(sample, n) for n in range(min(_SAMPLED_AHEAD, steps)))
        next_rows: Future[StepRows] | None = None
        for number in range(steps):
            current = ahead.popleft()
            with meter.timing("sampling"):
                step = current.result()
            with meter.timing("transfer"):
                rows = next_rows.result() if next_rows else read(current)
            if number + _SAMPLED_AHEAD < steps:
                ahead.append(self._sampling.submit(sample, number + _SAMPLED_AHEAD))
            if self._reads_ahead and ahead:
                next_rows = self._reading.submit(read, ahead[0])
            if step.batch.pairs:
                yield step, rows

    def close(self) -> None:
        for stage in (self._sampling, self._reading):
            stage.shutdown(wait=False, cancel_futures=True)


def _cut(numbers: range, part: int, parts: int) -> range:
    places = even_split(len(numbers), part, parts)
    return numbers[places.start : places.stop]
