"""Starts processes, watches them, and leaves none behind."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from shardwalk.command import LIFELINE_VARIABLE
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import Event, keep_in_file, log
from shardwalk.signals import LAST_SAVE_SECONDS, Terminated

Result = TypeVar("Result")

MAX_RESTARTS = 3
# ssh exits with this code when its own connection fails.
CONNECTION_FAILED = 255
_POLL_SECONDS = 0.02
_TAIL_LINES = 5
_GRACE_SECONDS = 2.0


class Running(Protocol):
    """A process, here or on another machine. Exit codes are as Popen gives them."""

    def lines(self) -> Iterable[bytes]:
        """Yield the lines of its standard error until it ends."""

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class LocalProcess(subprocess.Popen[bytes]):
    """A child on this machine, which exits if this process dies."""

    def __init__(
        self, argv: list[str], environment: dict[str, str], folder: Path | None = None
    ) -> None:
        super().__init__(
            argv,
            # The child exits when this pipe closes, which it does even if we are killed.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=os.environ | environment | {LIFELINE_VARIABLE: "1"},
            # Ctrl-C reaches us alone, and we end the children in order.
            start_new_session=True,
        )

    def lines(self) -> Iterable[bytes]:
        assert self.stderr is not None
        return self.stderr


@dataclass(frozen=True)
class Process:
    """How to start one child, and how to treat it."""

    name: str
    start: Callable[[], Running]
    log: Path
    is_worker: bool = False
    is_shown: bool = False
    """Whether its messages are shown as they come."""
    stops_first: bool = False
    """Whether it may need the others while it stops."""
    is_remote: bool = False
    """Whether its log must be written here, from its standard error."""


class _Child:
    """A running child, and a thread that reads its log lines."""

    def __init__(self, process: Process, restarts: int = 0) -> None:
        self.process, self.restarts = process, restarts
        self.muted = not process.is_shown
        self._tail: deque[Event] = deque(maxlen=_TAIL_LINES)
        self.running = process.start()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        gathered = logging.Logger(self.process.name)
        gathered.addHandler(logging.NullHandler())
        if self.process.is_remote:
            keep_in_file(self.process.log, gathered)
        for data in self.running.lines():
            event = Event.decode(data)
            event.emit(gathered)
            if not (event.progress or event.measures):
                self._tail.append(event)
            # An error is shown once, by whoever catches failure().
            if event.measures or (not self.muted and event.level < logging.ERROR):
                event.emit()
        for handler in gathered.handlers:
            handler.close()

    def drain(self) -> None:
        self._reader.join(timeout=1)

    @property
    def errors(self) -> list[str]:
        self.drain()
        return [event.text for event in self._tail if event.level >= logging.ERROR]

    @property
    def death(self) -> str:
        code = self.running.poll() or 0
        if code == -signal.SIGKILL:
            return "it was killed by SIGKILL, and too little memory is a likely cause"
        if code == CONNECTION_FAILED:
            return f"it exited with {code}, so the connection to its machine has likely failed"
        return (
            f"it was ended by {signal.Signals(-code).name}"
            if code < 0
            else f"it exited with {code}"
        )

    def failure(self) -> ShardwalkError:
        name, see_log = self.process.name, f"Its log is {self.process.log}"
        if self.errors:
            kind = UserError if self.running.poll() == UserError.exit_code else JobError
            return kind(name, self.errors[0].rstrip("."), see_log)
        last_lines = "".join(f"\n  {event.text}" for event in self._tail)
        cause = (
            f"{self.death}. It was restarted {self.restarts} times, and last said:{last_lines}\n"
        )
        return JobError(name, cause, f"See `shardwalk estimate` for its memory. {see_log}")


class Supervisor:
    """Restarts a child that dies. A child that ends with an error of its own ends the job."""

    def __init__(self) -> None:
        self._children: list[_Child] = []

    def __enter__(self) -> "Supervisor":
        return self

    def start(self, process: Process) -> None:
        self._children.append(_Child(process))

    def wait_for_workers(self) -> None:
        """Return once the job is done. A worker that is still stuck then is stopped on exit."""
        workers_done: float | None = None
        while True:
            self._restart_dead()
            codes = [child.running.poll() for child in self._children if child.process.is_worker]
            # A worker exits with 0 only once the job's last checkpoint is whole.
            if workers_done is None and 0 in codes:
                workers_done = time.monotonic()
            if workers_done and (
                None not in codes or time.monotonic() > workers_done + _GRACE_SECONDS
            ):
                break
            time.sleep(_POLL_SECONDS)
        for child in self._children:
            if child.running.poll() == 0:
                child.drain()

    def keeping_servers_up(self, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread, and restart any server that dies meanwhile."""
        outcome: Future[Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            self._restart_dead(servers_only=True)
        return outcome.result()

    def _restart_dead(self, servers_only: bool = False) -> None:
        ended = [
            child
            for child in self._children
            if child.running.poll() is not None
            and not (child.process.is_worker and (servers_only or child.running.poll() == 0))
        ]
        if failed := [child for child in ended if child.errors or child.restarts == MAX_RESTARTS]:
            # A server's error is shown first, because a worker's is likely to follow from it.
            raise min(failed, key=lambda child: child.process.is_worker).failure()
        for child in ended:
            restarts = child.restarts + 1
            count = f"{restarts} of at most {MAX_RESTARTS}"
            log.warning("%s: %s. Restarting it (%s).", child.process.name, child.death, count)
            self._children[self._children.index(child)] = _Child(child.process, restarts)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Only a job that is pre-empted has a checkpoint worth waiting for.
        grace = LAST_SAVE_SECONDS if kind is Terminated else _GRACE_SECONDS
        deadline = time.monotonic() + grace
        try:
            first = [child for child in self._children if child.process.stops_first]
            for group in (first, self._children):
                for child in group:
                    child.muted = True
                    child.running.terminate()
                for child in group:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.running.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                child.running.kill()
            for child in self._children:
                child.running.wait()
                child.drain()
