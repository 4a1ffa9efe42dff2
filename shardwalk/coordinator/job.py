"""One job on the coordinator: builds its tables, watches the servers, and saves checkpoints."""

import copy
import math
import secrets
import threading
import time

from shardwalk.coordinator.checkpoints import CheckpointManager
from shardwalk.coordinator.leases import LeaseScheduler
from shardwalk.coordinator.workers import WorkerRegistry
from shardwalk.errors import JobError, ShardwalkError, StaleError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import JobSpec, JobStatus, Position, WorkerStats
from shardwalk.params.client import ParameterClient
from shardwalk.rpc.calls import Unreachable

_WATCH_SECONDS = 0.5
_MAX_NOTICES = _MAX_LOSSES = 400
_TRAINING_SHARE = 0.95
# A short job is also saved at each such share of its length, if that takes little of its time.
_SAVE_EVERY_SHARE, _SAVES_APART, _MIN_SECONDS_APART = 0.05, 20, 1.0
_GUESSED_SAVE_SPEED = 300e6


class Job:
    """Its fields are guarded by `changed`. Its own thread does all the slow work, unlocked."""

    def __init__(
        self, spec: JobSpec, save_dir: str, servers: ParameterClient, changed: threading.Condition
    ) -> None:
        self.spec, self.archive = spec, CheckpointManager(save_dir, spec, servers)
        self._servers, self._changed = servers, changed
        self.job_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        self.opened = time.monotonic()
        self.run = ""
        self.expected_workers = 1
        self.roster = WorkerRegistry()
        self.generation = ""
        self.board: LeaseScheduler | None = None
        self.restore_from: Manifest | None = None
        self.result: Manifest | None = None
        self.failure: ShardwalkError | None = None
        self._last_boundary: tuple[float, int] | None = None
        columns = sum(table.columns for table in spec.layout.tables)
        self._save_cost = 4 * spec.layout.nodes * columns / _GUESSED_SAVE_SPEED
        self._notices: list[str] = []
        self._ending = self._save_before_ending = False
        self.thread = threading.Thread(target=self._keep, daemon=True)

    @property
    def is_running(self) -> bool:
        return not (self.result or self.failure or self._ending)

    def say(self, notice: str) -> None:
        """Logs here, and on every worker."""
        log.info("%s", notice)
        if len(self._notices) < _MAX_NOTICES:
            self._notices.append(notice)

    def status(self) -> JobStatus:
        return JobStatus(
            job_id=self.job_id,
            task=self.spec.task,
            state="finished" if self.result else "running" if self.is_running else "stopped",
            share_done=1.0 if self.result else self.board.share_done if self.board else 0.0,
            pairs=self.roster.pairs,
            loss=self.roster.loss,
            workers=self.roster.alive,
            heartbeats=self.roster.heartbeats,
            notices=self._notices,
        )

    def hear(self, worker: str, tally: WorkerStats) -> None:
        roster = self.roster
        roster.hear(worker, tally, time.monotonic())
        if self.board and roster.loss is not None and math.isfinite(roster.loss):
            losses = self.board.position.losses
            if not losses or roster.pairs - losses[-1][0] > roster.pairs / _MAX_LOSSES:
                losses.append((roster.pairs, roster.loss))
            if len(losses) > _MAX_LOSSES:
                del losses[1::2]

    def drop(self, worker: str) -> None:
        self.roster.last_heard.pop(worker, None)
        if self.board:
            self.board.release(worker)
        self._changed.notify_all()

    def enforce_time_limit(self, board: LeaseScheduler) -> None:
        """After each lease, keeps the job within its time limit."""
        now, at, limit = time.monotonic(), board.position, self.spec.max_seconds
        if at.count or not limit:
            return
        if self._last_boundary and at.first > self._last_boundary[1]:
            speed = (at.first - self._last_boundary[1]) / (now - self._last_boundary[0])
            left = _TRAINING_SHARE * limit - self._save_cost - (now - self.opened)
            board.fit_to_time(speed, left, limit)
            if board.finished and board.total < at.total:
                self.say(
                    f"max_time ends the job after {at.first / at.total:.0%} of its usual length."
                )
        self._last_boundary = now, at.first

    def end(self, save: bool) -> None:
        self._ending, self._save_before_ending = True, save
        self._changed.notify_all()

    def _keep(self) -> None:
        result, failure = None, None
        try:
            with self.archive:
                result = self._already_finished() or self._train()
                self._servers.close_tables(self.generation)
        except ShardwalkError as error:
            failure = error
        except Exception as error:
            log.exception("the coordinator failed")
            failure = JobError("coordinator", repr(error), "See parameter server 0's log.")
        with self._changed:
            self.result = result
            self.failure = None if result else self.failure or failure
            self.board = None
            self._changed.notify_all()

    def _train(self) -> Manifest | None:
        while not self._ending:
            try:
                return self._watch(self._build())
            except StaleError as loss:
                with self._changed:
                    self.board = None
                    self.say(f"Going back to the last checkpoint, because of {loss}.")
        return None

    def _build(self) -> LeaseScheduler:
        manifest = self.archive.resumable(self.say)
        generation = secrets.token_hex(8)
        self._servers.open_tables(generation, self.spec.layout)
        position = copy.deepcopy(manifest.position) if manifest else Position(self.spec.plan.total)
        with self._changed:
            if manifest:
                self.job_id = manifest.job_id
                self.roster.records = copy.deepcopy(manifest.workers) | self.roster.records
            self.generation, self.restore_from = generation, manifest
            self.board = LeaseScheduler(
                self.spec.plan, position, is_timed=self.spec.max_seconds is not None
            )
            self._last_boundary = None
            self._changed.notify_all()
            return self.board

    def _already_finished(self) -> Manifest | None:
        """The job's last checkpoint, if this server was lost before its workers heard of it."""
        newest = next(iter(self.archive.manifests()), None)
        with self._changed:
            if newest and newest.finished and newest.fingerprint == self.spec.fingerprint:
                same_run = bool(self.run) and newest.run == self.run
                if same_run or newest.workers.keys() & self.roster.records.keys():
                    return newest
        return None

    def _watch(self, board: LeaseScheduler) -> Manifest | None:
        saved_share, saved_at = board.share_kept, time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: board.finished or self._ending,
                    min(_WATCH_SECONDS, self.spec.save_seconds),
                )
                # A job that all have left is put away. It resumes if any of them comes back.
                if not self._ending and len(self.roster.silent(time.monotonic())) == len(
                    self.roster.last_heard
                ):
                    self.end(save=True)
                finished, ending, share = board.finished, self._ending, board.share_kept
                # Taken before the rows, so that the rows hold at least this much work.
                record = copy.deepcopy((self.job_id, self.run, board.position, self.roster.records))
            if finished:
                return self.archive.commit(self.generation, *record, finished=True)
            due = self._is_due(time.monotonic() - saved_at, share - saved_share)
            if share != saved_share and (self._save_before_ending if ending else due):
                started = time.monotonic()
                try:
                    self.archive.commit(self.generation, *record, finished=False)
                except Unreachable:
                    raise
                except JobError as error:
                    self.say(f"No checkpoint was saved, and training goes on. {error}")
                saved_share, saved_at = share, time.monotonic()
                self._save_cost = saved_at - started
            if ending:
                return None
            self._servers.confirm(self.generation)

    def _is_due(self, seconds: float, share_gained: float) -> bool:
        cheap = seconds >= max(_MIN_SECONDS_APART, _SAVES_APART * self._save_cost)
        return seconds >= self.spec.save_seconds or (cheap and share_gained >= _SAVE_EVERY_SHARE)
