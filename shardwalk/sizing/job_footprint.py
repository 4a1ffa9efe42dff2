"""Estimates what a job costs each of its processes: memory, and roughly disk, time and traffic.

Sizes of arrays come from the code that allocates them. Speeds and allowances for buffers are
measured, and benchmarks/estimate_accuracy.py shows when they need measuring again.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from shardwalk.arrays import padded_width
from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import PART_BYTES
from shardwalk.formats.job import TableSpec
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.shard_footprint import MIB, NETWORK_BYTES, PROCESS_BYTES, ShardFootprint
from shardwalk.units import size_text

# Advice leaves this share of the memory free where it can, for what the estimate misses.
HEADROOM = 0.08
SERVER_BYTES = PROCESS_BYTES + NETWORK_BYTES
# The disk holds the last job's result, two checkpoints of this job, and the one being written.
_CHECKPOINTS_AT_ONCE = 4
_TEXT_BYTES_PER_VALUE = 11
_MAX_WORKERS = 64
# One core's nanoseconds, with 64-bit ids. Servers divide the edges, and pay to pass them on.
LOAD_NS_PER_EDGE, _SHUFFLE_NS_PER_EDGE = 220, 25


def fewest(peak: Callable[[int], int], limit: int, most: int) -> int | None:
    """Return the smallest count from 1 to `most` whose peak, which falls with the count, fits."""
    counts, floor = range(1, most + 1), peak(most)
    if floor > limit:
        return None
    target = max(limit * (1 - HEADROOM), (limit + floor) / 2)
    return counts[bisect.bisect_left(counts, True, key=lambda count: peak(count) <= target)]


@dataclass(frozen=True)
class Deployment:
    """How many processes of each role a job has, and the machines that they run on."""

    graph_servers: int
    param_servers: int
    workers: int
    cores: int
    """The cores of each machine."""
    memory: int
    """The memory of a worker's machine. A worker cuts up its work to fit."""
    one_machine: bool = True


@dataclass(frozen=True)
class Scaled:
    """Training on machines that each run all the roles, or as one process on one machine."""

    seconds: float
    limit: str
    bytes_per_pair: float


