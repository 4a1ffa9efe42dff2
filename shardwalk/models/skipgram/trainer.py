"""The native skip-gram step.

A unit is one input partition against every output partition in turn. No two workers ever hold the
same rows, so the result is that of one process taking the pairs in another order.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.events import log
from shardwalk.formats.job import Plan, TableSpec, WorkerStats
from shardwalk.machine import allowed_memory, instruction_set
from shardwalk.models.base import Diverged, PhaseResult, WorkerContext
from shardwalk.models.numbering import Numbering
from shardwalk.models.skipgram.partition_buffer import PartitionBuffer
from shardwalk.models.skipgram.tables import (
    INPUT,
    OUTPUT,
    VISITS,
    SkipGramWarmStart,
    published_tables,
)
from shardwalk.models.skipgram.thread_blocks import ThreadBlock, run_round, split_for_threads
from shardwalk.models.skipgram.walk_loader import WalkBatch, WalkLoader, derive_seed
from shardwalk.models.walks import WalkConfig, visit_rates
from shardwalk.models.warm_start import frozen_nodes
from shardwalk.parallel import chunks
from shardwalk.params.client import Partition
from shardwalk.rpc import params_pb2 as pb
from shardwalk.sizing import limits
from shardwalk.training.session import Session

DEFAULT_NEGATIVES = 5
# Below word2vec's 0.75, scores keep more of a node's popularity. That ranked far better on sparse
# data, and made no difference to labels.
NEGATIVE_POWER = 0.4
# Long enough to make the hand-over to a thread cheap, and short enough to keep threads level.
_PAIRS_PER_TASK = 100_000
_TASKS_PER_ROUND = 24
# A small job is cut finer, so that its lanes still mix and its learning rate falls smoothly.
_MIN_ROUNDS = 16


class SkipGramTrainer:
    def __init__(self, bench: WorkerContext) -> None:
        self._bench, self._config = bench, bench.config
        self._nodes, self.numbering = bench.graph.summary.nodes, Numbering(bench.graph)
        self.facts: dict[str, str] = {}
        self._walking = WalkConfig.of(bench.config, bench.graph.summary)
        # A wider window moves each row more often in a row.
        self._rate = bench.config.lr or min(0.05, max(0.025, 0.2 / (self._walking.window + 1)))
        self._lanes = limits.lanes_for(self._nodes, bench.config.embed_size, bench.pool.threads)
        self._episodes = WalkLoader(bench, self._walking, self._lanes)
        self._carousel = PartitionBuffer(bench)
        self._samplers: dict[tuple[int, int], _native.NegativeSampler] = {}
        self._frozen: dict[str, NDArray[np.bool_]] = {}
        self._kernels = instruction_set()
        log.info(
            "%s: %d walks of %d from each start node, window %d, %d dimensions, %s kernel",
            self._config.model,
            self._walking.walk_times * (self._config.epochs or 1),
            self._config.walk_len,
            self._walking.window,
            self._config.embed_size,
            self._kernels,
        )

    @property
    def tables(self) -> list[TableSpec]:
        columns = self._config.embed_size
        return [
            TableSpec(INPUT, columns, init_scale=1 / columns, padded=True),
            TableSpec(OUTPUT, columns, padded=True),
            TableSpec(VISITS, 1),
        ]

    @property
    def plan(self) -> Plan:
        config, bench = self._config, self._bench
        walks = self._walking.walks_per_epoch * (config.epochs or 1)
        shape = (config.walk_len, self._walking.window, self._nodes, config.embed_size)
        threads = bench.pool.threads
        if bench.parameters.local:
            return limits.local_walk_plan(walks, config.walk_len, self._nodes, threads)
        workers = bench.expected_workers
        return limits.shared_walk_plan(walks, *shape, workers, threads, allowed_memory())

    @property
    def heir(self) -> SkipGramWarmStart:
        return SkipGramWarmStart(self._config, self._bench.graph.summary, lambda: self._visits)

    def set_up(self, lease: pb.Lease) -> PhaseResult:
        partition = Partition(VISITS, lease, lease.number)
        self._bench.parameters.overwrite(partition, self._nodes, self._visits[:, None])
        return PhaseResult(notes="")

    def train(self, lease: pb.Lease, session: Session) -> None:
        with session.timing("sampling"):
            batches = self._episodes.chunks(lease)
        if self._config.freeze and not self._frozen:
            self._frozen = self._frozen_rows(lease)
        outputs = lease.units << lease.output_shift
        for done, (input_rows, output_rows) in enumerate(self._carousel.buckets(lease, session)):
            with (
                session.timing("arithmetic"),
                split_for_threads(input_rows, self._lanes) as sources,
                split_for_threads(output_rows, self._lanes) as targets,
            ):
                rate_at = partial(self._rate_at, lease, done, outputs)
                for share in self._train_bucket(
                    lease, batches, sources, targets, rate_at, session.tally
                ):
                    session.share_done = (done + share) / outputs

    def review(self, lease: pb.Lease, session: Session) -> PhaseResult:
        return PhaseResult(lease.notes)

    def close(self) -> None:
        self._episodes.close()
        self._carousel.close()

    @cached_property
    def _visits(self) -> Floats:
        return visit_rates(self._config, self._bench.graph)

    def _frozen_rows(self, lease: pb.Lease) -> dict[str, NDArray[np.bool_]]:
        """A frozen node's row in a table that is not published goes on learning."""
        summary, nodes = self._bench.graph.summary, frozen_nodes(self._bench, self.numbering, lease)
        frozen = {table: np.zeros_like(nodes) for table in (INPUT, OUTPUT)}
        for of_type in summary.types:
            rows = slice(of_type.first, of_type.rows.stop)
            for table in published_tables(summary, of_type.name):
                frozen[table][rows] = nodes[rows]
        return frozen

    def _sampler(self, first: int, count: int) -> _native.NegativeSampler:
        """For one of `count` output partitions."""
        if (first, count) not in self._samplers:
            self._samplers = {key: kept for key, kept in self._samplers.items() if key[1] == count}
            ends = [0, *(rows.rows.stop for rows in self._bench.graph.summary.types)]
            weights = self._visits[first::count] ** np.float32(NEGATIVE_POWER)
            starts = [len(range(first, end, count)) for end in ends]
            self._samplers[first, count] = _native.NegativeSampler(weights, starts)
        return self._samplers[first, count]

    def _rate_at(self, lease: pb.Lease, bucket: int, buckets: int, walk: float) -> float:
        """Each bucket goes through the episode's walks again.

        Falling with the walks alone, the rate would let the last bucket undo the others. Falling
        with time alone, it would starve that bucket. Halfway between ranks best.
        """
        in_time = lease.first + (bucket * lease.count + walk - lease.first) / buckets
        return self._rate * (1 - (walk + in_time) / 2 / lease.total)

    def _train_bucket(
        self,
        lease: pb.Lease,
        batches: list[WalkBatch],
        inputs: list[ThreadBlock],
        outputs: list[ThreadBlock],
        rate_at: Callable[[float], float],
        tally: WorkerStats,
    ) -> Iterator[float]:
        """Yields the share of the bucket that is done."""
        config, pool = self._config, self._bench.pool
        samplers = {lane.number: self._sampler(lane.number, lane.count) for lane in outputs}
        frozen = {
            (table, lane.number): self._frozen[table][lane.number :: lane.count].copy()
            for table, lanes in ((INPUT, inputs), (OUTPUT, outputs))
            for lane in (lanes if self._frozen else [])
        }

        def train(
            chunk: WalkBatch, span: range, source: ThreadBlock, target: ThreadBlock
        ) -> tuple[int, float, int]:
            walk = chunk.numbers.start + len(chunk.numbers) * span.start / len(chunk.block)
            return _native.train_skip_gram(
                chunk.block,
                span.start,
                span.stop,
                (source.number, target.number),
                source.rows,
                target.rows,
                samplers[target.number],
                config.neg_num or DEFAULT_NEGATIVES,
                rate_at(walk),
                derive_seed(
                    config.seed, chunk.numbers.start, span.start, source.number, target.number
                ),
                self._kernels,
                frozen.get((INPUT, source.number)),
                frozen.get((OUTPUT, target.number)),
            )

        per_round = _TASKS_PER_ROUND * math.ceil(pool.threads / self._lanes)
        step = _PAIRS_PER_TASK * inputs[0].count * outputs[0].count // (self._walking.window + 1)
        step = max(256, min(step, lease.total * config.walk_len // (_MIN_ROUNDS * per_round)))
        pieces = [(chunk, span) for chunk in batches for span in chunks(0, len(chunk.block), step)]
        for first in range(0, len(pieces), per_round):
            for turn in range(self._lanes):
                tasks = [
                    [
                        partial(train, *piece, source, target)
                        for piece in pieces[first : first + per_round]
                    ]
                    for source, target in zip(inputs, outputs[turn:] + outputs[:turn], strict=True)
                ]
                for pairs, loss_sum, loss_count in run_round(tasks, pool):
                    if not math.isfinite(loss_sum):
                        raise Diverged
                    tally.pairs += pairs
                    tally.loss_sum += loss_sum
                    tally.loss_count += loss_count
            yield min(1.0, (first + per_round) / len(pieces))
