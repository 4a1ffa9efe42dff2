"""Runs a job's tasks under the supervisor, wherever they are placed, and then infers."""

from collections.abc import Callable, Iterable
from functools import partial

from shardwalk.cluster.ip_list import Role
from shardwalk.command import log_path
from shardwalk.events import log
from shardwalk.launch.spec import LaunchSpec, Task
from shardwalk.launch.supervisor import Process, Running, Supervisor
from shardwalk.pipeline import Runner, finish_on_cluster
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.training.locate import share_record_with

Starter = Callable[[Task], Running]


def run_supervised(
    job: LaunchSpec,
    runner: Runner,
    network: ClusterConnector,
    start: Starter,
    hosts: dict[Task, str] | None = None,
) -> RunResult:
    """`hosts` is for tasks that run on other machines. Infer runs in this process."""
    log.info("Each process keeps a log in %s", log_path(job.config, "run").parent)
    workers = [task for task in job.tasks if task.role is Role.WORKER]
    servers = [task for task in job.tasks if task.role is not Role.WORKER]
    with Supervisor() as supervisor:
        start_tasks(supervisor, job, servers, network, start, hosts)
        # A warm start must know of any rollback that was made while no server ran.
        supervisor.keeping_servers_up(partial(share_record_with, job.config, network))
        start_tasks(supervisor, job, workers, network, start, hosts)
        supervisor.wait_for_workers()
        return supervisor.keeping_servers_up(partial(finish_on_cluster, runner, network))


def start_tasks(
    supervisor: Supervisor,
    job: LaunchSpec,
    tasks: Iterable[Task],
    network: ClusterConnector,
    start: Starter,
    hosts: dict[Task, str] | None = None,
) -> None:
    for task in tasks:
        is_worker = task.role is Role.WORKER
        name = f"{task} on {hosts[task]}" if hosts else str(task)
        supervisor.start(
            Process(
                name if is_worker else str(network.cluster.server(task.role, task.number)),
                partial(start, task),
                log_path(job.config, task.log_name),
                is_worker=is_worker,
                is_shown=task == Task(Role.WORKER, 0),
                stops_first=is_worker or task == Task(Role.PARAMETERS, 0),
                is_remote=bool(hosts),
            )
        )
