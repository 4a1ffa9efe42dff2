"""Runs a job's roles as processes on this machine."""

import contextlib
import dataclasses
import secrets
import shlex
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.command import OVERRIDES_VARIABLE, Flags, overrides_from_environment
from shardwalk.config.loading import find_config
from shardwalk.control import usages
from shardwalk.launch.resources import require_room_here
from shardwalk.launch.spec import LaunchSpec, Task, list_text
from shardwalk.launch.supervisor import Supervisor
from shardwalk.launch.task import LocalProcess
from shardwalk.machine import allowed_cores
from shardwalk.pipeline import Runner, finish_on_cluster
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.security import TOKEN_VARIABLE, Security
from shardwalk.training.locate import share_record_with
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_on_cluster


def free_ports(count: int, host: str = "127.0.0.1") -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def run_here(flags: Flags, job: LaunchSpec, runner: Runner) -> RunResult:
    require_room_here(job)
    addresses = (f"127.0.0.1:{port}" for port in free_ports(len(job.servers)))
    # A token is needed even here, because this machine's other users can reach loopback.
    security = Security(secrets.token_hex(16))
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch:
        ip_config = Path(scratch, "ip_list.txt")
        ip_config.write_text(list_text(dict(zip(job.servers, addresses, strict=True))))
        network = ClusterConnector(Cluster.read(ip_config), security, job.config.wait_seconds)
        flags = Flags(flags.conf, flags.overrides, ip_config)
        start = partial(_start_here, flags, job, {TOKEN_VARIABLE: security.token})
        if threads := job.config.threads:
            # Once the workers have ended, infer can have all their threads.
            threads = min(threads * job.counts[Role.WORKER], allowed_cores())
        runner = dataclasses.replace(runner, config=replace(job.config, threads=threads))
        return Supervisor(job, network, start).run_job(runner)


def run_workers_here(
    flags: Flags, job: LaunchSpec, network: ClusterConnector, runner: Runner
) -> RunResult:
    """Train on servers that are running already. A lone worker runs in this process."""
    before = usages(network)
    share_record_with(job.config, network)
    if job.counts[Role.WORKER] == 1:
        expected = max(1, len(network.cluster.of(Role.WORKER)))
        options = WorkerOptions(expected_workers=expected, run=job.run_id)
        train_on_cluster(job.config, network, options)
    else:
        with Supervisor(job, network, partial(_start_here, flags, job, {})) as supervisor:
            supervisor.train()
    return finish_on_cluster(runner, network, before)


def _start_here(
    flags: Flags, job: LaunchSpec, environment: dict[str, str], task: Task
) -> LocalProcess:
    # Any user of the machine can read a command line, so the overrides go in the environment.
    overrides = shlex.join([*overrides_from_environment(), *flags.overrides])
    threads = job.config.threads or max(1, allowed_cores() // job.counts[task.role])
    argv = [sys.executable, *job.argv(task.role, task.number), *flags.cluster_argv()]
    argv += ["--conf", str(find_config(flags.conf or "")), "--set", f"threads={threads}"]
    return LocalProcess(argv, environment | {OVERRIDES_VARIABLE: overrides})
