"""A cluster whose processes and links are broken on purpose, and what must hold throughout."""

import contextlib
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import yaml

from chaos.proxy import WORK, Proxy
from shardwalk.config.loading import BUNDLED
from shardwalk.errors import ShardwalkError
from shardwalk.formats.checkpoint import list_checkpoints
from shardwalk.formats.embeddings import read_vectors
from shardwalk.launch.local import free_ports

# Killing costs seconds, and a fault on the wire does not.
WEIGHTS = {
    "kill": 2,
    "pause": 3,
    "cut link": 4,
    "duplicate call": 4,
    "delayed call": 3,
    "full disk": 1,
    "kill in a checkpoint": 1,
}
HANG_SECONDS = 90
SERVERS = [("graph_server", 0), ("graph_server", 1), ("param_server", 0), ("param_server", 1)]
WORKERS = [("trainer", 0), ("trainer", 1)]
Role = tuple[str, int]


class Storm(contextlib.ExitStack):
    """Runs one job, and restarts its processes until it is done, as a scheduler would."""

    def __init__(self, folder: Path, model: str, epochs: int, seed: int) -> None:
        super().__init__()
        self.folder, self._random = folder, random.Random(seed)
        self.fired = Counter[str]()
        files = {"user2click2item": "clicks.tsv", "user2buy2item": "buys.tsv"}
        files = {name: str(BUNDLED / "toy_data" / file) for name, file in files.items()}
        settings = {
            "model": model,
            "etype2files": files,
            "epochs": epochs,
            "threads": 1,
            "save_seconds": 0.5,
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(settings))
        ports = free_ports(2 * len(SERVERS))
        listed, self._bound = ports[::2], dict(zip(SERVERS, ports[1::2], strict=True))
        lines = (
            f"127.0.0.1:{port}{' ps' * (role[0] == 'param_server')}\n"
            for role, port in zip(SERVERS, listed, strict=True)
        )
        (folder / "ip_list.txt").write_text("".join(lines))
        self.proxies = {
            role: self.enter_context(contextlib.closing(Proxy(port, self._bound[role])))
            for role, port in zip(SERVERS, listed, strict=True)
        }
        self._processes: dict[Role, subprocess.Popen[bytes]] = {}
        self.is_done = False
        self._restart_dead()

    def strike(self, fault: str | None = None, row_calls: tuple[str, ...] = WORK) -> None:
        """Inject one fault. It counts only if it is seen to happen."""
        fault = fault or self._random.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        on_rows = self._random.choice(SERVERS[2:])
        # Work must be flowing again before the next fault, or else the job hangs.
        on_wire = fault if "call" in fault or "link" in fault else "nothing"
        if not self._fires(on_rows, on_wire, row_calls):
            return
        if fault in ("kill", "pause"):
            victim = self._processes[self._random.choice(SERVERS + WORKERS)]
            victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            time.sleep(self._random.uniform(0.1, 1))
            victim.send_signal(signal.SIGCONT)
        elif fault in ("full disk", "kill in a checkpoint"):
            if not self._break_a_save(on_rows, kills=fault != "full disk"):
                return
        elif self._random.random() < 0.5 and not self._fires(
            self._random.choice(SERVERS[:2]), fault, WORK
        ):
            return
        self.fired[fault] += 1
        self._check_checkpoint()

    def finish(self) -> dict[str, int]:
        """Let the job end, check it, and return its count of nodes of each type."""
        self._wait(lambda: False, 10 * HANG_SECONDS)
        subprocess.run(
            [sys.executable, "-m", "shardwalk", "infer", "--conf", "job.yaml"],
            cwd=self.folder,
            check=True,
            capture_output=True,
        )
        twice = [
            key
            for proxy in self.proxies.values()
            for key, count in proxy.applied.items()
            if count > 1
        ]
        assert not twice, f"pushes were applied twice: {twice}"
        return {
            name: len(set(read_vectors(self.folder / "embeddings/job", name).ids))
            for name in ("user", "item")
        }

    def _fires(self, role: Role, fault: str, methods: tuple[str, ...]) -> bool:
        self.proxies[role].arm(fault, methods)
        return self._wait(self.proxies[role].fired.is_set)

    def _break_a_save(self, role: Role, kills: bool) -> bool:
        victim = self._processes[role]
        # Number 0 saves by a direct call, at the same time as it asks number 1 to.
        saving = self.proxies[SERVERS[-1]].saving
        if not kills:
            resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        saving.clear()
        saved = self._wait(saving.is_set)
        if kills:
            victim.kill()
        else:
            time.sleep(0.3)
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return saved

    def _check_checkpoint(self) -> None:
        """Check that the newest checkpoint is whole, unless it is pruned while it is read."""
        for newest in list_checkpoints(self.folder / "checkpoints/job")[:1]:
            try:
                assert sum(len(rows.ids) for rows in newest) == newest.manifest.job.layout.nodes
            except (ShardwalkError, OSError):
                if (newest.folder / "manifest.json").exists():
                    raise

    def _wait(self, condition: Callable[[], bool], seconds: float = HANG_SECONDS) -> bool:
        """Wait for the condition, and return False if the job ends first."""
        deadline = time.monotonic() + seconds
        while not (condition() or self.is_done):
            assert time.monotonic() < deadline, f"the job hangs. Its logs are in {self.folder}"
            self._restart_dead()
            time.sleep(0.002)
        return not self.is_done

    def _restart_dead(self) -> None:
        for role in SERVERS + WORKERS:
            process = self._processes.get(role)
            if process and process.poll() is None:
                continue
            if process and process.returncode == 0:
                self.is_done = True
                continue
            assert not process or process.returncode in (1, -signal.SIGKILL), (
                f"{role} exited with {process.returncode}"
            )
            own = (
                ["--server_id", role[1], "--bind", f"127.0.0.1:{self._bound[role]}"]
                if role in SERVERS
                else ["--worker_id", role[1], "--workers", 2]
            )
            argv = [sys.executable, "-m", role[0], "--conf", "job.yaml", *map(str, own)]
            quiet = subprocess.DEVNULL
            self._processes[role] = process = subprocess.Popen(
                argv, cwd=self.folder, stdout=quiet, stderr=quiet
            )
            self.callback(process.wait)
            self.callback(process.kill)