@dataclass(frozen=True)
class JobFootprint:
    """The cost of the graph and the tables, which every model has. Sizes are in bytes.

    A model's subclass adds its own work by overriding `serving`, `row_traffic`, `aggregating`,
    `training`, `exporting`, `train_nanoseconds` and `wire_bytes`.
    """

    config: Config
    graph: GraphSize
    on: Deployment
    mapped: bool = False
    """Whether to leave out what is mapped from a cache file, which can be paged out."""
    tables: Sequence[TableSpec] = ()

    @property
    def unavoidable(self) -> "JobFootprint":
        """The part of the cost that the job cannot lower by cutting its work finer."""
        return self

    def on_servers(self, graph_servers: int, param_servers: int) -> Self:
        on = replace(self.on, graph_servers=graph_servers, param_servers=param_servers)
        return replace(self, on=on)

    def threads(self, peers: int) -> int:
        """Count the threads of one of `peers` processes that are busy at the same time."""
        return self.config.threads or max(1, self.on.cores // (peers if self.on.one_machine else 1))

    @cached_property
    def shard(self) -> ShardFootprint:
        servers = self.on.graph_servers
        return ShardFootprint(self.graph, servers, self.threads(servers), self.mapped)

    @cached_property
    def graph_server(self) -> int:
        return round(SERVER_BYTES + max(self.shard.loading, self.shard.resident + self.serving))

    @cached_property
    def param_server(self) -> int:
        tables = self.table_bytes(max(1, self.on.param_servers))
        return round(SERVER_BYTES + tables + max(self.parts, self.row_traffic))

    @cached_property
    def aggregator(self) -> int:
        return round(SERVER_BYTES + self.aggregating)

    @cached_property
    def worker(self) -> int:
        training = self.training(local_graph=False)
        if not self.on.param_servers:
            training = self.table_bytes(1) + _in_turn(training, self.parts)
        return round(SERVER_BYTES + training)

    @cached_property
    def infer(self) -> int:
        return round(SERVER_BYTES + self.catalogues + max(self.exporting, self._predicting))

    @cached_property
    def one_process(self) -> int:
        alone = replace(self, on=replace(self.on, graph_servers=1, param_servers=0, workers=1))
        training = alone.table_bytes(1) + _in_turn(alone.training(local_graph=True), alone.parts)
        working = alone.shard.resident + max(training, alone.exporting, alone._predicting)
        return round(PROCESS_BYTES + self.catalogues + max(alone.shard.loading, working))

    def with_workers(self, workers: int) -> Self:
        on = replace(self.on, param_servers=max(1, self.on.param_servers), workers=workers)
        return replace(self, on=on)

    @property
    def fewest_workers(self) -> int | None:
        """Count the workers that it takes to hold the rows. Most models need only one."""
        if self.with_workers(1).worker <= self.on.memory:
            return 1
        return fewest(lambda n: self.with_workers(n).worker, self.on.memory, _MAX_WORKERS)

    @property
    def worker_remedy(self) -> str:
        """What to do if a worker that has columns of every row is too large, or else nothing."""
        worker, one = (self.with_workers(count).worker for count in (_MAX_WORKERS, 1))
        if self.fewest_workers or one < self.table_bytes(1):
            return ""
        return (
            f"With any number of workers, each has some columns of every row, and needs "
            f"{size_text(worker)}. Set `model: lightgcn` and `propagation: sampled`, whose workers "
            "hold only one step's rows. That needs torch."
        )

    @property
    def rows(self) -> int:
        return self.graph.nodes + self.graph.features.slot_values

    def table_bytes(self, servers: int) -> float:
        """Size one server's rows and their ids."""
        row = 4 * sum(padded_width(t.columns) if t.padded else t.columns for t in self.tables)
        return math.ceil(self.rows / servers) * (row + self.graph.id_length + 8)

    @property
    def parts(self) -> float:
        """What writing or reading a checkpoint needs: three copies of a part, and leftovers."""
        own = self.checkpoint / max(1, self.on.param_servers)
        of_a_type = self.checkpoint * max(self.graph.types.values()) / self.rows
        part = min(PART_BYTES, own, of_a_type)
        return 3 * part + min(1.5 * part, own - part)

    @property
    def serving(self) -> float:
        """What a graph server needs beyond its shard."""
        return 8 * MIB

    @property
    def row_traffic(self) -> float:
        """What a parameter server needs beyond its tables."""
        return 0

    @property
    def aggregating(self) -> float:
        """What an aggregator needs. It stays idle unless the model pushes gradients."""
        return 0

    def training(self, local_graph: bool) -> float:
        """Size what a worker needs beyond any graph and tables of its own."""
        return 0

    @property
    def exporting(self) -> float:
        """What infer needs beyond any graph of its own."""
        return self.parts

    @property
    def catalogues(self) -> float:
        """The tables that `features` names, with what reading them leaves behind."""
        return 2.3 * self.graph.catalogues.array_bytes

    @property
    def _predicting(self) -> float:
        """What the regression on the catalogues needs. It takes a sample of a large one."""
        size = self.graph.catalogues
        sample = max(min(size.array_bytes, 4 * MIB), 0.02 * size.array_bytes)
        return 75 * sample + 50 * size.rows

    @property
    def checkpoint(self) -> int:
        row = 4 * sum(table.columns for table in self.tables)
        return round(self.rows * (row + self.graph.id_length + 8))

    @property
    def checkpoints_at_once(self) -> int:
        return _CHECKPOINTS_AT_ONCE * self.checkpoint

    @property
    def output(self) -> int:
        value = 4 if self.config.output_format in ("npy", "parquet") else _TEXT_BYTES_PER_VALUE
        nodes = self.graph.nodes + self.graph.catalogues.extra_rows
        return round(nodes * (self.graph.id_length + 1 + value * self.config.embed_size))

    @property
    def load_seconds(self) -> float:
        servers = self.on.graph_servers
        work = self.graph.edges * (LOAD_NS_PER_EDGE + _SHUFFLE_NS_PER_EDGE * (servers > 1))
        return work / 1e9 / servers / self.shard.threads

    @property
    def train_seconds(self) -> float:
        cores = self.on.workers * self.threads(self.on.workers)
        return min(self.train_nanoseconds / 1e9 / cores, self.config.max_time or math.inf)

    def scaled_out(self, machines: int, link_bytes: float) -> "Scaled | None":
        """Project training on that many machines of `on`'s size, if the model has a cost model."""
        return None

    @property
    def train_nanoseconds(self) -> float:
        """The time that training would take one core."""
        return 0

    @property
    def wire_bytes(self) -> int:
        """The job's traffic between processes."""
        return 0


def _in_turn(first: float, second: float) -> float:
    """Return the peak of two stages, where the second reuses only part of what the first freed."""
    return max(first, second) + min(first, second) / 2
