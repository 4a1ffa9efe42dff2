"""A task on Ray: the actor that starts its process, and the launcher's handle on that actor."""

import contextlib
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import ray

from shardwalk.launch.local import free_ports
from shardwalk.launch.task import LocalProcess, TaskSpec, release, started

_POLL_SECONDS = 1.0


class ServerMoved(Exception):
    """Ray has restarted a server on another machine, so every process needs a new list."""


class TaskActor:
    """Runs one task as its child. If the actor dies, the task ends and Ray starts an empty one."""

    def __init__(self) -> None:
        self._task: LocalProcess | None = None
        self._lines: queue.Queue[bytes | None] = queue.Queue()

    def release(self) -> str:
        return release()

    def address(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        return host, free_ports(1, host)[0]

    def start(self, spec: TaskSpec) -> None:
        self.stop(at_once=True)
        files = contextlib.ExitStack()
        self._task = task = files.enter_context(started(spec))
        self._lines = lines = queue.Queue[bytes | None]()

        def relay() -> None:
            with files:
                for line in task.lines():
                    lines.put(line)
            lines.put(None)

        threading.Thread(target=relay, daemon=True).start()

    def listen(self) -> tuple[bytes, int | None]:
        """Return the task's next line if one comes soon, or its exit code once it has ended."""
        if self._task is None:
            return b"", -signal.SIGKILL
        try:
            line = self._lines.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return b"", None
        return (b"", self._task.wait()) if line is None else (line, None)

    def stop(self, at_once: bool) -> None:
        if self._task:
            self._task.send_signal(signal.SIGKILL if at_once else signal.SIGTERM)


class RayProcess:
    """A task that runs in a TaskActor. `listed_host` is where the list says that a server is."""

    def __init__(self, actor: Any, spec: TaskSpec, listed_host: str | None) -> None:
        self._actor, self._ended = actor, threading.Event()
        self._code: int | None = None
        if listed_host not in (None, ray.get(actor.address.remote())[0]):
            raise ServerMoved
        ray.get(actor.start.remote(spec))

    def lines(self) -> Iterator[bytes]:
        while self._code is None:
            try:
                line, self._code = ray.get(self._actor.listen.options(max_task_retries=0).remote())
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
        self._stop(at_once=False)

    def kill(self) -> None:
        self._stop(at_once=True)

    def _stop(self, at_once: bool) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            self._actor.stop.options(max_task_retries=0).remote(at_once)
