"""One job on the coordinator: builds its tables, watches the servers, and saves checkpoints."""

import copy
import secrets
import threading
import time

from param_server.archive import Archive
from param_server.client import Parameters
from param_server.leases import Board
from param_server.roster import Roster
from shardwalk_core.checkpoint import Manifest
from shardwalk_core.errors import JobError, ShardwalkError, Superseded
from shardwalk_core.events import log
from shardwalk_core.job import JobSpec, JobStatus, Position
from shardwalk_core.rpc import Unreachable

_WATCH_SECONDS = 1.0
_MOST_NOTICES = 200


class Keeper:
    """Its fields are guarded by `changed`. Its own thread does all the slow work, unlocked."""

    def __init__(
        self, spec: JobSpec, save_dir: str, servers: Parameters, changed: threading.Condition
    ) -> None:
        self.spec, self.archive = spec, Archive(save_dir, spec, servers)
        self._servers, self._changed = servers, changed
        self.job_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        self.opened = time.monotonic()
        self.run = ""
        self.expected_workers = 1
        self.roster = Roster()
        self.generation = ""
        self.board: Board | None = None
        self.restore_from: Manifest | None = None
        self.result: Manifest | None = None
        self.failure: ShardwalkError | None = None
        self._notices: list[str] = []
        self._ending = self._save_before_ending = False
        self.thread = threading.Thread(target=self._keep, daemon=True)

    @property
    def is_running(self) -> bool:
        return not (self.result or self.failure or self._ending)

    def say(self, notice: str) -> None:
        """Logs here, and on every worker."""
        log.info("%s", notice)
        if len(self._notices) < _MOST_NOTICES:
            self._notices.append(notice)

    def status(self) -> JobStatus:
        return JobStatus(
            job_id=self.job_id,
            task=self.spec.task,
            state="finished" if self.result else "running" if self.is_running else "failed",
            share_done=1.0 if self.result else self.board.share_done if self.board else 0.0,
            pairs=self.roster.pairs,
            loss=self.roster.loss,
            workers=self.roster.alive,
            notices=self._notices,
        )

    def drop(self, worker: str) -> None:
        self.roster.last_heard.pop(worker, None)
        if self.board:
            self.board.release(worker)
        self._changed.notify_all()

    def end(self, save: bool) -> None:
        self._ending, self._save_before_ending = True, save
        self._changed.notify_all()

    def _keep(self) -> None:
        result, failure = None, None
        try:
            with self.archive:
                result = self._train()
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
            except Superseded as loss:
                with self._changed:
                    self.board = None
                    self.say(f"Going back to the last checkpoint, because of {loss}.")
        return None

    def _build(self) -> Board:
        manifest = self.archive.resumable(self.say)
        generation = secrets.token_hex(8)
        self._servers.open_tables(generation, self.spec.layout)
        position = copy.deepcopy(manifest.position) if manifest else Position(self.spec.plan.total)
        with self._changed:
            if manifest:
                self.job_id = manifest.job_id
                self.roster.records = copy.deepcopy(manifest.workers) | self.roster.records
            self.generation, self.restore_from = generation, manifest
            self.board = Board(self.spec.plan, position)
            self._changed.notify_all()
            return self.board

    def _watch(self, board: Board) -> Manifest | None:
        saved, saved_at = copy.deepcopy(board.position), time.monotonic()
        while True:
            with self._changed:
                pause = min(_WATCH_SECONDS, self.spec.save_seconds)
                self._changed.wait_for(lambda: board.finished or self._ending, pause)
                finished, ending = board.finished, self._ending
                # Taken before the rows, so that the rows hold at least this much work.
                position, workers = copy.deepcopy((board.position, self.roster.records))
                moved = board.is_set_up and (position.first, position.units_done) != (
                    saved.first,
                    saved.units_done,
                )
            due = (
                self._save_before_ending
                if ending
                else (time.monotonic() - saved_at >= self.spec.save_seconds)
            )
            if finished:
                return self.archive.commit(self.generation, self.job_id, position, workers, True)
            if due and moved:
                try:
                    self.archive.commit(self.generation, self.job_id, position, workers, False)
                    saved = position
                except Unreachable:
                    raise
                except JobError as error:
                    self.say(f"No checkpoint was saved, and training goes on. {error}")
                saved_at = time.monotonic()
            if ending:
                return None
            self._servers.confirm(self.generation)
