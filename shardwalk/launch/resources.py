"""What the calculator says of a launched job's processes."""

from dataclasses import dataclass

from shardwalk.cluster.ip_list import Role
from shardwalk.errors import UserError
from shardwalk.estimate.calculator import footprint_of, graph_size
from shardwalk.graph.memory_guard import SURE_SHARE
from shardwalk.launch.spec import LaunchSpec
from shardwalk.machine import allowed_cores, allowed_memory
from shardwalk.sizing.job_footprint import Deployment, JobFootprint
from shardwalk.sizing.shard_footprint import MIB
from shardwalk.units import size_text

# The estimate is within this factor of the peak.
_MARGIN = 1.15
_GLANCE_EDGES = 500_000


@dataclass(frozen=True)
class Counts:
    """Stand in for a look at edge files that this machine cannot see."""

    edges: int | None = None
    nodes: int | None = None


@dataclass(frozen=True)
class ResourceRequests:
    """MiB to ask for, for one process."""

    by_role: dict[Role, int]
    infer: int


def needs_of(job: LaunchSpec, counts: Counts, cores: int, memory: int) -> ResourceRequests:
    """`cores` and `memory` are one machine's."""
    try:
        size, _ = graph_size(
            job.config, not (counts.edges and counts.nodes), counts.edges, counts.nodes
        )
    except UserError as error:
        remedy = f"{error.remedy} If only the cluster has the files, pass --edges and --nodes."
        raise UserError(error.place, error.cause, remedy) from None
    footprint = footprint_of(job.config, size, _deployment(job, cores, memory, one_machine=False))

    def asked(peak: int) -> int:
        return round(peak * _MARGIN / MIB)

    return ResourceRequests(
        {role: asked(peak) for role, peak in _peaks(footprint).items()}, asked(footprint.infer)
    )


def require_room_here(job: LaunchSpec) -> None:
    """Each process checks its own need, and only this knows that they share one machine."""
    config, limit = job.config, allowed_memory(shared=True)
    if config.min_count > 1:
        return
    size, _ = graph_size(config, True, most_edges=_GLANCE_EDGES)
    on = _deployment(job, allowed_cores(), limit, one_machine=True)

    def need() -> int:
        peaks = _peaks(footprint_of(config, size, on, mapped=bool(config.cache_dir)))
        # Workers cut their work to fit.
        return sum(job.counts[role] * peaks[role] for role in (Role.GRAPH, Role.PARAMETERS))

    if SURE_SHARE * need() <= limit:
        return
    size, _ = graph_size(config, True)
    if SURE_SHARE * need() > limit:
        cause = (
            f"the servers together need {size_text(need())} of memory, and the limit on this "
            f"machine is {size_text(limit)}"
        )
        memory = f"{limit // MIB}MiB"
        remedy = f"Use several machines: `shardwalk estimate --memory {memory}` says how many."
        raise UserError("etype2files", cause, remedy)


def _deployment(job: LaunchSpec, cores: int, memory: int, one_machine: bool) -> Deployment:
    counts = (job.counts[role] for role in (Role.GRAPH, Role.PARAMETERS, Role.WORKER))
    return Deployment(next(counts), next(counts), next(counts), cores, memory, one_machine)


def _peaks(job: JobFootprint) -> dict[Role, int]:
    return {
        Role.GRAPH: job.graph_server,
        Role.PARAMETERS: job.param_server,
        Role.WORKER: job.worker,
    }
