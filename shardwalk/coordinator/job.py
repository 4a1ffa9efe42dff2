"""One job on the coordinator: its workers, its leases, its tables and its checkpoints.

The job's own thread builds the tables, watches the parameter servers and saves checkpoints. When a
server is lost, it rebuilds the tables from the last checkpoint under a new generation.
"""

import copy
import math
import secrets
import threading
import time

import msgspec

from shardwalk.coordinator.checkpoints import CheckpointManager
from shardwalk.coordinator.leases import ActiveLease, GroupScheduler, LeaseScheduler, units_for
from shardwalk.coordinator.stats import stats_from, stats_message
from shardwalk.coordinator.workers import WorkerRegistry
from shardwalk.errors import JobError, ShardwalkError, StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import JobSpec, Position, WarmStart
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Unreachable, checking_request, error_from, failure_message

_WATCH_SECONDS = 0.5
_MAX_NOTICES = _MAX_LOSSES = 400
_TRAINING_SHARE = 0.95
# A short job is also saved at each such share of its length, if that takes little of its time.
_SAVE_EVERY_SHARE, _SAVES_APART, _MIN_SECONDS_APART = 0.05, 20, 1.0
_GUESSED_SAVE_SPEED = 300e6
# A worker that stays silent for this long, while another wants its place, is taken for dead.
_RIVAL_SECONDS = 3.0
# Training starts without the expected workers that are later than this.
_GATHER_SECONDS = 10.0


