"""Estimates the memory, time and traffic that skip-gram adds to the graph and the tables."""

import math
from dataclasses import dataclass
from functools import cached_property

from shardwalk.arrays import MESSAGE_BYTES
from shardwalk.formats.job import Plan
from shardwalk.models.skipgram import planning
from shardwalk.models.walks import WalkStyle, walk_times
from shardwalk.sizing.job_footprint import JobFootprint
from shardwalk.sizing.limits import WALK_CACHE_BYTES
from shardwalk.sizing.shard_footprint import MIB

# One core's time for a pair, at 64 columns in a table too large for the caches, and for a step.
_NS_PER_PAIR, _NS_PER_STEP = 250, 40
_QUERY_BYTES = 14


@dataclass(frozen=True, kw_only=True)
class WalkFootprint(JobFootprint):
    """The footprint of deepwalk, node2vec and metapath2vec."""

    style: WalkStyle

    @property
    def serving(self) -> float:
        on, chunk = self.on, self._chunk_nodes(local_graph=False)
        chunks = math.ceil(self._episode_nodes / chunk / on.graph_servers)
        calls = min(chunks, max(2, self.threads(on.workers) // 4))
        # A call's walks are copied from the walker to a message, and from there to the wire.
        walks = calls * chunk * 14
        routing = calls * chunk * (4 + 80 / self.config.walk_len) * (on.graph_servers > 1)
        kept = min(WALK_CACHE_BYTES, 4 * chunk * calls) * (on.workers > 1)
        return walks + routing + kept + self._id_traffic

    @property
    def row_traffic(self) -> float:
        rows = self.graph.nodes / max(1, self.on.param_servers) / self._parts
        message = min(MESSAGE_BYTES, rows * self.config.embed_size * 4)
        return 3 * message * self.on.workers

    def training(self, local_graph: bool) -> float:
        nodes, columns = self.graph.nodes, self.config.embed_size
        threads = self.threads(self.on.workers)
        rows = planning.held_partition_bytes(nodes, columns, self._parts)
        held = rows * (
            bool(self.on.param_servers) + (planning.thread_blocks_for(nodes, columns, threads) > 1)
        )
        walks = self._episode_nodes * (6.2 if local_graph else planning.EPISODE_BYTES_PER_NODE)
        fetches = threads if local_graph else self.on.graph_servers * max(2, threads // 4)
        arriving = min(fetches * self._chunk_nodes(local_graph), self._episode_nodes) * 6
        outputs = rows / (2 << self._plan.output_shift * (self._parts > 1))
        moving = 4 * min(MESSAGE_BYTES * self.on.param_servers, outputs)
        # The 28 bytes a node are its visit rate and the tables that negatives are drawn from.
        return 4 * MIB + held + walks + arriving + moving + 28 * nodes + self._id_traffic

    @property
    def train_nanoseconds(self) -> float:
        pair = _NS_PER_PAIR * (0.5 + self.config.embed_size / 128)
        return self._walk_nodes * ((self._window + 1) * pair + _NS_PER_STEP)

    @property
    def wire_bytes(self) -> int:
        on, plan = self.on, self._plan
        walks = self._walk_nodes * (4 * on.workers + _QUERY_BYTES * (1 - 1 / on.graph_servers))
        rows = planning.episode_row_bytes(self.graph.nodes, self.config.embed_size, self._parts)
        return round(
            walks + rows * math.ceil(plan.total / plan.episode_size) * bool(on.param_servers)
        )

    @cached_property
    def _plan(self) -> Plan:
        config, graph, on = self.config, self.graph, self.on
        paths = self.style.metapaths(config)
        starts = sum(graph.types[steps[0].source] for steps in paths) or graph.nodes
        walks = starts * walk_times(config, graph.stored_edges, starts) * (config.epochs or 1)
        if not on.param_servers:
            return planning.local_walk_plan(walks, config.walk_len, graph.nodes, self.threads(1))
        shape = (config.walk_len, self._window, graph.nodes, config.embed_size)
        threads = self.threads(on.workers)
        return planning.shared_walk_plan(walks, *shape, on.workers, threads, on.memory)

    @property
    def _window(self) -> int:
        return self.style.window(self.config)

    @property
    def _parts(self) -> int:
        return max(self.on.workers, self._plan.least_units)

    @property
    def _walk_nodes(self) -> int:
        return self._plan.total * self.config.walk_len

    @property
    def _episode_nodes(self) -> int:
        return min(self._plan.total, self._plan.episode_size) * self.config.walk_len

    @property
    def _id_traffic(self) -> float:
        return 5 * min(MESSAGE_BYTES, self.graph.nodes * (self.graph.id_length + 8) / 2)

    def _chunk_nodes(self, local_graph: bool) -> float:
        most = planning.LOCAL_CHUNK_NODES if local_graph else planning.REMOTE_CHUNK_NODES
        pieces = max(self.on.graph_servers, math.ceil(self._episode_nodes / most))
        return self._episode_nodes / pieces
