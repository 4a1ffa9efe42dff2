"""Refuses a load that will not fit in memory or on disk, before the system kills the process."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shardwalk.config.graph import GraphOptions
from shardwalk.errors import UserError
from shardwalk.machine import allowed_cores, allowed_memory, is_held_in_memory
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.job_footprint import SERVER_BYTES, Deployment, JobFootprint, fewest
from shardwalk.sizing.shard_footprint import PROCESS_BYTES, ShardFootprint
from shardwalk.units import count_text, plural, size_text

Footprint = Callable[[GraphSize, Deployment, bool], JobFootprint]
"""Gives a model's cost for a graph, a deployment, and whether the graph is memory-mapped."""

# A projected size may be wrong, so it stops a load only when this share of it would not fit.
SURE_SHARE = 0.8


@dataclass(frozen=True)
class SpillFolder:
    """The folder for a load's temporary files, and the setting that chose it."""

    path: Path
    setting: str


class MemoryGuard:
    """Compares what a graph needs with this process's limits.

    With a `footprint`, the model's needs count too. `servers` is the number of graph servers, or
    None in a process that holds the whole graph and trains on it. `readers` of them share the
    reading.
    """

    def __init__(
        self,
        options: GraphOptions,
        servers: int | None,
        footprint: Footprint | None,
        mapped: bool,
        spills: SpillFolder,
        readers: int,
    ) -> None:
        self._options, self._footprint, self._mapped = options, footprint, mapped
        self.servers, self._trains = servers or 1, servers is None and footprint is not None
        self.spills, self._readers = spills, readers
        self._limit, self._cores = allowed_memory(), allowed_cores()
        self._spills_in_memory = is_held_in_memory(spills.path)
        self._free_disk = shutil.disk_usage(spills.path).free

    def may_hold(self, size: GraphSize) -> bool:
        """Whether a graph of this projected size has a chance of fitting."""
        if self._options.min_count > 1:
            # What min_count will leave is not known until everything has been read.
            return PROCESS_BYTES + self._shard(size, self.servers).reading <= self._limit
        return (
            SURE_SHARE * self._memory(size, self._mapped) <= self._limit
            and SURE_SHARE * self._disk(size) <= self._free_disk
        )

    def has_disk_for_two(self, size: GraphSize) -> bool:
        """Whether the logs can stay on the disk for a second graph."""
        return not self._spills_in_memory and 2 * self._disk(size) <= self._free_disk

    def require(self, size: GraphSize) -> None:
        """Raises a UserError unless the graph fits in memory, and its spills fit on the disk."""
        self.require_memory(size)
        if (need := self._disk(size)) > self._free_disk:
            cause = (
                f"loading about {count_text(size.edges)} edges needs {size_text(need)} of disk, "
                f"and {size_text(self._free_disk)} is free"
            )
            raise UserError(self.spills.path, cause, "Set cache_dir to a folder with more room.")

    def require_memory(self, size: GraphSize) -> None:
        if (need := self._memory(size, self._mapped)) <= self._limit:
            return
        who = f"each of {self.servers} graph servers" if self.servers > 1 else "one graph server"
        who = "one process" if self._trains else who
        cause = (
            f"for about {count_text(size.edges)} edges and {count_text(size.nodes)} nodes, {who} "
            f"needs {size_text(need)} of memory, and the limit here is {size_text(self._limit)}"
        )
        raise UserError("etype2files", cause, " ".join(self._remedies(size)))

    def _shard(self, size: GraphSize, servers: int, mapped: bool = False) -> ShardFootprint:
        return ShardFootprint(size, servers, self._options.threads or self._cores, mapped)

    def _job(
        self, size: GraphSize, graph_servers: int, param_servers: int, mapped: bool
    ) -> JobFootprint:
        assert self._footprint is not None
        on = Deployment(graph_servers, param_servers, 1, self._cores, self._limit, False)
        return self._footprint(size, on, mapped)

    def _server_memory(self, size: GraphSize, servers: int, mapped: bool) -> int:
        if self._footprint is None:
            return SERVER_BYTES + self._shard(size, servers, mapped).loading
        return self._job(size, servers, 0, mapped).graph_server

    def _memory(self, size: GraphSize, mapped: bool) -> int:
        if self._trains:
            need = self._job(size, 1, 0, mapped).one_process
        else:
            need = self._server_memory(size, self.servers, mapped)
        if not self._spills_in_memory:
            return need
        loading = self._shard(size, self.servers, mapped).loading
        return max(need, PROCESS_BYTES + loading + self._disk(size))

    def _disk(self, size: GraphSize) -> int:
        shard = self._shard(size, self.servers)
        return shard.spill_among(self._readers) + (shard.at_rest if self._mapped else 0)

    def _remedies(self, size: GraphSize) -> list[str]:
        shards, limit, mapped = self._options.shard_num, self._limit, self._mapped
        remedies = []
        if self._spills_in_memory:
            remedies.append(
                f"Of that, {size_text(self._disk(size))} is files in {self.spills.path}, which is "
                "held in memory, so set cache_dir to a folder on a disk."
            )
        if self._trains and (remedy := self._job(size, 1, 1, mapped).worker_remedy):
            # More servers would not help a worker that has a part of every row.
            remedies.append(remedy)
        elif graph_servers := fewest(lambda n: self._server_memory(size, n, mapped), limit, shards):
            servers = plural(graph_servers, "graph server")
            if self._trains and (
                count := fewest(lambda n: self._job(size, 1, n, mapped).param_server, limit, shards)
            ):
                servers += f" and {plural(count, 'parameter server')}"
                if (workers := self._job(size, 1, count, mapped).fewest_workers or 1) > 1:
                    servers += f", for {workers} workers"
            remedies.append(f"It fits on {servers}, with this much memory for each.")
        else:
            floor = size_text(self._server_memory(size, shards, mapped))
            remedies.append(f"No count of servers fits: allow each {floor}.")
        if not (mapped or self._spills_in_memory) and self._memory(size, mapped=True) <= limit:
            remedies.append("Or set cache_dir, to run from disk.")
        return [*remedies, "`shardwalk estimate --memory` lays out a cluster."]
