"""Predicts a skip-gram job's CPU time, traffic and length on a cluster of any shape.

The work is counted from the job's own plan. Each kind of work has a price in CPU time, which
benchmarks/cost_model.py fits to real runs and checks on a run that it has not fitted.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from shardwalk.arrays import MESSAGE_BYTES, padded_width
from shardwalk.formats.job import Plan
from shardwalk.models.skipgram.planning import DENSE_PAIRS_PER_ROW, WalkJob
from shardwalk.rpc.graph_pb2 import PairGrid

# Nanoseconds of one core. A byte and a call are paid for at both ends. A pair's price and a row's
# are for 64 columns. A pair's includes its share of the walks, which the runs cannot tell apart.
# A pair is split if it is sorted among several workers.
PRICES = {"pair": 98, "row miss": 43, "split": 40, "byte": 3.8, "call": 1.2e6, "process": 5.9e8}
# Rows that fit in so many bytes are found in a cache.
_CACHE_BYTES = 32 << 20
_NEGATIVES_PER_PAIR = 5 / 16

Counts = Counter[str]
"""How much there is of each kind of work that has a price."""


def seconds_of(counts: Counts) -> float:
    return sum(PRICES[kind] * count for kind, count in counts.items()) / 1e9


@dataclass(frozen=True)
class JobCost:
    """A job on some workers and parameter servers. With none of the latter, it has one worker."""

    job: WalkJob
    plan: Plan
    workers: int
    param_servers: int
    threads: int

    @cached_property
    def parts(self) -> int:
        return max(self.workers, self.plan.least_units)

    @cached_property
    def episode_walks(self) -> int:
        return min(self.plan.total, self.plan.episode_size)

    @cached_property
    def grid(self) -> PairGrid:
        shift = self.plan.output_shift * (self.parts > 1)
        return self.job.grid(self.parts, shift, self.episode_walks, self.threads)

    @property
    def episodes(self) -> float:
        return self.plan.total / self.episode_walks

    @property
    def wire_bytes(self) -> float:
        return self._query_bytes + self._pair_bytes + self._row_bytes

    @cached_property
    def by_role(self) -> dict[str, Counts]:
        """Count each role's work in training. One process does it all as the worker."""
        job, servers = self.job, self.job.graph_servers
        width = padded_width(job.columns) / 64
        # Some of a pair's cost does not grow with its columns.
        pairs, misses = job.pairs * (0.3 + 0.7 * width), job.pairs * self._misses * width
        training = _counts({"pair": pairs, "row miss": misses, "process": self.workers})
        split = job.pairs * (self.parts > 1)
        walking = _counts({"split": split, "process": servers})
        if not servers:
            return {"worker": training + walking}
        fetches = _counts({"byte": self._pair_bytes, "call": self._chunks * self.parts})
        query_calls = self._chunks * (job.walk_len - 1) * (servers - 1)
        queries = _counts({"byte": 2 * self._query_bytes, "call": 2 * query_calls})
        rows = _counts({"byte": self._row_bytes, "call": self._row_calls})
        return {
            "graph_server": walking + fetches + queries,
            "param_server": rows + _counts({"process": self.param_servers}),
            "worker": training + fetches + rows,
        }

    @property
    def cpu_seconds(self) -> float:
        return sum(map(seconds_of, self.by_role.values()))

    def seconds_on(self, machines: int, cores: int, link_bytes: float) -> tuple[float, str]:
        """Return the time on machines that share every role evenly, and what limits it.

        An episode's pairs are made and sent while the one before it is trained. So nothing is
        trained while the first is sent, and only rows are sent while the last is trained.
        """
        link_seconds = (1 - 1 / machines) / machines / link_bytes
        sending, rows = self.wire_bytes - self._row_bytes, self._row_bytes
        making = seconds_of(self.by_role.get("graph_server", Counts())) / machines / cores
        cpu, link = self.cpu_seconds / machines / cores, self.wire_bytes * link_seconds
        ends = max(making, sending * link_seconds) + max(cpu - making, rows * link_seconds)
        seconds = (ends + (self.episodes - 1) * max(cpu, link)) / self.episodes
        return seconds, "cores" if cpu >= link else "network"

    @property
    def _steps(self) -> int:
        return self.job.walks * (self.job.walk_len - 1)

    @property
    def _chunks(self) -> float:
        return self.job.walks / self.job.chunk_walks(self.episode_walks)

    @property
    def _outputs(self) -> int:
        return self.parts << self.grid.output_shift

    @property
    def _pairs_per_output(self) -> float:
        """A bucket's pairs for each row of its output partition."""
        return self.episode_walks * self.job.pairs_per_walk / self.parts / self.job.nodes

    @property
    def _query_bytes(self) -> float:
        """A query has a node, a direction and the gap between two tickets. A node answers it."""
        servers = max(1, self.job.graph_servers)
        bits = 2 * self.job.nodes.bit_length() + 1 + (10 * servers).bit_length()
        return self._steps * (1 - 1 / servers) * bits / 8

    @property
    def _pair_bytes(self) -> float:
        if self.parts == 1:
            return 4 * self._steps * bool(self.job.graph_servers)
        return self.episodes * self.job.episode_pair_bytes(self.grid, self.episode_walks)

    @property
    def _row_bytes(self) -> float:
        job, per_row = self.job, self._pairs_per_output
        touched = 1.0 if per_row > DENSE_PAIRS_PER_ROW else per_row * _first_uses(per_row)
        in_8_bits = job.needs_8_bits(self.parts, self.episode_walks)
        moved = job.episode_row_bytes(self.parts * touched, in_8_bits)
        return math.ceil(self.episodes) * moved * bool(self.param_servers)

    @property
    def _row_calls(self) -> float:
        """Each bucket claims a partition, pulls it and writes it back. A half is released apart."""
        pieces = max(self.param_servers, self.job.partition_bytes(self._outputs) / MESSAGE_BYTES)
        buckets = math.ceil(self.episodes) * self.parts * (self._outputs + 1)
        return buckets * (1 + self.grid.output_shift + 2 * pieces) * bool(self.param_servers)

    @property
    def _misses(self) -> float:
        """Count the rows that a pair must fetch from memory, if all nodes are equally busy."""
        job, slices = self.job, self.grid.slices
        uncached = 1 - min(1, _CACHE_BYTES / job.held_row_bytes(self.parts))
        if slices == 1:
            # A node of a walk is in several pairs, unless they are in different buckets.
            per_node = job.pairs_per_walk / job.walk_len
            shared = sum(min(1, count / per_node) for count in (self.parts, self._outputs))
            return uncached * (shared + _NEGATIVES_PER_PAIR)
        # A slice of the inputs stays in cache, while the outputs go by.
        inputs = min(1, self._outputs / self.parts / self._pairs_per_output)
        return uncached * (inputs + _first_uses(self._pairs_per_output / slices))


def _first_uses(pairs_per_row: float) -> float:
    """Count the distinct rows for each pair, where pairs and their negatives fall at random."""
    return -math.expm1(-pairs_per_row * (1 + _NEGATIVES_PER_PAIR)) / pairs_per_row


def _counts(amounts: dict[str, float]) -> Counts:
    return Counter({kind: round(amount) for kind, amount in amounts.items()})
