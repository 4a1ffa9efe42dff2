"""The answer of `shardwalk estimate`, as JSON and as text. Its field names are the JSON's."""

from itertools import groupby

import msgspec

from shardwalk.units import count_text, duration_text, plural, size_text

_ROLES = {
    "graph_server": "graph server",
    "param_server": "parameter server",
    "aggregator": "aggregator",
    "worker": "worker",
    "infer": "infer",
}


class RolePeak(msgspec.Struct, frozen=True):
    """How many processes have one role, and the peak memory of each."""

    count: int
    peak_bytes: int


class Machine(msgspec.Struct, frozen=True):
    """One machine's processes by role, and the sum of their peaks."""

    host: str
    processes: dict[str, int]
    peak_bytes: int


class Disk(msgspec.Struct, frozen=True):
    """The most disk that each kind of file takes."""

    spill_bytes: int
    cache_bytes: int
    checkpoint_bytes: int
    output_bytes: int


class Projection(msgspec.Struct, frozen=True):
    """Rough time and traffic, for machines with this many cores."""

    cores: int
    load_seconds: int
    train_seconds: int
    wire_bytes: int


class Size(msgspec.Struct, frozen=True):
    """Training on so many machines. `efficiency` is the speed of each, against one alone."""

    machines: int
    train_seconds: float
    efficiency: float
    limit: str
    bytes_per_pair: float


class Scaling(msgspec.Struct, frozen=True):
    """How training speeds up with more machines of one kind."""

    cores: int
    gbit: float
    memory_bytes: int
    sizes: list[Size]

    @property
    def lines(self) -> list[str]:
        return [
            f"Training on machines of {plural(self.cores, 'core')}, {size_text(self.memory_bytes)} "
            f"and {self.gbit:g} Gbit/s that each run every role, if the job fits on them",
            *(
                f"{duration_text(one.train_seconds):>11}  on {one.machines}: {one.efficiency:.0%} "
                f"efficient, {one.bytes_per_pair:.1f} bytes a pair, limited by the {one.limit}"
                for one in self.sizes
            ),
        ]


class Proposal(msgspec.Struct, frozen=True):
    """The smallest cluster that fits, and an ip_list.txt for it."""

    machines: list[Machine]
    ip_list: str


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """The whole answer. `basis` says what the graph's size was taken from."""

    model: str
    dim: int
    edges: int
    stored_edges: int
    nodes: int
    basis: str
    graph_server: RolePeak
    param_server: RolePeak
    aggregator: RolePeak
    worker: RolePeak
    infer: RolePeak
    total_bytes: int
    one_process_bytes: int
    machines: list[Machine]
    disk: Disk
    projection: Projection
    scaling: Scaling | None
    memory_bytes: int | None
    proposal: Proposal | None
    remedy: str = ""
    """A change of the model that would let a cluster of such machines fit."""

    def __str__(self) -> str:
        graph = (
            f"{self.model} in {self.dim} dimensions, on {count_text(self.edges)} edges "
            f"({count_text(self.stored_edges)} stored) and {count_text(self.nodes)} nodes"
        )
        sections = [[graph, self.basis], self._processes(), self._disk(), self._projection()]
        if self.scaling:
            sections.append(self.scaling.lines)
        if self.memory_bytes:
            sections.append(self._advice(self.memory_bytes))
        return "\n\n".join("\n".join(lines) for lines in sections)

    def _processes(self) -> list[str]:
        peaks: list[tuple[str, RolePeak]] = [(_ROLES[key], getattr(self, key)) for key in _ROLES]
        return [
            "Peak memory per process. Each one needs this much for itself.",
            *(_row(one.peak_bytes, f"{name}, x {one.count}") for name, one in peaks if one.count),
            "",
            "Summed for each machine",
            *_machine_rows(self.machines, self.memory_bytes),
            "",
            "Or the whole job as one process, which is plain `shardwalk run`",
            _row(
                self.one_process_bytes,
                "one process" + _over(self.one_process_bytes, self.memory_bytes),
            ),
        ]

    def _disk(self) -> list[str]:
        rows = {
            "spills of each loading graph server, in cache_dir or TMPDIR": self.disk.spill_bytes,
            "cache on each graph server": self.disk.cache_bytes,
            "checkpoints at most, divided among the parameter servers": self.disk.checkpoint_bytes,
            "embeddings, with the draft and the earlier ones that are kept": self.disk.output_bytes,
        }
        return ["Disk", *(_row(size, what) for what, size in rows.items() if size)]

    def _projection(self) -> list[str]:
        projection, cores = self.projection, plural(self.projection.cores, "core")
        return [
            f"Time and traffic: a rough projection, for {cores} a machine",
            f"{duration_text(projection.load_seconds):>11}  loading",
            f"{duration_text(projection.train_seconds):>11}  training",
            _row(projection.wire_bytes, "over the network"),
        ]

    def _advice(self, memory: int) -> list[str]:
        lines, limit = [], size_text(memory)
        if self.one_process_bytes <= memory:
            lines.append(f"The job fits on one machine of {limit}, as one process.")
        if self.proposal is None:
            return lines or [
                f"No cluster of {limit} machines fits, because some of a process's memory grows "
                "with all the nodes. Use larger machines, or fewer nodes with min_count.",
                *filter(None, [self.remedy]),
            ]
        machines = self.proposal.machines
        return [
            *lines,
            f"The smallest cluster that fits is {plural(len(machines), 'machine')} of {limit}.",
            *_machine_rows(machines, memory),
            "",
            "# ip_list.txt. Replace each HOST with a machine's address.",
            self.proposal.ip_list.rstrip(),
        ]


def _row(size: int, what: str) -> str:
    return f"{size_text(size):>11}  {what}"


def _over(size: int, memory: int | None) -> str:
    return f", which does not fit in {size_text(memory)}" if memory and size > memory else ""


def _machine_rows(machines: list[Machine], memory: int | None) -> list[str]:
    rows = []
    for processes, group in groupby(machines, lambda machine: machine.processes):
        first, *others = group
        hosts = ", ".join(machine.host for machine in (first, *others))
        if len(others) > 2:
            hosts = f"{len(others) + 1} machines, {first.host} to {others[-1].host}"
        roles = " + ".join(
            plural(count, _ROLES[role]).removeprefix("1 ") for role, count in processes.items()
        )
        each = "each of " * bool(others)
        rows.append(
            _row(first.peak_bytes, f"{each}{hosts}: {roles}{_over(first.peak_bytes, memory)}")
        )
    return rows
