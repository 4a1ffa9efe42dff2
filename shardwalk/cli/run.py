"""`shardwalk run`: runs a job in this process, on a new local cluster, or on a standing one."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import DEFAULT_LIST, Role
from shardwalk.command import Flags
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.graph.admission import second_worker
from shardwalk.models.registry import validate
from shardwalk.pipeline import Runner, finish_on_cluster, launched, run_job
from shardwalk.result import RunResult
from shardwalk.training.locate import share_record_with
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_on_cluster

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector


def run(
    flags: Flags, graph_servers: int | None, param_servers: int | None, workers: int | None
) -> RunResult:
    config = flags.config(check=validate)
    start: Callable[[Runner], RunResult] = run_job
    if network := flags.resolve_cluster(config):
        if graph_servers or param_servers:
            cause = "the list already says which servers there are"
            remedy = "Leave out --graph_servers and --param_servers."
            raise UserError(flags.ip_config or "the environment", cause, remedy)
        start = partial(_run_on_standing_cluster, flags, network, workers or 1)
    elif graph_servers or workers or param_servers is not None:
        start = partial(_run_on_new_cluster, flags, graph_servers, param_servers, workers or 1)
    elif DEFAULT_LIST.exists():
        log.info("Running in one process. To use %s, pass it as --ip_config.", DEFAULT_LIST)
    return launched(config, flags.command_line("shardwalk infer"), start)


def _run_on_new_cluster(
    flags: Flags, graph_servers: int | None, param_servers: int | None, workers: int, runner: Runner
) -> RunResult:
    from shardwalk.launch.local import run_here
    from shardwalk.launch.spec import LaunchSpec

    param_servers = 1 if param_servers is None else param_servers
    if workers > 1 and not param_servers:
        raise second_worker("--param_servers 0", f"--workers is {workers}")
    job = LaunchSpec.of(runner.config, graph_servers or 1, param_servers, workers)
    return run_here(flags, job, runner)


def _run_on_standing_cluster(
    flags: Flags, network: "ClusterConnector", workers: int, runner: Runner
) -> RunResult:
    from shardwalk.control import usages
    from shardwalk.launch.local import run_workers_here
    from shardwalk.launch.spec import LaunchSpec

    if workers > 1 and not network.cluster.of(Role.PARAMETERS):
        raise second_worker(flags.ip_config, f"--workers is {workers}")
    config, before = runner.config, usages(network)
    share_record_with(config, network)
    if workers == 1:
        expected = max(1, len(network.cluster.of(Role.WORKER)))
        options = WorkerOptions(expected_workers=expected, run=secrets.token_hex(8))
        train_on_cluster(config, network, options)
    else:
        run_workers_here(flags, LaunchSpec.of_list(config, network.cluster, workers), network)
    return finish_on_cluster(runner, network, before)
