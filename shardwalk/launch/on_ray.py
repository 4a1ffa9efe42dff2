"""`shardwalk launch ray`: runs every role as an actor in one placement group."""

import contextlib
import math
import os
import secrets
import shlex
import signal
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.errors import JobError
from shardwalk.events import log
from shardwalk.launch.resources import requests_for
from shardwalk.launch.spec import LaunchSpec, Task, list_text
from shardwalk.launch.supervisor import MAX_RESTARTS, Supervisor
from shardwalk.launch.task import TaskSpec, release, require_same_release
from shardwalk.machine import allowed_cores, allowed_memory
from shardwalk.paths import missing_extra
from shardwalk.pipeline import Runner
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.security import TOKEN_VARIABLE, Security
from shardwalk.sizing.shard_footprint import MIB
from shardwalk.units import duration_text, size_text

Bundles = dict[Task, dict[str, float]]
# On each node, servers get this share of the cores, and workers up to that share of the memory.
_SERVERS_SHARE, _WORKERS_MEMORY = 0.25, 0.5


def describe(job: LaunchSpec) -> str:
    """Show the plan without asking Ray, as if this machine were the whole cluster."""
    bundles = _bundles(job, [{"CPU": allowed_cores(), "memory": allowed_memory()}])
    lines = ["One placement group. The CPUs are for a cluster of just this machine."]
    for task, bundle in bundles.items():
        command = shlex.join(job.argv(task.role, task.number))
        lines.append(f"  {task}: {_bundle_text(bundle)}: python {command}")
    return "\n".join([*lines, "", "# The config that each is sent", job.remote_config()[0].strip()])


def run(job: LaunchSpec, address: str | None, runner: Runner) -> RunResult:
    with _connected(address) as ray:
        from shardwalk.launch.ray_actor import ServerMoved, TaskActor

        nodes = [
            one["Resources"] for one in ray.nodes() if one["Alive"] and "CPU" in one["Resources"]
        ]
        bundles = _bundles(job, nodes or [{"CPU": 1, "memory": allowed_memory()}])
        group = ray.util.placement_group(list(bundles.values()), strategy="SPREAD")
        if not group.wait(job.config.wait_seconds):
            asked = "; ".join(f"{task}: {_bundle_text(one)}" for task, one in bundles.items())
            free = _bundle_text({"CPU": 0, "memory": 0} | ray.available_resources())
            cause = (
                f"in {duration_text(job.config.wait_seconds)} it found no room for {asked}. It "
                f"has {free} free"
            )
            raise JobError("Ray", cause, "Add a node, or use more servers so that each is smaller.")
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        actors = {
            task: ray.remote(TaskActor)
            .options(
                num_cpus=bundle["CPU"],
                memory=bundle["memory"],
                max_restarts=MAX_RESTARTS,
                max_task_retries=-1,
                max_concurrency=2,
                scheduling_strategy=strategy(group, index),
            )
            .remote()
            for index, (task, bundle) in enumerate(bundles.items())
        }
        try:
            for _ in range(MAX_RESTARTS + 1):
                with contextlib.suppress(ServerMoved):
                    return _run_in(ray, actors, job, bundles, runner)
                log.warning("a server has moved to another node. Starting every role again.")
        except ray.exceptions.RayError as error:
            raise JobError("Ray", str(error).strip().rstrip("."), "See Ray's logs.") from None
        raise JobError("Ray", "servers keep moving between nodes", "Use nodes that stay up.")


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise missing_extra("launch ray", "ray", "ray") from None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    except ConnectionError as error:
        raise JobError("Ray", str(error).rstrip("."), "Check --address.") from None
    # Ray's own handler would leave no time for a checkpoint.
    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield ray
    finally:
        ray.shutdown()


def _run_in(
    ray: Any, actors: dict[Task, Any], job: LaunchSpec, bundles: Bundles, runner: Runner
) -> RunResult:
    from shardwalk.launch.ray_actor import RayProcess

    places = {task: ray.get(actor.address.remote()) for task, actor in actors.items()}
    for task, actor in actors.items():
        require_same_release(places[task][0], ray.get(actor.release.remote()), release())
    servers = {task: "{}:{}".format(*places[task]) for task in job.servers}
    security = Security(secrets.token_hex(16))
    network = ClusterConnector(
        Cluster.parse(list_text(servers), "Ray"), security, job.config.wait_seconds
    )
    text, hidden = job.remote_config()
    environment = hidden | {TOKEN_VARIABLE: security.token}
    shared = TaskSpec(config=text, ip_list=list_text(servers), environment=environment)

    def start(task: Task) -> RayProcess:
        threads = job.config.threads or math.ceil(bundles[task]["CPU"])
        argv = [*job.argv(task.role, task.number), "--set", f"threads={threads}"]
        memory = int(bundles[task]["memory"]) if task.role is Role.WORKER else 0
        return RayProcess(
            actors[task],
            replace(shared, argv=argv, memory=memory),
            places[task][0] if task in servers else None,
        )

    hosts = {task: host for task, (host, _) in places.items()}
    return Supervisor(job, network, start, hosts).run_job(runner)


def _bundles(job: LaunchSpec, nodes: list[dict[str, float]]) -> Bundles:
    """Divide the smallest node's cores among the tasks that each node will have."""
    cores, memory = (min(node[key] for node in nodes) for key in ("CPU", "memory"))
    workers = math.ceil(job.counts[Role.WORKER] / len(nodes))
    servers = math.ceil(len(job.servers) / len(nodes))
    for_server = _reservable(_SERVERS_SHARE * cores / servers)
    for_worker = _reservable(
        min((cores - servers * for_server) / workers, job.config.threads or cores)
    )
    requests = requests_for(job, math.ceil(for_worker), int(_WORKERS_MEMORY * memory / workers))
    return {
        task: {
            "CPU": for_worker if task.role is Role.WORKER else for_server,
            "memory": requests.memory[task.role] * MIB,
        }
        for task in job.tasks
    }


def _reservable(cores: float) -> float:
    """Round down to what Ray accepts, which is a fraction only below 1."""
    return math.floor(cores) if cores >= 1 else max(0.001, math.floor(1000 * cores) / 1000)


def _bundle_text(bundle: dict[str, float]) -> str:
    return f"{bundle['CPU']:g} CPU and {size_text(bundle['memory'])}"
