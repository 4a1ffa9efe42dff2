"""Two network namespaces that stand in for machines. They need root, and iproute2."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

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