class Job:
    """The state of one job. Callers hold `changed`, which guards it and signals every change.

    The job's thread does its slow work without that lock.
    """

    def __init__(
        self, spec: JobSpec, save_dir: str, servers: ParameterClient, changed: threading.Condition
    ) -> None:
        self._spec, self._servers, self._changed = spec, servers, changed
        self._checkpoints = CheckpointManager(save_dir, spec, CheckpointClient(servers.servers))
        self._job_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        self._opened = time.monotonic()
        self._run = self._generation = ""
        self._workers, self._expected_workers = WorkerRegistry(), 1
        self._first_asked: dict[str, float] = {}
        self._last_completed: dict[str, tuple[str, int]] = {}
        self._scheduler: LeaseScheduler | None = None
        self._restore_from: Manifest | None = None
        self._result: Manifest | None = None
        self._failure: ShardwalkError | None = None
        self._last_boundary: tuple[float, int] | None = None
        columns = sum(table.columns for table in spec.layout.tables)
        self._save_cost = 4 * spec.layout.nodes * columns / _GUESSED_SAVE_SPEED
        self._notices: list[str] = []
        self._ending = self._save_before_ending = False
        self._thread = threading.Thread(target=self._run_to_end, daemon=True)

    def start(self, request: pb.JoinRequest) -> pb.JoinReply:
        """Start the job's thread, and admit the first worker."""
        self._thread.start()
        return self._admit(request)

    @property
    def is_running(self) -> bool:
        return not (self._result or self._failure or self._ending)

    @property
    def has_tables(self) -> bool:
        return self._scheduler is not None

    @property
    def last_heartbeat(self) -> float | None:
        """When any of the listed workers was last heard from."""
        return max(self._workers.last_heard.values(), default=None)

    def join(self, request: pb.JoinRequest, spec: JobSpec) -> pb.JoinReply | None:
        """Answer a worker that wants to train `spec`. None means that a new job is to start."""
        ask_again = pb.JoinReply(outcome=pb.JoinReply.ASK_AGAIN)
        same = (self._spec.task, self._spec.fingerprint) == (spec.task, spec.fingerprint)
        is_known = request.worker in self._workers.records
        if self.is_running:
            if not self._settle_rivals(request, spec, same):
                return ask_again
            if same and (self._workers.last_heard or is_known):
                return self._admit(request)
            self.end(save=True)
        else:
            is_member = is_known or (request.run and request.run == self._run)
            if is_member and self._failure:
                raise error_from(failure_message(self._failure))
            if same and self._result and is_member:
                return self._admit(request)
            if same and self._result and not request.run:
                return pb.JoinReply(outcome=pb.JoinReply.LATECOMER)
        return ask_again if self._thread.is_alive() else None

    def lease(self, request: pb.NextRequest) -> pb.Lease | None:
        """Grant the worker's next piece of work, or return None if there is none just now."""
        self._require_member(request.worker)
        if self._result:
            return pb.Lease(
                kind=pb.Lease.FINISHED,
                manifest=msgspec.json.encode(self._result),
                folder=str(self._checkpoints.folder / self._result.name),
            )
        if (scheduler := self._scheduler) is None:
            return None
        held = scheduler.lease(request.worker, request.request, self._units())
        return self._lease_message(scheduler, held) if held else None

    def claim(self, request: pb.ClaimRequest) -> tuple[int, int] | None:
        scheduler = self._scheduler_for(request.worker, request.generation)
        return scheduler.claim(request.worker, request.lease, request.released, request.wanted)

    def complete(self, request: pb.CompleteRequest) -> None:
        with checking_request():
            warm = request.warm_start and msgspec.json.decode(request.warm_start, type=WarmStart)
        self._hear(request.worker, request.stats)
        if self._last_completed.get(request.worker) == (request.generation, request.lease):
            return
        scheduler = self._scheduler_for(request.worker, request.generation)
        scheduler.complete(request.worker, request.lease, request.total, request.notes)
        scheduler.position.warm_start = warm or scheduler.position.warm_start
        self._last_completed[request.worker] = request.generation, request.lease
        self._enforce_time_limit(scheduler)
        if request.notice:
            self._announce(request.notice[:1000])
        self._changed.notify_all()

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.JobStatus:
        self._hear(request.worker, request.stats)
        held = self._scheduler and self._scheduler.held.get(request.worker)
        if held and held.number == request.lease and 0 <= request.share_done <= 1:
            held.share_done = request.share_done
        status = self.status()
        if request.HasField("failure") and self.is_running:
            self._failure = error_from(request.failure)
            self.end(save=False)
        if request.leaving:
            self._drop(request.worker)
        return status

    def status(self) -> pb.JobStatus:
        states, scheduler = pb.JobStatus, self._scheduler
        unfinished = states.RUNNING if self.is_running else states.STOPPED
        return pb.JobStatus(
            job_id=self._job_id,
            task=self._spec.task,
            state=states.FINISHED if self._result else unfinished,
            share_done=1.0 if self._result else scheduler.share_done if scheduler else 0.0,
            pairs=self._workers.pairs,
            loss=self._workers.loss,
            workers=[
                pb.Worker(
                    worker_id=one.worker_id,
                    host=one.host,
                    threads=one.threads,
                    stats=stats_message(one.tally),
                )
                for one in self._workers.alive
            ],
            heartbeats=self._workers.heartbeats,
            notices=self._notices,
            run=self._run,
        )

    def drop_silent_workers(self) -> None:
        for worker in self._workers.silent(time.monotonic()):
            if self.is_running:
                lost = self._workers.records[worker]
                self._announce(
                    f"Worker {lost.worker_id} on {lost.host} fell silent. Others take its work."
                )
            self._drop(worker)

    def end(self, save: bool) -> None:
        """Ask the job's thread to stop, perhaps after a last checkpoint."""
        self._ending, self._save_before_ending = True, save
        self._changed.notify_all()

    def wait_for_thread(self, seconds: float) -> None:
        """Unlike the other methods, this must be called without the lock."""
        self._thread.join(seconds)

    def _admit(self, request: pb.JoinRequest) -> pb.JoinReply:
        wanted = request.worker_id if request.HasField("worker_id") else None
        now = time.monotonic()
        worker_id = self._workers.admit(request.worker, wanted, request.host, request.threads, now)
        self._run = request.run or self._run
        self._expected_workers = max(self._expected_workers, request.expected_workers)
        self._changed.notify_all()
        return pb.JoinReply(outcome=pb.JoinReply.JOINED, worker_id=worker_id)

    def _settle_rivals(self, request: pb.JoinRequest, spec: JobSpec, same: bool) -> bool:
        """Refuse a worker that clashes with a live one. Return False while that one may be dead."""
        rivals, cause, remedy = self._clash(request, spec, same)
        rivals = [rival for rival in rivals if rival != request.worker]
        now = time.monotonic()
        first_asked = self._first_asked.setdefault(request.worker, now)
        is_alive = any(self._workers.last_heard[rival] > first_asked for rival in rivals)
        if rivals and not is_alive and now - first_asked < _RIVAL_SECONDS:
            return False
        del self._first_asked[request.worker]
        if is_alive:
            # A launched run has only come at a bad time. A worker started by hand has wrong flags.
            raise (JobError if request.run else UserError)(f"job {self._job_id}", cause, remedy)
        for rival in rivals:
            self._drop(rival)
        return True

    def _clash(
        self, request: pb.JoinRequest, spec: JobSpec, same: bool
    ) -> tuple[list[str], str, str]:
        """Return the workers that cannot share the job with this one, the cause and the remedy."""
        everyone = list(self._workers.last_heard)
        if not same:
            changes = spec.differences(self._spec, "in the job")
            cause = changes or f"task_name is {spec.task} here but {self._spec.task} in the job"
            return everyone, cause, "Use the running job's config, or wait for its end."
        if request.run and self._run and request.run != self._run:
            return everyone, "another run is training it", "Wait for its end."
        twins = self._workers.with_id(request.worker_id) if request.HasField("worker_id") else []
        hosts = ", ".join(self._workers.records[twin].host for twin in twins)
        cause = f"worker {request.worker_id} is already at work on {hosts}"
        return twins, cause, "Give each worker its own --worker_id, or leave it out."

    def _require_member(self, worker: str) -> None:
        if worker not in self._workers.last_heard:
            raise StaleError("this worker is not in the job")
        if self._failure:
            raise error_from(failure_message(self._failure))
        if not (self.is_running or self._result):
            raise StaleError("the job has been stopped")

    def _scheduler_for(self, worker: str, generation: str) -> LeaseScheduler:
        self._require_member(worker)
        if self._scheduler is None or self._generation != generation:
            raise StaleError("the tables have been rebuilt")
        return self._scheduler

    def _units(self) -> int:
        gathering = time.monotonic() - self._opened < _GATHER_SECONDS
        # A resumed job has the records of earlier workers too.
        came = self._workers.last_heard if self._spec.plan.grouped else self._workers.records
        if gathering and len(came) < self._expected_workers:
            return 0
        return units_for(self._spec.plan, len(self._workers.last_heard), self._workers.speeds)

    def _lease_message(self, scheduler: LeaseScheduler, held: ActiveLease) -> pb.Lease:
        at = scheduler.position
        restoring = held.kind == pb.Lease.SET_UP and self._restore_from
        return pb.Lease(
            kind=held.kind,
            generation=self._generation,
            number=held.number,
            min_valid_token=scheduler.min_valid_token,
            first=at.first,
            count=at.count,
            total=scheduler.total,
            is_cut_short=scheduler.total < at.total,
            output_shift=scheduler.plan.output_shift if at.units > 1 else 0,
            unit=held.unit,
            units=at.units,
            members=held.members,
            last_group=scheduler.last_group,
            next_count=scheduler.episode_size(at.first + at.count),
            workers=len(self._workers.last_heard),
            notes=at.notes,
            salt=at.warm_start.salt if at.warm_start else 0,
            manifest=msgspec.json.encode(self._restore_from) if restoring else b"",
        )

    def _announce(self, notice: str) -> None:
        """Log a line here, and on every worker."""
        log.info("%s", notice)
        if len(self._notices) < _MAX_NOTICES:
            self._notices.append(notice)

    def _hear(self, worker: str, stats: pb.WorkerStats) -> None:
        self._require_member(worker)
        workers = self._workers
        workers.hear(worker, stats_from(stats), time.monotonic())
        if self._scheduler and workers.loss is not None and math.isfinite(workers.loss):
            losses = self._scheduler.position.losses
            if not losses or workers.pairs - losses[-1][0] > workers.pairs / _MAX_LOSSES:
                losses.append((workers.pairs, workers.loss))
            if len(losses) > _MAX_LOSSES:
                del losses[1::2]

    def _drop(self, worker: str) -> None:
        self._workers.last_heard.pop(worker, None)
        if self._scheduler:
            self._scheduler.release(worker)
        least = self._spec.plan.least_units
        if (
            self._spec.plan.grouped
            and self.is_running
            and 0 < len(self._workers.last_heard) < least
        ):
            self._announce(f"Waiting for a worker, because the tables need the memory of {least}.")
        self._changed.notify_all()

    def _enforce_time_limit(self, scheduler: LeaseScheduler) -> None:
        now, at, limit = time.monotonic(), scheduler.position, self._spec.max_seconds
        if at.count or not limit:
            return
        if self._last_boundary and at.first > self._last_boundary[1]:
            speed = (at.first - self._last_boundary[1]) / (now - self._last_boundary[0])
            left = _TRAINING_SHARE * limit - self._save_cost - (now - self._opened)
            scheduler.fit_to_time(speed, left, limit)
            if scheduler.finished and scheduler.total < at.total:
                share = at.first / at.total
                self._announce(f"max_time ends the job after {share:.0%} of its usual length.")
        self._last_boundary = now, at.first

    # The methods below run on the job's own thread.

    def _run_to_end(self) -> None:
        result, failure = None, None
        try:
            with self._checkpoints:
                result = self._already_finished() or self._train()
                self._servers.close_tables(self._generation)
        except ShardwalkError as error:
            failure = error
        except Exception as error:
            log.exception("the coordinator failed")
            failure = JobError("coordinator", repr(error), "See parameter server 0's log.")
        with self._changed:
            self._result = result
            self._failure = None if result else self._failure or failure
            self._scheduler = None
            self._changed.notify_all()

    def _train(self) -> Manifest | None:
        while not self._ending:
            try:
                return self._watch(self._build())
            except StaleError as loss:
                with self._changed:
                    self._scheduler = None
                    self._announce(f"Going back to the last checkpoint, because of {loss}.")
                    self._changed.notify_all()
        return None

    def _build(self) -> LeaseScheduler:
        """Open a new generation of the tables. A worker's set-up lease then fills them."""
        spec, manifest = self._spec, self._checkpoints.resumable(self._announce)
        generation = secrets.token_hex(8)
        self._servers.open_tables(generation, spec.layout)
        position = copy.deepcopy(manifest.position) if manifest else Position(spec.plan.total)
        with self._changed:
            if manifest:
                self._job_id = manifest.job_id
                self._workers.records = copy.deepcopy(manifest.workers) | self._workers.records
            self._generation, self._restore_from = generation, manifest
            is_timed = spec.max_seconds is not None
            self._scheduler = (
                GroupScheduler(spec.plan, position, is_timed, self._workers.names_alive)
                if spec.plan.grouped
                else LeaseScheduler(spec.plan, position, is_timed)
            )
            self._last_boundary = None
            self._changed.notify_all()
            return self._scheduler

    def _already_finished(self) -> Manifest | None:
        """Find the job's last checkpoint, if its workers or its output never got it."""
        newest = next(iter(self._checkpoints.manifests()), None)
        with self._changed:
            if newest and newest.finished and newest.fingerprint == self._spec.fingerprint:
                same_run = bool(self._run) and newest.run == self._run
                if same_run or newest.workers.keys() & self._workers.records.keys():
                    return newest
        return self._checkpoints.unpublished(self._announce) if self._run else None

    def _watch(self, scheduler: LeaseScheduler) -> Manifest | None:
        """Save checkpoints until the job ends. Raise StaleError if a server is lost."""
        saved_share, saved_at, stopping = scheduler.share_kept, time.monotonic(), None
        while True:
            with self._changed:
                pause = 0 if stopping else min(_WATCH_SECONDS, self._spec.save_seconds)
                self._changed.wait_for(
                    lambda: scheduler.finished or scheduler.must_commit or self._ending, pause
                )
                must_commit = scheduler.must_commit
                # A job that has no live worker is saved and stopped. It resumes if one comes back.
                silent = self._workers.silent(time.monotonic())
                if not self._ending and len(silent) == len(self._workers.last_heard):
                    self.end(save=True)
                finished, ending, share = scheduler.finished, self._ending, scheduler.share_kept
                # This is copied before the rows are, so that they hold at least this much work.
                record = copy.deepcopy(
                    (self._job_id, self._run, scheduler.position, self._workers.records)
                )
            if must_commit:
                # This thread also saves, so no checkpoint has a part of a group's rows.
                self._servers.commit(self._generation, scheduler.last_group)
                with self._changed:
                    scheduler.must_commit = False
                    self._changed.notify_all()
            if finished:
                return self._checkpoints.commit(self._generation, *record, finished=True)
            due = stopping or self._is_due(time.monotonic() - saved_at, share - saved_share)
            if share != saved_share and (self._save_before_ending if ending else due):
                started = time.monotonic()
                try:
                    self._checkpoints.commit(self._generation, *record, finished=False)
                except Unreachable:
                    raise
                except JobError as error:
                    self._announce(f"No checkpoint was saved, and training goes on. {error}")
                saved_share, saved_at = share, time.monotonic()
                self._save_cost = saved_at - started
            if ending:
                return None
            if stopping:
                # Closing the tables tells that server that it may go.
                generation, self._generation = self._generation, ""
                self._servers.close_tables(generation)
                raise StaleError(f"{stopping}: it is stopping")
            stopping = self._servers.confirm(self._generation)

    def _is_due(self, seconds: float, share_gained: float) -> bool:
        cheap = seconds >= max(_MIN_SECONDS_APART, _SAVES_APART * self._save_cost)
        return seconds >= self._spec.save_seconds or (cheap and share_gained >= _SAVE_EVERY_SHARE)
