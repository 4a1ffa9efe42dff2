"""Runs a job's tasks wherever they are placed, restarts those that die, and leaves none behind."""

import contextlib
import logging
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from shardwalk.cluster.ip_list import Role
from shardwalk.command import log_path
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import Event, keep_in_file, log
from shardwalk.launch.spec import LaunchSpec, Task
from shardwalk.launch.task import CONNECTION_FAILED
from shardwalk.pipeline import Runner, finish_on_cluster
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.signals import LAST_SAVE_SECONDS, Terminated
from shardwalk.training.locate import share_record_with

Result = TypeVar("Result")

MAX_RESTARTS = 3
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


class _Child:
    """A running task, and a thread that reads its log lines."""

    def __init__(self, task: Task, name: str, log: Path, running: Running, is_remote: bool) -> None:
        self.task, self.name, self.running = task, name, running
        self.is_worker, self.restarts = task.role is Role.WORKER, 0
        self.muted = task != Task(Role.WORKER, 0)
        self._log, self._tail = log, deque[Event](maxlen=_TAIL_LINES)
        self._reader = threading.Thread(target=self._read, args=[is_remote], daemon=True)
        self._reader.start()

    def _read(self, is_remote: bool) -> None:
        gathered = logging.Logger(self.name)
        gathered.addHandler(logging.NullHandler())
        # A local task writes its own log file.
        if is_remote:
            keep_in_file(self._log, gathered)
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
        name, see_log = self.name, f"Its log is {self._log}"
        if self.errors:
            kind = UserError if self.running.poll() == UserError.exit_code else JobError
            return kind(name, self.errors[0].rstrip("."), see_log)
        last_lines = "".join(f"\n  {event.text}" for event in self._tail)
        cause = (
            f"{self.death}. It was restarted {self.restarts} times, and last said:{last_lines}\n"
        )
        return JobError(name, cause, f"See `shardwalk estimate` for its memory. {see_log}")


@dataclass
class Supervisor:
    """Restarts a task that dies. A task that ends with an error of its own ends the job."""

    job: LaunchSpec
    network: ClusterConnector
    start: Callable[[Task], Running]
    hosts: dict[Task, str] | None = None
    """Where each task runs, if that is on other machines."""
    _children: list[_Child] = field(default_factory=list)

    def __enter__(self) -> "Supervisor":
        return self

    def run_job(self, runner: Runner) -> RunResult:
        """Start the servers, train, and publish the result from this process."""
        config = self.job.config
        log.info("Each process keeps a log in %s", log_path(config, "run").parent)
        with self:
            for task in self.job.servers:
                self._children.append(self._started(task))
            # A warm start must know of any rollback that was made while no server ran.
            self._keeping_servers_up(lambda: share_record_with(config, self.network))
            self.train()
            return self._keeping_servers_up(lambda: finish_on_cluster(runner, self.network))

    def train(self) -> None:
        """Run the workers until the job is done. One that is stuck then is stopped on exit."""
        for number in range(self.job.counts[Role.WORKER]):
            self._children.append(self._started(Task(Role.WORKER, number)))
        workers_done: float | None = None
        while True:
            self._restart_dead()
            codes = [child.running.poll() for child in self._children if child.is_worker]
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

    def _started(self, task: Task) -> _Child:
        name = f"{task} on {self.hosts[task]}" if self.hosts else str(task)
        if task.role is not Role.WORKER:
            name = str(self.network.cluster.server(task.role, task.number))
        path = log_path(self.job.config, task.log_name)
        return _Child(task, name, path, self.start(task), is_remote=bool(self.hosts))

    def _keeping_servers_up(self, work: Callable[[], Result]) -> Result:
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
            and not (child.is_worker and (servers_only or child.running.poll() == 0))
        ]
        if failed := [child for child in ended if child.errors or child.restarts == MAX_RESTARTS]:
            # A server's error is shown first, because a worker's is likely to follow from it.
            raise min(failed, key=lambda child: child.is_worker).failure()
        for child in ended:
            restarts = child.restarts + 1
            count = f"{restarts} of at most {MAX_RESTARTS}"
            log.warning("%s: %s. Restarting it (%s).", child.name, child.death, count)
            self._children[self._children.index(child)] = again = self._started(child.task)
            again.restarts = restarts

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Only a job that is pre-empted has a checkpoint worth waiting for.
        grace = LAST_SAVE_SECONDS if kind is Terminated else _GRACE_SECONDS
        deadline = time.monotonic() + grace
        try:
            # The workers and the coordinator may need the others while they stop.
            coordinator = Task(Role.PARAMETERS, 0)
            first = [one for one in self._children if one.is_worker or one.task == coordinator]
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
