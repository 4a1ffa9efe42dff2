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
from shardwalk.launch.resources import require_room_here
from shardwalk.launch.spec import LaunchSpec, Task, list_text
from shardwalk.launch.supervised import run_supervised, start_tasks
from shardwalk.launch.supervisor import LocalProcess, Supervisor
from shardwalk.machine import allowed_cores
from shardwalk.pipeline import Runner
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.security import TOKEN_VARIABLE, Security


def free_ports(count: int, host: str = "127.0.0.1") -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def run_here(flags: Flags, job: LaunchSpec, runner: Runner) -> RunResult:
    require_room_here(job)
    servers = [task for task in job.tasks if task.role is not Role.WORKER]
    addresses = (f"127.0.0.1:{port}" for port in free_ports(len(servers)))
    # A token is needed even here, because this machine's other users can reach loopback.
    security = Security(secrets.token_hex(16))
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch:
        ip_config = Path(scratch, "ip_list.txt")
        ip_config.write_text(list_text(dict(zip(servers, addresses, strict=True))))
        network = ClusterConnector(Cluster.read(ip_config), security, job.config.wait_seconds)
        flags = Flags(flags.conf, flags.overrides, ip_config)
        start = partial(start_here, flags, job, {TOKEN_VARIABLE: security.token})
        if threads := job.config.threads:
            # Once the workers have ended, infer can have all their threads.
            threads = min(threads * job.counts[Role.WORKER], allowed_cores())
        runner = dataclasses.replace(runner, config=replace(job.config, threads=threads))
        return run_supervised(job, runner, network, start)


def run_workers_here(flags: Flags, job: LaunchSpec, network: ClusterConnector) -> None:
    workers = [task for task in job.tasks if task.role is Role.WORKER]
    with Supervisor() as supervisor:
        start_tasks(supervisor, job, workers, network, partial(start_here, flags, job, {}))
        supervisor.wait_for_workers()


def start_here(
    flags: Flags, job: LaunchSpec, environment: dict[str, str], task: Task
) -> LocalProcess:
    # Any user of the machine can read a command line, so the overrides go in the environment.
    overrides = shlex.join([*overrides_from_environment(), *flags.overrides])
    threads = job.config.threads or max(1, allowed_cores() // job.counts[task.role])
    argv = [sys.executable, *job.argv(task.role, task.number), *flags.cluster_argv()]
    argv += ["--conf", str(find_config(flags.conf or "")), "--set", f"threads={threads}"]
    return LocalProcess(argv, environment | {OVERRIDES_VARIABLE: overrides})
