"""A cluster whose processes and links are broken on purpose, while it loads and trains."""

import contextlib
import os
import random
import resource
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import yaml

from chaos import checks, roles
from chaos.proxy import Proxy, Trap
from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.config.loading import BUNDLED, load_config
from shardwalk.graph.connect import connect_graph, open_local_graph
from shardwalk.launch.local import free_ports
from shardwalk.rpc.calls import Unreachable
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.graph_pb2 import DescribeRequest
from shardwalk.rpc.security import Security

WEIGHTS = {
    "cut link": 10,
    "duplicate call": 10,
    "delayed call": 6,
    "pause": 5,
    "kill": 6,
    "pause past a lease": 1,
    "full disk": 2,
    "kill in a checkpoint": 2,
}
LOADING_FAULTS = ("cut link", "duplicate call", "delayed call", "pause", "kill")
LOADING = ("RollCall", "Fetch")
TRAINING = (
    *("Pull", "Push", "Overwrite", "Assign", "Exchange", "Commit", "Claim", "Complete"),
    *("Query", "Walks", "Pairs", "Lists"),
)
HANG_SECONDS = 90
Process = tuple[str, int]
GRAPH_SERVERS = [("graph_server", number) for number in range(3)]
PARAM_SERVERS = [("param_server", number) for number in range(2)]
WORKERS = [("trainer", number) for number in range(2)]
# A fault lets up to this many calls pass before the one that it strikes.
_MOST_SPARED, _MOST_SPARED_IN_A_LOAD = 5, 30
_FRESH_STARTS = 0.3


def write_config(folder: Path, **settings: Any) -> None:
    files = {"user2click2item": "clicks.tsv", "user2buy2item": "buys.tsv"}
    files = {
        name: str(shutil.copyfile(BUNDLED / "toy_data" / file, folder / file))
        for name, file in files.items()
    }
    settings |= {"etype2files": files, "threads": 1, "save_seconds": 0.1}
    (folder / "job.yaml").write_text(yaml.safe_dump(settings | {"wait_seconds": HANG_SECONDS}))


def run_to_end(folder: Path, command: str) -> None:
    process = roles.start(folder, "shardwalk", command, "--conf", "job.yaml")
    process.join()
    assert process.exitcode == 0, f"{command} failed. See {folder / 'output.txt'}"


