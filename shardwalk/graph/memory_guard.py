"""Stops a load that will not fit, while it can still say why."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.machine import allowed_cores, allowed_memory, is_held_in_memory
from shardwalk.models.skipgram.footprint import WalkFootprint
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.job_footprint import Deployment, JobFootprint, fewest
from shardwalk.sizing.limits import is_skip_gram
from shardwalk.sizing.shard_footprint import PROCESS_BYTES
from shardwalk.units import count_text, plural, size_text

# A projection may be off, so it stops a load only when this share of it would not fit.
SURE_SHARE = 0.8


@dataclass(frozen=True)
class SpillFolder:
    path: Path
    setting: str
    """What chose it."""


class MemoryGuard:
    """One process's limits. With `trains`, it is to hold the model as well as the graph."""

    def __init__(
        self, config: Config, servers: int, trains: bool, mapped: bool, spills: SpillFolder
    ) -> None:
        self._config, self._trains, self._mapped, self.spills = config, trains, mapped, spills
        self._limit = allowed_memory()
        self._on = Deployment(servers, 0, 1, allowed_cores(), self._limit, one_machine=False)
        self._spills_in_memory = is_held_in_memory(spills.path)
        self._free_disk = shutil.disk_usage(spills.path).free

    def may_hold(self, size: GraphSize) -> bool:
        """For a size that is only projected."""
        job = self._job(size)
        if self._config.min_count > 1:
            # What will be left is not known until all has been read.
            return PROCESS_BYTES + job.shard.reading <= self._limit
        return (
            SURE_SHARE * self._need(job) <= self._limit
            and SURE_SHARE * self._disk(job) <= self._free_disk
        )

    def require(self, size: GraphSize) -> None:
        self.require_memory(size)
        if (need := self._disk(self._job(size))) > self._free_disk:
            cause = (
                f"loading about {count_text(size.edges)} edges needs {size_text(need)} of disk, "
                f"and {size_text(self._free_disk)} is free"
            )
            raise UserError(self.spills.path, cause, "Set cache_dir to a folder with more room.")

    def require_memory(self, size: GraphSize) -> None:
        job = self._job(size)
        if (need := self._need(job)) <= self._limit:
            return
        servers = self._on.graph_servers
        who = f"each of {servers} graph servers" if servers > 1 else "one graph server"
        who = "one process" if self._trains else who
        cause = (
            f"for about {count_text(size.edges)} edges and {count_text(size.nodes)} nodes, {who} "
            f"needs {size_text(need)} of memory, and the limit here is {size_text(self._limit)}"
        )
        raise UserError("etype2files", cause, " ".join(self._remedies(job)))

    def _job(self, size: GraphSize) -> JobFootprint:
        # A gradient model cuts its own work to fit, so here only its tables count.
        kind = WalkFootprint if is_skip_gram(self._config) else JobFootprint
        return kind(self._config, size, self._on, self._mapped)

    def _need(self, job: JobFootprint) -> int:
        own = job.one_process if self._trains else job.graph_server
        return (
            max(own, PROCESS_BYTES + job.shard.loading + self._disk(job))
            if self._spills_in_memory
            else own
        )

    def _disk(self, job: JobFootprint) -> int:
        return job.shard.spill + job.shard.at_rest * self._mapped

    def _remedies(self, job: JobFootprint) -> list[str]:
        shards, limit = self._config.shard_num, self._limit
        graph_servers = fewest(lambda n: job.on_servers(n, 0).graph_server, limit, shards)
        param_servers = fewest(lambda n: job.on_servers(1, n).param_server, limit, shards)
        remedies = []
        if self._spills_in_memory:
            remedies.append(
                f"Of that, {size_text(self._disk(job))} is files in {self.spills.path}, which is "
                "held in memory, so set cache_dir to a folder on a disk."
            )
        if graph_servers is None:
            floor = size_text(job.on_servers(shards, 0).graph_server)
            remedies.append(
                f"No count of servers fits, because each numbers every node: allow each {floor}."
            )
        else:
            servers = plural(graph_servers, "graph server")
            if self._trains and param_servers:
                servers += f" and {plural(param_servers, 'parameter server')}"
            remedies.append(f"It fits on {servers}, with this much memory for each.")
        mapped = replace(job, mapped=True)
        if not (self._mapped or self._spills_in_memory) and self._need(mapped) <= limit:
            remedies.append("Or set cache_dir, to run from disk.")
        return [*remedies, "`shardwalk estimate --memory` lays out a cluster."]
