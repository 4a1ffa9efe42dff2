"""What a job costs each of its processes: memory, and roughly disk, time and traffic."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from shardwalk_core import sizing
from shardwalk_core.arrays import MESSAGE_BYTES, padded_width
from shardwalk_core.checkpoint import PART_BYTES
from shardwalk_core.footprint import MIB, NETWORK_BYTES, PROCESS_BYTES, ShardFootprint
from shardwalk_core.graph_size import GraphSize
from shardwalk_core.job import Plan
from shardwalk_core.schema import Schema
from shardwalk_core.settings import Config

# Advice leaves this share of the memory free where it can, for what the estimate misses.
_HEADROOM = 0.08


def fewest(peak: Callable[[int], int], limit: int, most: int) -> int | None:
    """The smallest count from 1 to `most` whose peak, which falls with the count, fits."""
    counts = range(1, most + 1)
    floor = peak(most)
    target = max(limit * (1 - _HEADROOM), (limit + floor) / 2)
    if floor > limit:
        return None
    return counts[bisect.bisect_left(counts, True, key=lambda count: peak(count) <= target)]


@dataclass(frozen=True)
class Deployment:
    graph_servers: int
    param_servers: int
    workers: int
    cores: int
    """Of a machine."""
    memory: int
    """Of a worker's machine. A worker cuts up its work to fit."""
    one_machine: bool = True


@dataclass(frozen=True)
class JobFootprint:
    config: Config
    graph: GraphSize
    on: Deployment
    mapped: bool = False

    def on_servers(self, graph_servers: int, param_servers: int) -> "JobFootprint":
        on = replace(self.on, graph_servers=graph_servers, param_servers=param_servers)
        return replace(self, on=on)

    def threads(self, peers: int) -> int:
        return self.config.threads or max(1, self.on.cores // (peers if self.on.one_machine else 1))

    @cached_property
    def shard(self) -> ShardFootprint:
        servers = self.on.graph_servers
        return ShardFootprint(self.graph, servers, self.threads(servers), self.mapped)

    @property
    def graph_server(self) -> int:
        chunk = min(sizing.REMOTE_CHUNK_NODES, self._episode_nodes)
        serving = self.shard.resident + 2 * chunk * 24
        return PROCESS_BYTES + NETWORK_BYTES + max(self.shard.loading, serving)

    @property
    def param_server(self) -> int:
        servers = max(1, self.on.param_servers)
        return PROCESS_BYTES + NETWORK_BYTES + self._tables(servers) + 4 * MESSAGE_BYTES

    @property
    def worker(self) -> int:
        nodes, columns = self.graph.nodes, self.config.embed_size
        rows = self._tables(1)
        if self.on.param_servers:
            units = max(self.on.workers, self._plan.least_units)
            rows = sizing.held_partition_bytes(nodes, columns, units)
        walks = self._episode_nodes * sizing.EPISODE_BYTES_PER_NODE
        return round(PROCESS_BYTES + NETWORK_BYTES + rows + walks + 16 * nodes + 32 * MIB)

    @property
    def infer(self) -> int:
        return PROCESS_BYTES + NETWORK_BYTES + 5 * min(PART_BYTES, self.checkpoint)

    @property
    def one_process(self) -> int:
        shard = ShardFootprint(self.graph, 1, self.threads(1), self.mapped)
        training = shard.resident + self._tables(1) + 16 * self.graph.nodes + 32 * MIB
        return PROCESS_BYTES + max(shard.loading, training)

    @property
    def checkpoint(self) -> int:
        row = 4 * (2 * self.config.embed_size + 1) + self.graph.id_length + 8
        return round(self.graph.nodes * row)

    def _tables(self, servers: int) -> int:
        row = 4 * (2 * padded_width(self.config.embed_size) + 1) + self.graph.id_length + 8
        saving = 3 * min(PART_BYTES, self.checkpoint // servers)
        return round(math.ceil(self.graph.nodes / servers) * row) + saving

    @cached_property
    def _plan(self) -> Plan:
        config, graph, on = self.config, self.graph, self.on
        paths = Schema.of(config).metapaths
        starts = sum(graph.types[steps[0].source] for steps in paths) or graph.nodes
        default = sizing.default_walk_times(graph.stored_edges, starts, config.walk_len)
        walks = starts * (config.walk_times or default) * (config.epochs or 1)
        if not on.param_servers:
            return sizing.local_walk_plan(walks, config.walk_len, self.threads(1))
        window = config.win_size or sizing.default_window(config.model)
        shape = (config.walk_len, window, graph.nodes, config.embed_size)
        return sizing.shared_walk_plan(walks, *shape, on.workers, on.memory)

    @property
    def _episode_nodes(self) -> int:
        return min(self._plan.total, self._plan.episode_size) * self.config.walk_len