class Storm(contextlib.ExitStack):
    """Runs one job of the toy shop, and restarts its processes as a scheduler would."""

    def __init__(self, folder: Path, seed: int, **settings: Any) -> None:
        super().__init__()
        self.folder, self._random = folder, random.Random(seed)
        self.fired = Counter[str]()
        self.is_done = False
        write_config(folder, **settings)
        servers = GRAPH_SERVERS + PARAM_SERVERS
        ports = free_ports(2 * len(servers))
        listed, self._bound = (dict(zip(servers, ports[i::2], strict=True)) for i in (0, 1))
        lines = (f"127.0.0.1:{listed[role]}{' ps' * (role in PARAM_SERVERS)}\n" for role in servers)
        (folder / "ip_list.txt").write_text("".join(lines))
        self.proxies = [
            self.enter_context(contextlib.closing(Proxy(listed[role], self._bound[role])))
            for role in servers
        ]
        self._processes: dict[Process, BaseProcess] = {}
        self.callback(self._stop_all)

    def strike_a_load(self, only: str | None = None) -> None:
        """Load the graph anew under faults, or under one of the kind `only`, and check it."""
        config, said = load_config(self.folder / "job.yaml"), self.folder / "output.txt"
        network = ClusterConnector(Cluster.read(self.folder / "ip_list.txt"), Security(), 0)
        weights = [WEIGHTS[one] for one in LOADING_FAULTS]

        def next_trap() -> Trap:
            fault = only or self._random.choices(LOADING_FAULTS, weights)[0]
            return self._set_trap(fault, LOADING, self._random.randrange(_MOST_SPARED_IN_A_LOAD))

        with contextlib.ExitStack() as stack:
            members = network.cluster.of(Role.GRAPH)
            servers = [stack.enter_context(network.graph(member)) for member in members]
            patient = network.retrying_for(HANG_SECONDS)

            def has_loaded() -> bool:
                with contextlib.suppress(Unreachable):
                    return all(one.describe(DescribeRequest()).ready for one in servers)
                return False

            # Servers load when they start, and again when a job finds that the files have changed.
            if self._random.random() < _FRESH_STARTS:
                self._stop_all()
            trap = next_trap()
            with (self.folder / "buys.tsv").open("a") as file:
                file.write(f"u{self._random.randrange(1000)}\t{self._random.randrange(1000)}\n")
            for member in members if self._processes else []:
                with patient.graph(member) as server:
                    server.describe(DescribeRequest(refresh=True))
            while True:
                self._wait(lambda one=trap: one.sprung.is_set() or has_loaded(), GRAPH_SERVERS)
                self._inject(trap, GRAPH_SERVERS)
                if only or not trap.sprung.is_set():
                    break
                trap = next_trap()
            self._wait(has_loaded, GRAPH_SERVERS)
        with connect_graph(config, patient, refresh=False) as served:
            checks.check_graph(served, open_local_graph(config))
        assert "Traceback" not in said.read_text(), self.folder

    def strike(self, fault: str | None = None, methods: tuple[str, ...] = TRAINING) -> None:
        """Inject one fault into the job, unless it ends first."""
        fault = fault or self._random.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        everyone = GRAPH_SERVERS + PARAM_SERVERS + WORKERS
        if fault in ("full disk", "kill in a checkpoint"):
            # Number 0 saves by a direct call, at the same time as it asks number 1 to.
            trap = self._set_trap(fault, ("Save",), 0)
            victims = PARAM_SERVERS[fault == "full disk" :]
        else:
            trap = self._set_trap(fault, methods, self._random.randrange(_MOST_SPARED))
            victims = everyone
        # Work must be flowing again before the next fault, or else the job hangs.
        self._wait(trap.sprung.is_set, everyone)
        self._inject(trap, victims)
        checks.check_checkpoint(self.folder)

    def finish(self, calm: Path | None = None) -> None:
        """Let the job end, and check it. See `check_output` for `calm`."""
        self._wait(lambda: False, GRAPH_SERVERS + PARAM_SERVERS + WORKERS, 10 * HANG_SECONDS)
        run_to_end(self.folder, "infer")
        twice = [key for proxy in self.proxies for key, count in proxy.applied.items() if count > 1]
        assert not twice, f"pushes were applied twice: {twice}"
        checks.check_output(self.folder, calm)

    def _set_trap(self, fault: str, methods: tuple[str, ...], spared: int) -> Trap:
        trap = Trap(fault, methods, spared)
        for proxy in self.proxies:
            proxy.trap = trap
        return trap

    def _inject(self, trap: Trap, victims: list[Process]) -> None:
        """Do the damage that the wire does not. A fault counts only if it is seen to happen."""
        self._set_trap("", (), 0)
        victim = self._processes[role := self._random.choice(victims)]
        try:
            if trap.sprung.is_set() and (trap.is_on_the_wire or self._harm(victim, trap)):
                self.fired[trap.fault] += 1
        finally:
            trap.released.set()
        self._restart_dead([role])

    def _harm(self, victim: BaseProcess, trap: Trap) -> bool:
        if victim.pid is None or victim.exitcode is not None:
            return False
        try:
            if trap.fault.startswith("kill"):
                victim.kill()
                victim.join()
                return victim.exitcode == -signal.SIGKILL
            if trap.fault == "full disk":
                resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
                trap.released.set()
                trap.answered.wait(HANG_SECONDS)
                resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
                return True
            os.kill(victim.pid, signal.SIGSTOP)
            trap.released.set()
            leases = 1.3 if "lease" in trap.fault else self._random.uniform(0.02, 0.2)
            time.sleep(leases * roles.LEASE_SECONDS)
            os.kill(victim.pid, signal.SIGCONT)
        except ProcessLookupError:
            return False
        return True

    def _wait(
        self, condition: Callable[[], bool], running: list[Process], seconds: float = HANG_SECONDS
    ) -> None:
        """Keep those roles running until the condition holds, or the job has ended."""
        deadline = time.monotonic() + seconds
        self._restart_dead(running)
        while not (condition() or self.is_done):
            assert time.monotonic() < deadline, f"the job hangs. Its logs are in {self.folder}"
            self.proxies[0].trap.sprung.wait(0.02)
            self._restart_dead(running)

    def _restart_dead(self, running: list[Process]) -> None:
        for role in running:
            code = self._processes[role].exitcode if role in self._processes else 1
            self.is_done |= code == 0
            assert code in (None, 0, 1, -signal.SIGKILL), f"{role} in {self.folder} gave {code}"
            if code:
                own = ["--worker_id", role[1], "--workers", len(WORKERS)]
                if role in self._bound:
                    own = ["--server_id", role[1], "--bind", f"127.0.0.1:{self._bound[role]}"]
                self._processes[role] = roles.start(
                    self.folder, role[0], "--conf", "job.yaml", *own
                )

    def _stop_all(self) -> None:
        while self._processes:
            _, process = self._processes.popitem()
            process.kill()
            process.join()
