"""Estimates the memory, time and traffic that skip-gram adds to the graph and the tables."""

import math
from dataclasses import dataclass
from functools import cached_property

from shardwalk.arrays import MESSAGE_BYTES
from shardwalk.models.skipgram.cost import JobCost
from shardwalk.models.skipgram.planning import WalkJob
from shardwalk.models.skipgram.spectral import start_rounds
from shardwalk.models.walks import WalkStyle, walk_times
from shardwalk.sizing.job_footprint import JobFootprint, Scaled
from shardwalk.sizing.shard_footprint import MIB

# What cutting takes for each node of the walks, and for each pair that is not packed yet.
_CUTTING_NODE_BYTES, _CUTTING_PAIR_BYTES = 24, 12


@dataclass(frozen=True, kw_only=True)
class WalkFootprint(JobFootprint):
    """The footprint of deepwalk, node2vec and metapath2vec."""

    style: WalkStyle

    @property
    def serving(self) -> float:
        cost, servers = self._cost, self.on.graph_servers
        walks = cost.job.chunk_walks(cost.episode_walks)
        calls = min(math.ceil(cost.episode_walks / walks / servers), self._calls_per_server)
        nodes = walks * self.config.walk_len
        routing = nodes * (4 + 80 / self.config.walk_len) * (servers > 1)
        # A reply is copied from the walker to a message, and from there to the wire.
        making = 14 * nodes if cost.parts == 1 else _cutting(cost) + 2 * _chunk_bytes(cost)
        return calls * max(making, routing + 4 * nodes) + self._id_traffic

    @property
    def row_traffic(self) -> float:
        rows = self.graph.nodes / max(1, self.on.param_servers) / self._cost.parts
        message = min(MESSAGE_BYTES, rows * self.config.embed_size * 4)
        return 3 * message * self.on.workers

    def training(self, local_graph: bool) -> float:
        cost = self._cost_on(0 if local_graph else self.on.graph_servers)
        job, count = cost.job, cost.episode_walks
        rows = job.held_row_bytes(cost.parts) * bool(self.on.param_servers)
        calls = cost.threads if local_graph else job.graph_servers * self._calls_per_server
        each = _cutting(cost) if cost.parts == 1 else 2 * _chunk_bytes(cost) / cost.parts
        arriving = min(calls, math.ceil(count / job.chunk_walks(count))) * each
        outputs = job.partition_bytes(cost.parts << cost.grid.output_shift)
        moving = 4 * min(MESSAGE_BYTES * self.on.param_servers, outputs)
        pairs = job.held_pair_bytes(cost.grid, count)
        working = rows + pairs + arriving + moving
        if start_rounds(self.config, job, self.graph.stored_edges):
            working = max(working, 3 * job.partition_bytes(1) + 10 * self.graph.stored_edges)
        # The 28 bytes a node are its visit rate and the tables that negatives are drawn from.
        return 4 * MIB + working + 28 * job.nodes + self._id_traffic

    @property
    def train_nanoseconds(self) -> float:
        return self._cost.cpu_seconds * 1e9

    @property
    def wire_bytes(self) -> int:
        return round(self._cost.wire_bytes)

    def scaled_out(self, machines: int, link_bytes: float) -> Scaled:
        job, cores = self._job(machines * (machines > 1)), self.on.cores
        if machines == 1:
            cost = JobCost(job, job.local_plan(cores), 1, 0, cores)
        else:
            plan = job.shared_plan(machines, cores, self.on.memory)
            cost = JobCost(job, plan, machines, machines, cores)
        return Scaled(*cost.seconds_on(machines, cores, link_bytes), cost.wire_bytes / job.pairs)

    @cached_property
    def _cost(self) -> JobCost:
        return self._cost_on(self.on.graph_servers)

    def _cost_on(self, graph_servers: int) -> JobCost:
        job, on, threads = self._job(graph_servers), self.on, self.threads(self.on.workers)
        shared = on.param_servers and job.shared_plan(on.workers, threads, on.memory)
        return JobCost(
            job, shared or job.local_plan(threads), on.workers, on.param_servers, threads
        )

    def _job(self, graph_servers: int) -> WalkJob:
        config, graph = self.config, self.graph
        paths = self.style.metapaths(config)
        starts = sum(graph.types[steps[0].source] for steps in paths) or graph.nodes
        walks = starts * walk_times(config, graph.stored_edges, starts) * (config.epochs or 1)
        counts, window = tuple(graph.types.values()), self.style.window(config)
        return WalkJob(counts, config.embed_size, walks, config.walk_len, window, graph_servers)

    @property
    def _calls_per_server(self) -> int:
        return max(2, self.threads(self.on.workers) // 4)

    @property
    def _id_traffic(self) -> float:
        return 5 * min(MESSAGE_BYTES, self.graph.nodes * (self.graph.id_length + 8) / 2)


def _chunk_bytes(cost: JobCost) -> float:
    """Size the packed pairs of one call's walks, for all the workers."""
    walks = cost.job.chunk_walks(cost.episode_walks)
    return cost.job.episode_pair_bytes(cost.grid, cost.episode_walks) * walks / cost.episode_walks


def _cutting(cost: JobCost) -> float:
    """Size what is needed to cut one call's walks. One range of inputs is unpacked at a time."""
    job, ranges = cost.job, cost.parts * (len(cost.grid.bounds) - 1)
    unpacked = _CUTTING_PAIR_BYTES * job.pairs_per_walk / ranges
    return job.chunk_walks(cost.episode_walks) * (_CUTTING_NODE_BYTES * job.walk_len + unpacked)
