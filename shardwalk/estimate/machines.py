"""Puts a job's processes on machines, and finds the fewest machines that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.sizing.job_footprint import HEADROOM, JobFootprint, fewest

Roles = Counter[str]
"""Counts of processes, under the names of their peaks in a JobFootprint."""

_NAMES = {Role.GRAPH: "graph_server", Role.PARAMETERS: "param_server", Role.WORKER: "worker"}
_LINES = {
    "graph_server": f"{{}}:{Role.GRAPH.port}",
    "param_server": f"{{}}:{Role.PARAMETERS.port} ps",
    "worker": "{} worker",
}
_HERE = "this machine"


@dataclass(frozen=True)
class Placement:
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
        return sum(count * getattr(self.job, role) for role, count in roles.items())

    @property
    def ip_list(self) -> str:
        """For a layout with at most one process of each role on a machine."""
        return "".join(
            line.format(host) + "\n"
            for role, line in _LINES.items()
            for host, roles in self.hosts.items()
            if roles[role]
        )


def listed_machines(job: JobFootprint, cluster: Cluster) -> Placement:
    """Workers beyond those listed run where the job is started, and infer beside the first."""
    hosts: dict[str, Roles] = defaultdict(Counter)
    names: dict[object, str] = {}
    for member in [*cluster.servers, *cluster.of(Role.WORKER)[: job.on.workers]]:
        address = member.address
        host = names.setdefault(min(map(str, address.ips), default=address.host), address.host)
        hosts[host][_NAMES[member.role]] += 1
    if (unlisted := job.on.workers - len(cluster.of(Role.WORKER))) > 0:
        hosts["where the job is started"]["worker"] += unlisted
    next(roles for roles in hosts.values() if roles["worker"])["infer"] += 1
    return Placement(job, dict(hosts))


def smallest_layout(job: JobFootprint, memory: int) -> Placement | None:
    """None if some process is too large for a machine however the job is cut."""
    job = replace(job, on=replace(job.on, workers=1, one_machine=False))
    most = job.config.shard_num
    graph_servers = fewest(lambda n: job.on_servers(n, 1).graph_server, memory, most)
    param_servers = fewest(lambda n: job.on_servers(1, n).param_server, memory, most)
    if not (graph_servers and param_servers):
        return None
    apart = _laid_out(
        job, range(graph_servers), range(graph_servers, graph_servers + param_servers)
    )
    if apart.job.worker + apart.job.infer > memory:
        return None
    for machines in range(max(graph_servers, param_servers), len(apart.hosts)):
        for layout in _shared(job, machines):
            if max(map(layout.peak, layout.hosts.values())) <= memory * (1 - HEADROOM):
                return layout
    return apart


def _shared(job: JobFootprint, machines: int) -> Iterator[Placement]:
    """The ways to put roles side by side on this many machines. The worker is on the last."""
    every, others = range(machines), range(machines - 1)
    last = range(machines - 1, machines)
    for graph, parameters in ((others, last), (others, others), (every, every), (others, every)):
        if graph and parameters:
            yield _laid_out(job, graph, parameters, machines - 1)


def _laid_out(
    job: JobFootprint, graph: range, parameters: range, worker: int | None = None
) -> Placement:
    """The ranges number machines. By default the worker has one of its own, after those."""
    worker = parameters.stop if worker is None else worker
    places = {
        "graph_server": graph,
        "param_server": parameters,
        "worker": [worker],
        "infer": [worker],
    }
    hosts = {
        f"HOST{number + 1}": Counter(role for role, numbers in places.items() if number in numbers)
        for number in range(worker + 1)
    }
    return Placement(job.on_servers(len(graph), len(parameters)), hosts)
