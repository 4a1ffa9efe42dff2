"""`shardwalk run`: runs a job in this process, on a new local cluster, or on a standing one."""

import secrets
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import DEFAULT_LIST, Role
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.graph.admission import second_worker
from shardwalk.models.registry import splits_columns, validate
from shardwalk.pipeline import Runner, finish_on_cluster, launched, run_job
from shardwalk.result import RunResult
from shardwalk.training.locate import share_record_with
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_on_cluster

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector


@dataclass(frozen=True)
class RoleCounts:
    """The counts of roles that the user asked for."""

    graph_servers: int | None = None
    param_servers: int | None = None
    workers: int | None = None


def run(flags: Flags, counts: RoleCounts) -> RunResult:
    config = flags.config(check=validate)
    if network := flags.resolve_cluster(config):
        if counts.graph_servers or counts.param_servers:
            remedy = "Leave out --graph_servers and --param_servers."
            raise UserError(
                flags.ip_config or "the environment",
                "the list already says which servers there are",
                remedy,
            )
        return launched(
            config, partial(_run_on_standing_cluster, flags, config, network, counts.workers or 1)
        )
    if counts != RoleCounts():
        return launched(config, partial(_run_on_new_cluster, flags, config, counts))
    if DEFAULT_LIST.exists():
        log.info("Running in one process. To use %s, pass it as --ip_config.", DEFAULT_LIST)
    return launched(config, partial(_run_alone, flags, config), is_alone=True)


def _run_alone(flags: Flags, config: Config) -> RunResult:
    return run_job(Runner(config, flags.command_line("shardwalk infer")))


def _run_on_new_cluster(flags: Flags, config: Config, counts: RoleCounts) -> RunResult:
    from shardwalk.launch.local import run_here, run_team_here
    from shardwalk.launch.spec import LaunchSpec

    workers = counts.workers or 1
    if splits_columns(config) and counts == RoleCounts(workers=workers):
        return _run_alone(flags, config) if workers == 1 else run_team_here(flags, config, workers)
    param_servers = 1 if counts.param_servers is None else counts.param_servers
    if workers > 1 and not param_servers:
        raise second_worker("--param_servers 0", f"--workers is {workers}")
    return run_here(flags, LaunchSpec.of(config, counts.graph_servers or 1, param_servers, workers))


def _run_on_standing_cluster(
    flags: Flags, config: Config, network: "ClusterConnector", workers: int
) -> RunResult:
    from shardwalk.control import usages
    from shardwalk.launch.local import run_workers_here
    from shardwalk.launch.spec import LaunchSpec

    if workers > 1 and not network.cluster.of(Role.PARAMETERS):
        raise second_worker(flags.ip_config, f"--workers is {workers}")
    before = usages(network)
    share_record_with(config, network)
    if workers == 1:
        expected = max(1, len(network.cluster.of(Role.WORKER)))
        train_on_cluster(
            config, network, WorkerOptions(expected_workers=expected, run=secrets.token_hex(8))
        )
    else:
        run_workers_here(flags, LaunchSpec.of_list(config, network.cluster, workers), network)
    return finish_on_cluster(config, network, before, flags.command_line("shardwalk infer"))
