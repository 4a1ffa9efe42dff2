"""The launcher's end of an agent, which some command such as ssh or srun has started."""

import contextlib
import subprocess
import threading

import msgspec

from shardwalk.errors import UserError
from shardwalk.launch.agent import SIGNALLED, SILENCE_SECONDS
from shardwalk.launch.task import CONNECTION_FAILED, LocalProcess, TaskSpec

_PARTING_SECONDS = 5.0


class RemoteProcess:
    """A task on another host. Closing the agent's standard input kills it."""

    def __init__(self, argv: list[str], spec: TaskSpec) -> None:
        try:
            self._process = LocalProcess(argv, {})
        except FileNotFoundError:
            raise UserError(
                argv[0], "there is no such program", "Install it, or check PATH."
            ) from None
        self.lines = self._process.lines
        self._killed, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._keep_alive, args=[spec], daemon=True).start()

    def poll(self) -> int | None:
        code = self._process.poll()
        return SIGNALLED - code if code and SIGNALLED < code <= SIGNALLED + 31 else code

    def wait(self, timeout: float | None = None) -> int:
        try:
            self._process.wait(_PARTING_SECONDS if self._killed.is_set() else timeout)
        except subprocess.TimeoutExpired:
            if not self._killed.is_set():
                raise
            # The machine does not answer. Its agent ends the task when the heartbeats stop.
            self._process.kill()
            self._process.wait()
            return CONNECTION_FAILED
        return self.poll() or 0

    def terminate(self) -> None:
        self._send(b"stop\n")

    def kill(self) -> None:
        self._killed.set()

    def _keep_alive(self, spec: TaskSpec) -> None:
        self._send(msgspec.json.encode(spec) + b"\n")
        while not self._killed.wait(SILENCE_SECONDS / 8) and self._process.poll() is None:
            self._send(b"\n")
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError):
            self._process.stdin.close()

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(data)
            self._process.stdin.flush()
