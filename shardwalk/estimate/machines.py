"""Puts a job's processes on machines, and finds the fewest machines that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.sizing.job_footprint import HEADROOM, JobFootprint, fewest

Roles = Counter[str]
"""A machine's processes, counted under the names that their peaks have in `JobFootprint`."""

_LINES = {
    "graph_server": f"{{}}:{Role.GRAPH.port}",
    "param_server": f"{{}}:{Role.PARAMETERS.port} ps",
    "worker": "{} worker",
}
_HERE = "this machine"


@dataclass(frozen=True)
class Placement:
    """A job, and which of its processes run on each machine."""

    job: JobFootprint
    hosts: dict[str, Roles]

    @staticmethod
    def on_one_machine(job: JobFootprint) -> "Placement":
        on = job.on
        roles = Counter(
            graph_server=on.graph_servers, param_server=on.param_servers, worker=on.workers, infer=1
        )
        return Placement(job, {_HERE: +roles})

    def peak(self, roles: Roles) -> int:
        peaks = {role: count * getattr(self.job, role) for role, count in roles.items()}
        if roles["worker"] and self.job.fewest_workers != 1:
            # Such workers fill their machines, and have ended by the time that infer runs.
            peaks["worker"] = max(peaks["worker"], peaks.pop("infer", 0))
        return sum(peaks.values())

    @property
    def ip_list(self) -> str:
        """The ip_list.txt of a placement that has at most one process of a role on each machine."""
        return "".join(
            line.format(host) + "\n"
            for role, line in _LINES.items()
            for host, roles in self.hosts.items()
            if roles[role]
        )


def listed_machines(job: JobFootprint, cluster: Cluster) -> Placement:
    """Place a job as a list says.

    Workers beyond those listed run where the job is started, and infer runs beside the first.
    """
    hosts: dict[str, Roles] = defaultdict(Counter)
    names: dict[object, str] = {}
    for member in [*cluster.servers, *cluster.of(Role.WORKER)[: job.on.workers]]:
        address = member.address
        host = names.setdefault(min(map(str, address.ips), default=address.host), address.host)
        hosts[host][member.role.process] += 1
    if (unlisted := job.on.workers - len(cluster.of(Role.WORKER))) > 0:
        hosts["where the job is started"]["worker"] += unlisted
    next(roles for roles in hosts.values() if roles["worker"])["infer"] += 1
    return Placement(job, dict(hosts))


def smallest_placement(job: JobFootprint, memory: int) -> Placement | None:
    """Find the fewest machines of this size, or None if some process can never fit on one."""
    job = replace(job, on=replace(job.on, workers=1, one_machine=False))
    if (workers := job.fewest_workers) is None:
        return None
    job, most = job.with_workers(workers), job.config.shard_num
    graph_servers = fewest(lambda n: job.on_servers(n, 1).graph_server, memory, most)
    param_servers = fewest(lambda n: job.on_servers(1, n).param_server, memory, most)
    if not (graph_servers and param_servers):
        return None
    apart = _place(job, range(graph_servers), range(graph_servers, graph_servers + param_servers))
    if workers > 1:
        return apart if apart.job.infer <= memory else None
    if apart.job.worker + apart.job.infer > memory:
        return None
    for machines in range(max(graph_servers, param_servers), len(apart.hosts)):
        for placement in _side_by_side(job, machines):
            if max(map(placement.peak, placement.hosts.values())) <= memory * (1 - HEADROOM):
                return placement
    return apart


def _side_by_side(job: JobFootprint, machines: int) -> Iterator[Placement]:
    """Yield the ways for the roles to share this many machines. The worker is on the last."""
    every, others = range(machines), range(machines - 1)
    last = range(machines - 1, machines)
    for graph, parameters in ((others, last), (others, others), (every, every), (others, every)):
        if graph and parameters:
            yield _place(job, graph, parameters, machines - 1)


def _place(
    job: JobFootprint, graph: range, parameters: range, worker: int | None = None
) -> Placement:
    """Put the servers on the machines with these numbers. By default the workers have the next."""
    worker = parameters.stop if worker is None else worker
    places = {
        "graph_server": graph,
        "param_server": parameters,
        "worker": range(worker, worker + job.on.workers),
        "infer": [worker],
    }
    hosts = {
        f"HOST{number + 1}": Counter(role for role, numbers in places.items() if number in numbers)
        for number in range(worker + job.on.workers)
    }
    return Placement(job.on_servers(len(graph), len(parameters)), hosts)
