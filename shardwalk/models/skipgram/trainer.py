"""Trains skip-gram with the native kernel.

A worker takes one partition of the input table against each partition of the output table in
turn, and gets only the pairs whose input it holds. Such a pair of partitions is a bucket, as in
PyTorch-BigGraph. No two workers ever hold the same rows.
"""

import math
import threading
from collections.abc import Callable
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
from shardwalk.models.skipgram.negatives import DEFAULT_NEGATIVES, Samplers
from shardwalk.models.skipgram.pair_loader import PairLoader
from shardwalk.models.skipgram.planning import DENSE_PAIRS_PER_ROW, FEW_PARTS, WalkJob
from shardwalk.models.skipgram.spectral import spectral_vectors, start_rounds
from shardwalk.models.skipgram.subsampling import keep_chances
from shardwalk.models.skipgram.tables import (
    INPUT,
    OUTPUT,
    VISITS,
    SkipGramWarmStart,
    published_tables,
)
from shardwalk.models.skipgram.tasks import Task, cut_bucket, run_apart
from shardwalk.models.walks import WalkConfig, WalkStyle, crossing_rates, visit_rates
from shardwalk.models.warm_start import frozen_nodes
from shardwalk.models.work import PhaseResult, TablePartition, Tables, Work

# A task is long enough to make the hand-over to a thread cheap, and short enough to share evenly.
_TASK_PAIRS, _MIN_TASK_PAIRS = 1 << 17, 1 << 10
_TASKS_PER_THREAD = 4
# A small job is cut finer, so that its slices still mix and its learning rate falls smoothly.
_MIN_TASKS = 400
# Among many partitions, updates spread through the graph later. A higher rate makes up for it.
_MANY_PARTS_BOOST = 1.3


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
        self._job = WalkJob(
            tuple(of_type.count for of_type in graph.summary.types),
            config.embed_size,
            walks.walks_per_epoch * (config.epochs or 1),
            config.walk_len,
            walks.window,
            0 if graph.is_local else len(graph.servers),
        )
        self._start_rounds = start_rounds(config, self._job, graph.summary.stored_edges)
        # Only a job with a spectral start can spare the pairs that subsampling drops.
        chances = keep_chances(graph.summary, self._visits) if self._start_rounds else b""
        self._loader = PairLoader(graph, context.pool, walks.plan, self._job, chances)
        self._samplers: Samplers | None = None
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
        context = self.context
        if not context.is_shared:
            return self._job.local_plan(context.pool.threads)
        workers, threads = context.expected_workers, context.pool.threads
        return self._job.shared_plan(workers, threads, allowed_memory())

    def initialise(self, work: Work, tables: Tables) -> PhaseResult:
        tables.write(VISITS, range(self._summary.nodes), self._visits[:, None])
        return PhaseResult()

    def start(self, work: Work, tables: Tables, is_warm: bool) -> PhaseResult:
        config, graph, nodes = self._config, self.context.graph, range(self._summary.nodes)
        if self._start_rounds and not is_warm:
            rates = crossing_rates(graph, self._style.metapaths(config))
            seed, pool = derive_seed(config.seed), self.context.pool
            vectors = spectral_vectors(
                graph, rates, config.embed_size, self._start_rounds, seed, pool
            )
            tables.write(OUTPUT, nodes, vectors)
            # The inputs keep their random values too, because two rows of zeros would never move.
            vectors += tables.read(INPUT, nodes)
            tables.write(INPUT, nodes, vectors)
        return PhaseResult(work.state)

    def train(self, work: Work, tables: Tables, meter: Meter) -> None:
        with meter.timing("sampling"):
            grid, blocks = self._loader.load(work)
        if self._samplers is None or self._samplers.grid != grid:
            self._samplers = Samplers(self._summary, self._visits, grid)
        prepare = partial(self._prepare, work, blocks, self._samplers)
        if self._config.freeze and not self._frozen:
            self._frozen = self._frozen_rows(tables)
        buckets = work.parts << work.output_shift
        pairs = sum(map(len, blocks)) / buckets
        tasks = cut_bucket(grid.slices, pairs, self._task_pairs(work, pairs))

        def touched(partition: int) -> NDArray[np.bool_] | None:
            rows = len(range(partition, self._summary.nodes, buckets))
            if pairs > DENSE_PAIRS_PER_ROW * rows:
                return None
            flags = np.zeros(rows, np.bool_)
            for task in tasks:
                prepare(partition, task).mark_outputs(flags)
            return flags

        # Frozen rows must not drift with the rounding.
        may_round = self._config.compression == "auto" and not self._config.freeze
        in_8_bits = may_round and self._job.needs_8_bits(work.parts, work.count)
        for turn, bucket in enumerate(tables.buckets(INPUT, OUTPUT, touched, in_8_bits)):
            with meter.timing("arithmetic"):
                self._train_bucket(work, prepare, tasks, bucket, turn, meter)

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

    def _task_pairs(self, work: Work, bucket_pairs: float) -> float:
        threads = self.context.pool.threads
        to_share = bucket_pairs / (_TASKS_PER_THREAD * threads) if threads > 1 else math.inf
        to_mix = work.total * self._job.pairs_per_walk / _MIN_TASKS
        return max(_MIN_TASK_PAIRS, min(_TASK_PAIRS, to_share, to_mix))

    def _prepare(
        self,
        work: Work,
        blocks: list[_native.PairBlock],
        samplers: Samplers,
        partition: int,
        task: Task,
    ) -> _native.SkipGramTask:
        """The same arguments give the same negatives, so their rows can be fetched ahead."""
        walk = int(work.first + work.count * task.begin)
        slices = task.input_slice, task.output_slices[0]
        return _native.SkipGramTask(
            blocks,
            task.begin,
            task.end,
            task.input_slice,
            task.output_slices,
            samplers[partition],
            self._config.neg_num or DEFAULT_NEGATIVES,
            self._job.draws_inputs(samplers.grid),
            derive_seed(work.seed, walk, work.part, partition, *slices),
        )

    def _rate_at(self, work: Work, task: Task, share_done: float) -> float:
        """Return the learning rate for a task, when that share of the work is done.

        Each bucket goes through the episode's walks again. If the rate fell with the walk's number
        alone, the last bucket would undo the others. If it fell with time alone, that bucket would
        hardly learn. So it falls with the mean of the two.
        """
        share = ((task.begin + task.end) / 2 + share_done) / 2
        boost = _MANY_PARTS_BOOST if work.parts > FEW_PARTS and not self._config.lr else 1
        return boost * self._rate * (1 - (work.first + share * work.count) / work.total)

    def _train_bucket(
        self,
        work: Work,
        prepare: Callable[[int, Task], _native.SkipGramTask],
        tasks: list[Task],
        bucket: tuple[TablePartition, TablePartition],
        turn: int,
        meter: Meter,
    ) -> None:
        (inputs, outputs), counting = bucket, threading.Lock()
        frozen = [
            self._frozen[table][rows.number :: rows.count].copy() if self._frozen else None
            for table, rows in ((INPUT, inputs), (OUTPUT, outputs))
        ]

        def train(number: int) -> None:
            task, share_done = tasks[number], (turn + (number + 0.5) / len(tasks)) / outputs.count
            rate = self._rate_at(work, task, share_done)
            pairs, loss_sum, loss_count = prepare(outputs.number, task).train(
                inputs.rows, outputs.rows, rate, self._kernels, frozen[0], frozen[1]
            )
            if not math.isfinite(loss_sum):
                raise Diverged
            with counting:
                meter.count(pairs, loss_sum, loss_count)
                meter.share_done = max(meter.share_done, share_done)

        run_apart(tasks, train, self.context.pool)
