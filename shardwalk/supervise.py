"""Starts processes, watches them, and leaves none behind."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from param_server.coordinator import LAST_SAVE_SECONDS
from shardwalk_core.command import LIFELINE_VARIABLE, Terminated
from shardwalk_core.errors import JobError, ShardwalkError, UserError
from shardwalk_core.events import Event

_POLL_SECONDS = 0.02
_TAIL_LINES = 15
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Process:
    """What to start."""

    name: str
    argv: list[str]
    log: Path
    is_worker: bool = False
    speaks: bool = False
    """Its messages are shown as they come."""
    stops_first: bool = False
    """It may need the others while it stops."""
    environment: dict[str, str] = field(default_factory=dict)


class _Child:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.muted = not process.speaks
        self._tail: deque[Event] = deque(maxlen=_TAIL_LINES)
        self.popen = subprocess.Popen(
            process.argv,
            # The child exits when this pipe closes, which it does even if we are killed.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | process.environment | {LIFELINE_VARIABLE: "1"},
            # Ctrl-C reaches us alone, and we end the children in order.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.popen.stderr is not None
        for data in self.popen.stderr:
            event = Event.decode(data)
            if event.progress is None:
                self._tail.append(event)
            # An error is shown once, by whoever catches failure().
            if not self.muted and event.level < logging.ERROR:
                event.emit()

    def drain(self) -> None:
        self._reader.join(timeout=1)

    def failure(self) -> ShardwalkError:
        self.drain()
        code, name = self.popen.returncode, self.process.name
        see_log = f"Its log is {self.process.log}"
        if code == -signal.SIGKILL:
            remedy = f"Too little memory is a likely cause: see `shardwalk estimate`. {see_log}"
            return JobError(name, "it was killed by SIGKILL", remedy)
        if code < 0:
            return JobError(name, f"it was ended by {signal.Signals(-code).name}", see_log)
        errors = [message.text for message in self._tail if message.level >= logging.ERROR]
        last_words = "".join(f"\n  {message.text}" for message in self._tail)
        cause = errors[0].rstrip(".") if errors else f"it exited with code {code}{last_words}"
        return (UserError if code == UserError.exit_code else JobError)(name, cause, see_log)


class Supervisor:
    def __init__(self) -> None:
        self._children: list[_Child] = []

    def __enter__(self) -> "Supervisor":
        return self

    def start(self, process: Process) -> None:
        self._children.append(_Child(process))

    def wait_for_workers(self) -> None:
        """Returns once all workers have exited with 0. Raises the first failure of any child."""
        while True:
            ended = [child for child in self._children if child.popen.poll() is not None]
            if failed := [c for c in ended if c.popen.returncode or not c.process.is_worker]:
                # A death by signal is a cause, and the others' errors are more likely its effects.
                raise min(failed, key=lambda child: child.popen.returncode >= 0).failure()
            if all(child in ended for child in self._children if child.process.is_worker):
                for child in ended:
                    child.drain()
                return
            time.sleep(_POLL_SECONDS)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Only a job that is pre-empted has a checkpoint worth waiting for.
        grace = LAST_SAVE_SECONDS if kind is Terminated else _GRACE_SECONDS
        deadline = time.monotonic() + grace
        try:
            for group in ([c for c in self._children if c.process.stops_first], self._children):
                for child in group:
                    child.muted = True
                    child.popen.terminate()
                for child in group:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.popen.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                child.popen.kill()
                child.popen.wait()
