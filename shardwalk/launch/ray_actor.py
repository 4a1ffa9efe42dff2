"""A task's place on Ray: the actor that holds it, and the launcher's handle on that."""

import contextlib
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import ray

from shardwalk.launch import agent
from shardwalk.launch.local import free_ports
from shardwalk.launch.remote_process import RemoteProcess

_POLL_SECONDS = 1.0


class Moved(Exception):
    """Ray has restarted a server on another machine, so every process needs a new list."""


class TaskActor:
    """The actor. If it dies, its task goes with it, and Ray starts an empty one."""

    def __init__(self) -> None:
        self._task: RemoteProcess | None = None
        self._lines: queue.Queue[bytes | None] = queue.Queue()

    def address(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        return host, free_ports(1, host)[0]

    def start(self, order: agent.TaskSpec) -> None:
        self.signal("kill")
        self._task = task = RemoteProcess([sys.executable, *agent.WORDS], order)
        self._lines = lines = queue.Queue[bytes | None]()

        def relay() -> None:
            for line in task.lines():
                lines.put(line)
            lines.put(None)

        threading.Thread(target=relay, daemon=True).start()

    def listen(self) -> tuple[bytes, int | None]:
        """The task's next line if one comes soon, or at the end its exit code."""
        if self._task is None:
            return b"", -signal.SIGKILL
        try:
            line = self._lines.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return b"", None
        return (b"", self._task.wait()) if line is None else (line, None)

    def signal(self, name: str) -> None:
        if self._task:
            getattr(self._task, name)()


class RayProcess:
    """A task that runs in a Seat."""

    def __init__(self, seat: Any, order: agent.TaskSpec, listed_host: str | None) -> None:
        self._seat, self._ended = seat, threading.Event()
        self._code: int | None = None
        if listed_host not in (None, ray.get(seat.address.remote())[0]):
            raise Moved
        ray.get(seat.start.remote(order))

    def lines(self) -> Iterator[bytes]:
        while self._code is None:
            try:
                line, self._code = ray.get(self._seat.listen.options(max_task_retries=0).remote())
            except ray.exceptions.RayError:
                line, self._code = b"", -signal.SIGKILL
            if line:
                yield line
        self._ended.set()

    def poll(self) -> int | None:
        return self._code

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("an actor", timeout or 0)
        return self._code or 0

    def terminate(self) -> None:
        self._signal("terminate")

    def kill(self) -> None:
        self._signal("kill")

    def _signal(self, name: str) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            self._seat.signal.options(max_task_retries=0).remote(name)
