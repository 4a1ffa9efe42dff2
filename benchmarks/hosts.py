"""Two network namespaces that stand in for machines. They need root, and iproute2."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from measure import Timed, shardwalk, timed, write_config

HOSTS = ["10.77.0.1", "10.77.0.2"]
CORES = sorted(os.sched_getaffinity(0))[:2]


@contextlib.contextmanager
def running(argv: Sequence[object], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, argv)), cwd=folder, stdout=quiet, stderr=quiet) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def two_hosts(rate: str | None, pinned: bool = True) -> Iterator[list[list[object]]]:
    """Gives the words that run a command on each host, if `pinned` on a core of its own."""

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    names = [f"shardwalk-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, host in zip(names, HOSTS, strict=True):
            for words in (f"addr add {host}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
            if rate:
                limit = f"tbf rate {rate} burst 128kb latency 50ms"
                ip(f"netns exec {name} tc qdisc add dev wire root {limit}")
        yield [
            ["ip", "netns", "exec", n, *(["taskset", "-c", c] if pinned else [])]
            for n, c in zip(names, CORES, strict=True)
        ]


def run_on_two_hosts(folder: Path, rate: str | None, settings: dict[str, Any]) -> Timed:
    lines = [f"{host}:{end}\n" for end in ("8813", "8900 ps") for host in HOSTS]
    (folder / "hosts.txt").write_text(
        "".join(lines) + "".join(f"{host} worker\n" for host in HOSTS)
    )
    flags = ["--conf", write_config(folder, **settings), "--ip_config", "hosts.txt", "--insecure"]
    with two_hosts(rate) as hosts, contextlib.ExitStack() as stack:
        started = time.perf_counter()
        roles = [
            (i, [module, "--server_id", i])
            for module in ("graph_server", "param_server")
            for i in (0, 1)
        ]
        for i, words in [*roles, (1, ["trainer"])]:
            argv = [*hosts[i], sys.executable, "-m", *words, *flags, "--set", f"save_dir=disk-{i}"]
            stack.enter_context(running(argv, folder))
        run = timed(
            [*hosts[0], *shardwalk("run", *flags, "--set", "save_dir=disk-0", "--json")], folder
        )
        return Timed(time.perf_counter() - started, run.result)
