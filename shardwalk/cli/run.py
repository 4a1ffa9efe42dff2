"""`shardwalk run`: runs a job in this process, on a new local cluster, or on a standing one."""

from functools import partial

from shardwalk.cli.flags import job_config
from shardwalk.cluster.ip_list import DEFAULT_LIST
from shardwalk.command import Flags
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.pipeline import launched, run_job
from shardwalk.result import RunResult


def run(
    flags: Flags, graph_servers: int | None, param_servers: int | None, workers: int | None
) -> RunResult:
    config, command = job_config(flags), flags.command_line("shardwalk infer")
    network = flags.resolve_cluster(config)
    if not (network or graph_servers or workers or param_servers is not None):
        if DEFAULT_LIST.exists():
            log.info("Running in one process. To use %s, pass it as --ip_config.", DEFAULT_LIST)
        return launched(config, command, run_job)

    # A job in one process does without gRPC, which these import.
    from shardwalk.launch.local import run_here, run_workers_here
    from shardwalk.launch.spec import LaunchSpec

    if network is None:
        param_servers = 1 if param_servers is None else param_servers
        job = LaunchSpec.of(config, graph_servers or 1, param_servers, workers or 1)
        return launched(config, command, partial(run_here, flags, job))
    if graph_servers or param_servers:
        cause = "the list already says which servers there are"
        remedy = "Leave out --graph_servers and --param_servers."
        raise UserError(flags.ip_config or "the environment", cause, remedy)
    job = LaunchSpec.of_list(config, network.cluster, workers or 1)
    return launched(config, command, partial(run_workers_here, flags, job, network))
