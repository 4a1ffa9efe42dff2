"""Trains skip-gram with the native kernel.

A worker takes one partition of the input table against each partition of the output table in
turn. Such a pair of partitions is a bucket, as in PyTorch-BigGraph. No two workers ever hold the
same rows, so the result is that of one process that takes the pairs in another order.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.events import log
from shardwalk.formats.job import Plan
from shardwalk.machine import allowed_memory, instruction_set
from shardwalk.models.base import Diverged, Trainer, WorkerContext
from shardwalk.models.meter import Meter
from shardwalk.models.seeds import derive_seed
from shardwalk.models.skipgram import planning
from shardwalk.models.skipgram.tables import (
    INPUT,
    OUTPUT,
    VISITS,
    SkipGramWarmStart,
    published_tables,
)
from shardwalk.models.skipgram.thread_blocks import run_round, split_for_threads
from shardwalk.models.skipgram.walk_loader import WalkBatch, WalkLoader
from shardwalk.models.walks import WalkConfig, WalkStyle, visit_rates
from shardwalk.models.warm_start import frozen_nodes
from shardwalk.models.work import PhaseResult, TablePartition, Tables, Work
from shardwalk.parallel import chunks

DEFAULT_NEGATIVES = 5
# This is below word2vec's 0.75, so that scores keep more of a node's popularity.
NEGATIVE_POWER = 0.4
# A task is long enough to make the hand-over to a thread cheap, and short enough to share evenly.
_PAIRS_PER_TASK = 100_000
_TASKS_PER_ROUND = 24
# A small job is cut finer, so that its blocks still mix and its learning rate falls smoothly.
_MIN_ROUNDS = 16


class SkipGramTrainer(Trainer):
    """Trains on the pairs of random walks. The job's items are walks."""

    def __init__(self, context: WorkerContext, name: str, style: WalkStyle) -> None:
        super().__init__(context)
        config, graph = context.config, context.graph
        self._config, self._summary, self._style = config, graph.summary, style
        self.warm_start = SkipGramWarmStart(config, graph.summary, lambda: self._visits)
        self._walks = walks = WalkConfig.of(config, graph.summary, style)
        # A wider window updates each row more often in a row, so it takes a lower rate.
        self._rate = config.lr or min(0.05, max(0.025, 0.2 / (walks.window + 1)))
        self._blocks = planning.thread_blocks_for(
            graph.summary.nodes, config.embed_size, context.pool.threads
        )
        self._loader = WalkLoader(graph, context.pool, walks, self._blocks)
        self._samplers: dict[tuple[int, int], _native.NegativeSampler] = {}
        self._frozen: dict[str, NDArray[np.bool_]] = {}
        self._kernels = instruction_set()
        log.info(
            "%s: %d walks of %d from each start node, window %d, %d dimensions, %s kernel",
            name,
            walks.walk_times * (config.epochs or 1),
            config.walk_len,
            walks.window,
            config.embed_size,
            self._kernels,
        )

    def plan(self) -> Plan:
        config, nodes, threads = self._config, self._summary.nodes, self.context.pool.threads
        walks = self._walks.walks_per_epoch * (config.epochs or 1)
        if not self.context.is_shared:
            return planning.local_walk_plan(walks, config.walk_len, nodes, threads)
        shape = (config.walk_len, self._walks.window, nodes, config.embed_size)
        workers = self.context.expected_workers
        return planning.shared_walk_plan(walks, *shape, workers, threads, allowed_memory())

    def initialise(self, work: Work, tables: Tables) -> PhaseResult:
        tables.write(VISITS, range(self._summary.nodes), self._visits[:, None])
        return PhaseResult()

    def train(self, work: Work, tables: Tables, meter: Meter) -> None:
        with meter.timing("sampling"):
            batches = self._loader.batches(work)
        if self._config.freeze and not self._frozen:
            self._frozen = self._frozen_rows(tables)
        buckets = work.parts << work.output_shift
        for bucket, (input_rows, output_rows) in enumerate(tables.buckets(INPUT, OUTPUT)):
            with (
                meter.timing("arithmetic"),
                split_for_threads(input_rows, self._blocks) as inputs,
                split_for_threads(output_rows, self._blocks) as outputs,
            ):
                rate_at = partial(self._rate_at, work, bucket, buckets)
                for share in self._train_bucket(work, batches, inputs, outputs, rate_at, meter):
                    meter.share_done = (bucket + share) / buckets

    def close(self) -> None:
        self._loader.close()

    @cached_property
    def _visits(self) -> Floats:
        return visit_rates(self.context.graph, self._style.metapaths(self._config))

    def _frozen_rows(self, tables: Tables) -> dict[str, NDArray[np.bool_]]:
        """Flag the frozen rows of each table. A row that is not published goes on learning."""
        nodes = frozen_nodes(self._config, self._summary, tables)
        frozen = {table: np.zeros_like(nodes) for table in (INPUT, OUTPUT)}
        for of_type in self._summary.types:
            rows = slice(of_type.first, of_type.rows.stop)
            for table in published_tables(self._summary, of_type.name):
                frozen[table][rows] = nodes[rows]
        return frozen

    def _sampler(self, first: int, count: int) -> _native.NegativeSampler:
        """Return the sampler of negatives for output partition `first` of `count`."""
        if (first, count) not in self._samplers:
            self._samplers = {key: kept for key, kept in self._samplers.items() if key[1] == count}
            ends = [0, *(rows.rows.stop for rows in self._summary.types)]
            weights = self._visits[first::count] ** np.float32(NEGATIVE_POWER)
            starts = [len(range(first, end, count)) for end in ends]
            self._samplers[first, count] = _native.NegativeSampler(weights, starts)
        return self._samplers[first, count]

    def _rate_at(self, work: Work, bucket: int, buckets: int, walk: float) -> float:
        """Return the learning rate for one walk in one bucket.

        Each bucket goes through the episode's walks again. If the rate fell with the walk's number
        alone, the last bucket would undo the others. If it fell with time alone, that bucket would
        hardly learn. So it falls with the mean of the two.
        """
        in_time = work.first + (bucket * work.count + walk - work.first) / buckets
        return self._rate * (1 - (walk + in_time) / 2 / work.total)

    def _train_bucket(
        self,
        work: Work,
        batches: list[WalkBatch],
        inputs: list[TablePartition],
        outputs: list[TablePartition],
        rate_at: Callable[[float], float],
        meter: Meter,
    ) -> Iterator[float]:
        """Train one bucket in rounds, and yield the share of it that is done after each."""
        config, pool = self._config, self.context.pool
        samplers = {block.number: self._sampler(block.number, block.count) for block in outputs}
        frozen = {
            (table, block.number): self._frozen[table][block.number :: block.count].copy()
            for table, blocks in ((INPUT, inputs), (OUTPUT, outputs))
            for block in (blocks if self._frozen else [])
        }

        def train(
            batch: WalkBatch, span: range, source: TablePartition, target: TablePartition
        ) -> tuple[int, float, int]:
            walk = batch.numbers.start + len(batch.numbers) * span.start / len(batch.block)
            return _native.train_skip_gram(
                batch.block,
                span.start,
                span.stop,
                (source.number, target.number),
                source.rows,
                target.rows,
                samplers[target.number],
                config.neg_num or DEFAULT_NEGATIVES,
                rate_at(walk),
                derive_seed(
                    config.seed, batch.numbers.start, span.start, source.number, target.number
                ),
                self._kernels,
                frozen.get((INPUT, source.number)),
                frozen.get((OUTPUT, target.number)),
            )

        per_round = _TASKS_PER_ROUND * math.ceil(pool.threads / self._blocks)
        step = _PAIRS_PER_TASK * inputs[0].count * outputs[0].count // (self._walks.window + 1)
        step = max(256, min(step, work.total * config.walk_len // (_MIN_ROUNDS * per_round)))
        spans = [(batch, span) for batch in batches for span in chunks(0, len(batch.block), step)]
        for first in range(0, len(spans), per_round):
            of_round = spans[first : first + per_round]
            for turn in range(self._blocks):
                tasks = [
                    [partial(train, batch, span, source, target) for batch, span in of_round]
                    for source, target in zip(inputs, outputs[turn:] + outputs[:turn], strict=True)
                ]
                for pairs, loss_sum, loss_count in run_round(tasks, pool):
                    if not math.isfinite(loss_sum):
                        raise Diverged
                    meter.count(pairs, loss_sum, loss_count)
            yield min(1.0, (first + per_round) / len(spans))
