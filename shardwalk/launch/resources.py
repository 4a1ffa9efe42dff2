"""Works out the memory and disk that a launcher reserves for each of a job's processes."""

import math
from dataclasses import dataclass

from shardwalk.cluster.ip_list import Role
from shardwalk.errors import UserError
from shardwalk.estimate.calculator import footprint_of, graph_size
from shardwalk.graph.memory_guard import SURE_SHARE
from shardwalk.launch.spec import LaunchSpec
from shardwalk.machine import allowed_cores, allowed_memory
from shardwalk.paths import is_url
from shardwalk.sizing.job_footprint import Deployment, JobFootprint
from shardwalk.sizing.shard_footprint import MIB
from shardwalk.units import size_text

# A process is killed at its limit, so the margin is well above the estimate's known error.
_MARGIN = 1.3
# The estimate leaves out libraries that only some inputs need, such as pyarrow and s3fs.
_SLACK_BYTES = 192 * MIB
_GLANCE_EDGES = 500_000


@dataclass(frozen=True)
class ResourceRequests:
    """The MiB to reserve for one process."""

    memory: dict[Role, int]
    infer_memory: int
    spill_disk: int
    """What a graph server writes to its temporary folder while it loads."""
    infer_disk: int
    """What infer writes there, for output that goes to an object store."""


def requests_for(job: LaunchSpec, cores: int, memory: int) -> ResourceRequests:
    """Size a job whose processes have `cores` each, and whose workers may use up to `memory`."""
    try:
        size, _ = graph_size(job.config, not (job.edges and job.nodes), job.edges, job.nodes)
    except UserError as error:
        remedy = f"{error.remedy} If only the cluster has the files, pass --edges and --nodes."
        raise UserError(error.place, error.cause, remedy) from None

    def with_memory(limit: int) -> JobFootprint:
        return footprint_of(job.config, size, _deployment(job, cores, limit, one_machine=False))

    def padded(peak: int) -> int:
        return round(peak * _MARGIN + _SLACK_BYTES) // MIB

    footprint = with_memory(memory)
    peaks = {role: padded(peak) for role, peak in _peaks(footprint).items()}
    # A worker cuts its work to a share of its limit. Too tight a limit would make that work finer,
    # and so slower, than it was planned.
    while peaks[Role.WORKER] * MIB < memory and (
        with_memory(peaks[Role.WORKER] * MIB).worker < footprint.worker
    ):
        peaks[Role.WORKER] = min(round(1.1 * peaks[Role.WORKER]), math.ceil(memory / MIB))
    return ResourceRequests(
        memory=peaks,
        infer_memory=padded(footprint.infer),
        spill_disk=padded(0 if job.config.cache_dir else footprint.shard.spill),
        infer_disk=padded(footprint.output if is_url(job.config.output_dir) else 0),
    )


def require_room_here(job: LaunchSpec) -> None:
    """Refuse servers that do not fit this machine together. Each checks only its own need."""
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
    graph, parameters = job.counts[Role.GRAPH], job.counts[Role.PARAMETERS]
    return Deployment(graph, parameters, job.counts[Role.WORKER], cores, memory, one_machine)


def _peaks(job: JobFootprint) -> dict[Role, int]:
    return {
        Role.GRAPH: job.graph_server,
        Role.PARAMETERS: job.param_server,
        Role.WORKER: job.worker,
    }
