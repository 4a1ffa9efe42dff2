"""A job on the hosts of an ip_list.txt, through any command that runs a program on a host."""

import contextlib
import logging
import secrets
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.diagnostics.check import require_open_port
from shardwalk.errors import JobError, UserError
from shardwalk.events import Event, log
from shardwalk.launch.agent import READY, TaskSpec
from shardwalk.launch.remote_process import RemoteProcess
from shardwalk.launch.spec import LaunchSpec, Task
from shardwalk.launch.supervised import run_supervised
from shardwalk.launch.supervisor import CONNECTION_FAILED
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.security import TOKEN_VARIABLE
from shardwalk.small_files import read_typed_file

Reach = Callable[[str], list[str]]
"""The command that runs the agent on a host."""


@dataclass(frozen=True)
class OnHosts:
    job: LaunchSpec
    network: ClusterConnector
    hosts: dict[Task, str]
    reach: Reach
    order: TaskSpec
    """What all tasks' orders share."""

    @staticmethod
    def plan(
        flags: Flags,
        config: Config,
        workers: int | None,
        reach: Reach,
        folder: str,
        moved: list[str],
    ) -> "OnHosts":
        assert flags.ip_config is not None
        network = flags.network(config)
        cluster = network.cluster
        security = replace(network.security, token=network.security.token or secrets.token_hex(16))
        places = _worker_hosts(cluster)
        job = LaunchSpec.of_list(config, cluster, workers or len(places))
        hosts = {
            task: places[task.number % len(places)]
            if task.role is Role.WORKER
            else cluster.server(task.role, task.number).address.host
            for task in job.tasks
        }
        order = TaskSpec(
            folder=folder,
            config=job.config_text(moved),
            ip_list=read_typed_file(flags.ip_config),
            environment={TOKEN_VARIABLE: security.token},
        )
        return OnHosts(job, replace(network, security=security), hosts, reach, order)

    def __str__(self) -> str:
        lines = [self._ports_to_open()]
        for host in dict.fromkeys(self.hosts.values()):
            lines += ["", shlex.join(self.reach(host))]
            tasks = (task for task, at in self.hosts.items() if at == host)
            lines += [f"  {task}: python {shlex.join(self._words(task))}" for task in tasks]
        return "\n".join([*lines, "", "# The config that each is sent", self.order.config.rstrip()])

    def run(self) -> RunResult:
        log.info("%s", self._ports_to_open())
        with ThreadPoolExecutor(32) as calls:
            list(calls.map(self._check, dict.fromkeys(self.hosts.values())))
        return run_supervised(self.job, self.network, self._start, self.hosts)

    def _ports_to_open(self) -> str:
        addresses = ", ".join(str(member.address) for member in self.network.cluster.servers)
        return f"These TCP ports must be open to the other hosts and to this machine: {addresses}"

    def _words(self, task: Task) -> list[str]:
        tls_dir = self.network.security.tls_dir
        return self.job.words(task.role, task.number) + ["--tls_dir", str(tls_dir)] * bool(tls_dir)

    def _start(self, task: Task) -> RemoteProcess:
        host = self.hosts[task]
        peers = sum(at == host and other.role is task.role for other, at in self.hosts.items())
        environment = self.order.environment | {"LOCAL_WORLD_SIZE": str(peers)}
        return RemoteProcess(
            self.reach(host), self.order.changed(words=self._words(task), environment=environment)
        )

    def _check(self, host: str) -> None:
        """The host has this release, and its ports are free and can be reached."""
        members = [one for one in self.network.cluster.servers if one.address.host == host]
        ports = [str(member.address) for member in members]
        agent, said = (
            RemoteProcess(self.reach(host), TaskSpec(folder=self.order.folder, ports=ports)),
            [],
        )
        with contextlib.ExitStack() as stack:
            stack.callback(agent.wait)
            stack.callback(agent.kill)
            for event in map(Event.decode, agent.lines()):
                if event.text == READY:
                    for member in members:
                        require_open_port(member)
                    return
                said.append(event)
        if errors := [event.text for event in said if event.level >= logging.ERROR]:
            raise UserError(host, errors[0].rstrip("."), "Nothing was started.")
        last_words = " ".join(event.text for event in said[-3:]).rstrip(".")
        if agent.poll() == CONNECTION_FAILED:
            remedy = f"Check that `{self.reach(host)[0]} {host}` works with no question asked."
            raise JobError(host, f"the connection failed: {last_words}", remedy)
        remedy = "Install Shardwalk there, and name that environment's interpreter with --python."
        raise UserError(host, f"Shardwalk cannot be started there: {last_words}", remedy)


def _worker_hosts(cluster: Cluster) -> list[str]:
    """Those listed, or else each that has a parameter server, or else the first."""
    if listed := cluster.of(Role.WORKER):
        return [member.address.host for member in listed]
    beside = cluster.of(Role.PARAMETERS) or cluster.servers[:1]
    return list(dict.fromkeys(member.address.host for member in beside))
