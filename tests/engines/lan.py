"""Network namespaces on one bridge, which stand in for machines and can reach nothing else."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Process

PATH = f"{Path(sys.executable).parent}:{ROOT}/build/kubernetes/bin:{os.environ['PATH']}:/usr/sbin"
# One address is the start of another.
FIRST, SECOND, DESK = "10.0.0.1", "10.0.0.11", "10.0.0.100"


def need(program, package):
    return shutil.which(program, path=PATH) or pytest.skip(f"needs {program}, from {package}")


class Lan(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._ip, self._name, self._count = need("ip", "iproute2"), f"sw{secrets.token_hex(3)}", 0
        if subprocess.run(
            [self._ip, "netns", "add", self._space("switch")], capture_output=True
        ).returncode:
            pytest.skip("needs the right to make network namespaces, as root has")
        self.callback(self._remove, "switch")
        self._set("switch", "link add bridge0 up type bridge")
        self._hosts = []
        for host in (FIRST, SECOND, DESK):
            self.add(host)

    def add(self, host):
        port = f"port{len(self._hosts)}"
        subprocess.run([self._ip, "netns", "add", self._space(host)], check=True)
        self.callback(self._remove, host)
        self._hosts.append(host)
        self._set(
            "switch",
            f"link add {port} up master bridge0 type veth peer eth0 netns {self._space(host)}",
        )
        for words in (f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
            self._set(host, words)

    def at(self, host):
        return [self._ip, "netns", "exec", self._space(host)]

    def start(self, host, *argv, env=None, **options):
        self._count += 1
        clean = {name: "" for name in os.environ if name.lower().endswith("_proxy")} | {
            "PATH": PATH
        }
        process = Process(
            f"lan-{self._count}.txt", [*self.at(host), *argv], clean | (env or {}), **options
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def run(self, host, *argv, code=0, **options):
        return self.start(host, *argv, **options).ends_with(code, 150)

    def processes(self, host, words=""):
        """Those in a namespace of ours, all of which we started, whose command has these words."""
        listed = subprocess.check_output([self._ip, "netns", "pids", self._space(host)]).split()
        found = []
        for pid in map(int, listed):
            with contextlib.suppress(OSError):
                found += [pid] * (
                    words in Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
                )
        return found

    def _space(self, host):
        return f"{self._name}-{host}"

    def _set(self, host, words):
        subprocess.run([self._ip, "-n", self._space(host), *words.split()], check=True)

    def _remove(self, host):
        for pid in self.processes(host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        subprocess.run([self._ip, "netns", "delete", self._space(host)], check=True)
