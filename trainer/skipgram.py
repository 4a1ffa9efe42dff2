"""The native skip-gram step.

A unit is one input partition against every output partition in turn. No two workers ever hold the
same rows, so the result is that of one process taking the pairs in another order.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from param_server.client import Partition
from shardwalk_core import _native, sizing
from shardwalk_core import params_pb2 as pb
from shardwalk_core.arrays import Floats, aligned_zeros, padded_width
from shardwalk_core.events import log
from shardwalk_core.job import Plan, TableSpec
from shardwalk_core.machine import allowed_memory, instruction_set
from shardwalk_core.parallel import spans
from trainer.carousel import INPUT, OUTPUT, Carousel, Held
from trainer.episodes import Chunk, Episodes, key_of, output_shift
from trainer.session import Session
from trainer.step import Bench, Diverged, Verdict
from trainer.walks import Walking, visit_rates

VISITS = "visits"
DEFAULT_RATE = 0.025
DEFAULT_NEGATIVES = 5
NEGATIVE_POWER = 0.75
# Long enough to make the hand-over to a thread cheap, and short enough to keep threads level.
_PAIRS_PER_TASK = 400_000


class SkipGramStep:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._config = bench, bench.config
        self._nodes = bench.graph.summary.nodes
        self._walking = Walking.of(bench.config, bench.graph.summary)
        self._episodes = Episodes(bench, self._walking.plan)
        self._carousel = Carousel(bench)
        self._samplers: dict[tuple[int, int], _native.NegativeSampler] = {}
        self._kernels = instruction_set()
        log.info(
            "%s: %d walks of %d from each start node, window %d, %d dimensions, %s kernel",
            self._config.model,
            self._walking.walk_times * (self._config.epochs or 1),
            self._config.walk_len,
            self._config.win_size,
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
        if bench.parameters.local:
            return sizing.local_walk_plan(walks, config.walk_len, bench.pool.threads)
        shape = (config.walk_len, config.win_size, self._nodes, config.embed_size)
        return sizing.shared_walk_plan(walks, *shape, bench.expected_workers, allowed_memory())

    def set_up(self, lease: pb.Lease) -> None:
        partition = Partition(VISITS, lease, lease.number)
        self._bench.parameters.overwrite(partition, self._nodes, self._visits[:, None])

    def train(self, lease: pb.Lease, session: Session) -> None:
        with session.timing("sampling"):
            chunks = self._episodes.chunks(lease)
        outputs = lease.units << output_shift(lease.units)
        for done, (inputs, held) in enumerate(self._carousel.buckets(lease, session)):
            with session.timing("arithmetic"):
                for share in self._train_bucket(lease, chunks, inputs, held, session):
                    session.share_done = (done + share) / outputs

    def review(self, lease: pb.Lease, session: Session) -> Verdict:
        return Verdict(lease.total, lease.notes)

    def close(self) -> None:
        self._episodes.close()
        self._carousel.close()

    @cached_property
    def _visits(self) -> Floats:
        return visit_rates(self._config, self._bench.graph)

    def _sampler(self, partition: Partition) -> _native.NegativeSampler:
        first, count = partition.first_row, partition.partitions
        if (first, count) not in self._samplers:
            self._samplers = {key: kept for key, kept in self._samplers.items() if key[1] == count}
            ends = [0, *(rows.rows.stop for rows in self._bench.graph.summary.types)]
            weights = self._visits[first::count] ** np.float32(NEGATIVE_POWER)
            starts = [len(range(first, end, count)) for end in ends]
            self._samplers[first, count] = _native.NegativeSampler(weights, starts)
        return self._samplers[first, count]

    def _train_bucket(
        self, lease: pb.Lease, chunks: list[Chunk], inputs: Held, outputs: Held, session: Session
    ) -> Iterator[float]:
        """Yields the share of the bucket that is done."""
        config, sampler = self._config, self._sampler(outputs.partition)
        bucket = (inputs.partition.first_row, outputs.partition.first_row)
        buckets = inputs.partition.partitions * outputs.partition.partitions
        positions = sum(len(chunk.block) for chunk in chunks)
        # A small job is cut finer, so that its learning rate still falls smoothly.
        step = min(_PAIRS_PER_TASK * buckets // (config.win_size + 1), max(4096, positions // 16))

        def train(task: tuple[Chunk, range]) -> tuple[float, tuple[int, float, int]]:
            chunk, span = task
            walk = chunk.numbers.start + len(chunk.numbers) * span.start / len(chunk.block)
            return (walk - lease.first) / lease.count, _native.train_skip_gram(
                chunk.block,
                span.start,
                span.stop,
                bucket,
                inputs.rows,
                outputs.rows,
                sampler,
                config.neg_num or DEFAULT_NEGATIVES,
                (config.lr or DEFAULT_RATE) * (1 - walk / lease.total),
                key_of(config.seed, chunk.numbers.start, span.start, *bucket),
                self._kernels,
            )

        tasks = ((chunk, span) for chunk in chunks for span in spans(0, len(chunk.block), step))
        for share, (pairs, loss_sum, loss_count) in self._bench.pool.stream(train, tasks):
            if not math.isfinite(loss_sum):
                raise Diverged
            session.tally.pairs += pairs
            session.tally.loss_sum += loss_sum
            session.tally.loss_count += loss_count
            yield share
