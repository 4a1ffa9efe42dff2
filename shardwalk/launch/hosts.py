"""Runs a job on the hosts of an ip_list.txt, through a command such as ssh or srun."""

import contextlib
import dataclasses
import logging
import secrets
import shlex
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from shardwalk.cluster.ip_list import Cluster, Role, require_open_port
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.errors import JobError, UserError
from shardwalk.events import Event, log
from shardwalk.launch.agent import READY
from shardwalk.launch.remote_process import RemoteProcess
from shardwalk.launch.spec import LaunchSpec, Task
from shardwalk.launch.supervisor import Supervisor
from shardwalk.launch.task import CONNECTION_FAILED, TaskSpec
from shardwalk.pipeline import Runner
from shardwalk.result import RunResult
from shardwalk.rpc.security import TOKEN_VARIABLE
from shardwalk.small_files import read_typed_file

# There are few retries, because a host may lock out a user whose logins keep failing.
_RETRY_PAUSES = (2.0, 8.0)


class OnHosts:
    """A job whose tasks are placed on hosts. `agent_argv` gives the command that reaches a host.

    Under the `moved` config keys, paths are made relative to the hosts' working folder.
    `worker_memory` is the bytes by which each worker sizes its work, or 0 for all that it sees.
    """

    def __init__(
        self,
        flags: Flags,
        config: Config,
        workers: int | None,
        agent_argv: Callable[[str], list[str]],
        folder: str,
        moved: Sequence[str] = (),
        worker_memory: int = 0,
    ) -> None:
        assert flags.ip_config is not None
        network = flags.network(config)
        token = network.security.token or secrets.token_hex(16)
        security = dataclasses.replace(network.security, token=token)
        self._network = dataclasses.replace(network, security=security)
        self._agent_argv, self._worker_memory = agent_argv, worker_memory
        cluster, for_workers = network.cluster, _worker_hosts(network.cluster)
        self.job = LaunchSpec.of_list(config, cluster, workers or len(for_workers))
        self._hosts = {
            task: for_workers[task.number % len(for_workers)]
            if task.role is Role.WORKER
            else cluster.server(task.role, task.number).address.host
            for task in self.job.tasks
        }
        text, hidden = self.job.remote_config(moved)
        self._shared = TaskSpec(
            folder=folder,
            config=text,
            ip_list=read_typed_file(flags.ip_config),
            environment=hidden | {TOKEN_VARIABLE: token},
        )

    def __str__(self) -> str:
        lines = [self._ports_to_open()]
        for host in dict.fromkeys(self._hosts.values()):
            lines += ["", shlex.join(self._agent_argv(host))]
            tasks = (task for task, at in self._hosts.items() if at == host)
            lines += [f"  {task}: python {shlex.join(self._argv(task))}" for task in tasks]
        return "\n".join(
            [*lines, "", "# The config that each is sent", self._shared.config.strip()]
        )

    def run(self, runner: Runner) -> RunResult:
        log.info("%s", self._ports_to_open())
        with ThreadPoolExecutor(32) as calls:
            list(calls.map(self._check_with_retries, dict.fromkeys(self._hosts.values())))
        return Supervisor(self.job, self._network, self._start, self._hosts).run_job(runner)

    def _ports_to_open(self) -> str:
        addresses = ", ".join(str(member.address) for member in self._network.cluster.servers)
        return f"These TCP ports must be open to the other hosts and to this machine: {addresses}"

    def _argv(self, task: Task) -> list[str]:
        tls_dir = self._network.security.tls_dir
        return self.job.argv(task.role, task.number) + ["--tls_dir", str(tls_dir)] * bool(tls_dir)

    def _start(self, task: Task) -> RemoteProcess:
        host = self._hosts[task]
        peers = sum(at == host and other.role is task.role for other, at in self._hosts.items())
        spec = replace(
            self._shared,
            argv=self._argv(task),
            environment=self._shared.environment | {"LOCAL_WORLD_SIZE": str(peers)},
            memory=self._worker_memory if task.role is Role.WORKER else 0,
        )
        return RemoteProcess(self._agent_argv(host), spec)

    def _check_with_retries(self, host: str) -> None:
        for pause in _RETRY_PAUSES:
            try:
                return self._check(host)
            except JobError as error:
                log.info("%s: %s. Trying again in %g s.", error.place, error.cause, pause)
                time.sleep(pause)
        return self._check(host)

    def _check(self, host: str) -> None:
        """Check that the host has this release, and that its ports are free and can be reached."""
        members = [one for one in self._network.cluster.servers if one.address.host == host]
        spec = TaskSpec(folder=self._shared.folder, host=host, ip_list=self._shared.ip_list)
        agent, said = RemoteProcess(self._agent_argv(host), spec), []
        with contextlib.ExitStack() as stack:
            stack.callback(agent.wait)
            stack.callback(agent.kill)
            for event in map(Event.decode, agent.lines()):
                if event.text == READY:
                    for member in members:
                        address = member.address.resolved(member.place, 0)
                        require_open_port(dataclasses.replace(member, address=address))
                    return
                said.append(event)
        code = agent.poll() or 0
        if errors := [event.text for event in said if event.level >= logging.ERROR]:
            kind = UserError if code == UserError.exit_code else JobError
            raise kind(host, errors[0].rstrip("."), "Nothing was started.")
        last_lines = " ".join(event.text for event in said[-3:]).rstrip(".")
        if code == CONNECTION_FAILED or code < 0:
            remedy = (
                f"Check that `{self._agent_argv(host)[0]} {host}` works with no question asked."
            )
            raise JobError(host, f"the connection failed: {last_lines}", remedy)
        remedy = "Install Shardwalk there, and name that environment's interpreter with --python."
        raise UserError(host, f"Shardwalk cannot be started there: {last_lines}", remedy)


def _worker_hosts(cluster: Cluster) -> list[str]:
    """Choose the listed hosts, or else those with a parameter server, or else the first."""
    if listed := cluster.of(Role.WORKER):
        return [member.address.host for member in listed]
    beside = cluster.of(Role.PARAMETERS) or cluster.servers[:1]
    return list(dict.fromkeys(member.address.host for member in beside))
