"""The Coordinator service, on server 0. proto/params.proto states each call's contract."""

import threading
import time

import msgspec

from shardwalk.coordinator.job import Job
from shardwalk.coordinator.leases import ActiveLease, LeaseScheduler, units_for
from shardwalk.errors import Failure, JobError, ShardwalkError, StaleError, UserError
from shardwalk.formats.job import JobSpec, WarmStart, WorkerStats
from shardwalk.params.client import ParameterClient
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import require

# Kubernetes and Slurm allow 30 seconds between SIGTERM and SIGKILL.
LAST_SAVE_SECONDS = 25.0
# A call that waits for something to come free returns after this long.
_POLL_SECONDS = 1.0
# A worker that stays silent for this long, while another wants its place, is taken for dead.
_RIVAL_SECONDS = 3.0
# Training starts without expected workers that are later than this.
_GATHER_SECONDS = 10.0
_ASK_AGAIN = pb.JoinReply(outcome=pb.JoinReply.ASK_AGAIN)


class CoordinatorService:
    def __init__(self, save_dir: str, servers: ParameterClient) -> None:
        self._save_dir, self._servers = save_dir, servers
        self._changed = threading.Condition()
        self._job: Job | None = None
        self._first_asked: dict[str, float] = {}
        self._completed: dict[str, int] = {}

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        spec = msgspec.json.decode(request.job, type=JobSpec)
        require(bool(request.worker), "a worker needs a name")
        with self._changed:
            job = self._current()
            same = job is not None and (job.spec.task, job.spec.fingerprint) == (
                spec.task,
                spec.fingerprint,
            )
            if job is not None and not job.is_running:
                member = request.worker in job.roster.records or (
                    request.run and request.run == job.run
                )
                if member and job.failure:
                    raise job.failure.failure().error()
                if same and job.result and member:
                    return self._admit(job, request)
                if same and job.result and not request.run:
                    return pb.JoinReply(outcome=pb.JoinReply.LATECOMER)
            elif job is not None:
                if not self._settle_rivals(job, request, spec, same):
                    return _ASK_AGAIN
                if same and (job.roster.last_heard or request.worker in job.roster.records):
                    return self._admit(job, request)
                job.end(save=True)
            if job is not None and job.thread.is_alive():
                return _ASK_AGAIN
            self._job = job = Job(spec, self._save_dir, self._servers, self._changed)
            self._first_asked.clear()
            self._completed.clear()
            job.thread.start()
            return self._admit(job, request)

    def next(self, request: pb.NextRequest) -> pb.Lease:
        deadline = time.monotonic() + _POLL_SECONDS
        with self._changed:
            while True:
                job = self._job_of(request.worker)
                if job.result:
                    return pb.Lease(
                        kind=pb.Lease.FINISHED,
                        manifest=msgspec.json.encode(job.result),
                        folder=str(job.archive.folder / job.result.name),
                    )
                if job.board and (
                    held := job.board.lease(request.worker, request.request, _units(job))
                ):
                    return _describe(job, job.board, held)
                if not self._changed.wait(deadline - time.monotonic()):
                    return pb.Lease(kind=pb.Lease.WAIT)

    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply:
        deadline = time.monotonic() + _POLL_SECONDS
        with self._changed:
            # What this call gives back may be what another is waiting for.
            self._changed.notify_all()
            while True:
                board = self._board_of(request.worker, request.generation)
                if claim := board.claim(
                    request.worker, request.lease, request.released, request.wanted
                ):
                    return pb.ClaimReply(granted=True, partition=claim[0], number=claim[1])
                if not request.wanted or not self._changed.wait(deadline - time.monotonic()):
                    return pb.ClaimReply(granted=False)

    def complete(self, request: pb.CompleteRequest) -> pb.Empty:
        tally = msgspec.json.decode(request.tally, type=WorkerStats)
        warm_start = request.warm_start and msgspec.json.decode(request.warm_start, type=WarmStart)
        with self._changed:
            job = self._job_of(request.worker)
            job.hear(request.worker, tally)
            receipt = hash((request.generation, request.lease))
            if self._completed.get(request.worker) != receipt:
                board = self._board_of(request.worker, request.generation)
                board.complete(request.worker, request.lease, request.total, request.notes)
                board.position.warm_start = warm_start or board.position.warm_start
                self._completed[request.worker] = receipt
                job.enforce_time_limit(board)
                if request.notice:
                    job.say(request.notice[:1000])
                self._changed.notify_all()
        return pb.Empty()

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.JobStatus:
        tally = msgspec.json.decode(request.tally, type=WorkerStats)
        failure = request.failure and msgspec.json.decode(request.failure, type=Failure)
        with self._changed:
            job = self._job_of(request.worker)
            job.hear(request.worker, tally)
            held = job.board and job.board.held.get(request.worker)
            if held and held.number == request.lease and 0 <= request.share_done <= 1:
                held.share_done = request.share_done
            status = pb.JobStatus(status=msgspec.json.encode(job.status()))
            if failure and job.is_running:
                job.failure = failure.error()
                job.end(save=False)
            if request.leaving:
                job.drop(request.worker)
            return status

    def status(self, _: pb.Empty) -> pb.JobStatus:
        with self._changed:
            job = self._current()
            return pb.JobStatus(status=msgspec.json.encode(job.status()) if job else b"")

    def figures(self) -> dict[str, float]:
        with self._changed:
            if (job := self._current()) is None:
                return {}
            return {"job_share_done": job.status().share_done, "job_workers": len(job.roster.alive)}

    def shut_down(self, save: bool, seconds: float) -> None:
        """Ends the job, and waits that long for it to save what it has."""
        with self._changed:
            job = self._job
            if job is not None and job.is_running:
                job.end(save)
        if job is not None:
            job.thread.join(seconds)

    def _current(self) -> Job | None:
        job = self._job
        for worker in job.roster.silent(time.monotonic()) if job else []:
            assert job is not None
            if job.is_running:
                lost = job.roster.records[worker]
                job.say(
                    f"Worker {lost.worker_id} on {lost.host} fell silent. Others take its work."
                )
            job.drop(worker)
        return job

    def _job_of(self, worker: str) -> Job:
        job = self._current()
        if job is None or worker not in job.roster.last_heard:
            raise StaleError("this worker is not in the job")
        if job.failure:
            raise job.failure.failure().error()
        if not (job.is_running or job.result):
            raise StaleError("the job has been put away")
        return job

    def _board_of(self, worker: str, generation: str) -> LeaseScheduler:
        job = self._job_of(worker)
        if job.board is None or job.generation != generation:
            raise StaleError("the tables have been rebuilt")
        return job.board

    def _admit(self, job: Job, request: pb.JoinRequest) -> pb.JoinReply:
        wanted = request.worker_id if request.HasField("worker_id") else None
        now = time.monotonic()
        worker_id = job.roster.admit(request.worker, wanted, request.host, request.threads, now)
        job.run = request.run or job.run
        job.expected_workers = max(job.expected_workers, request.expected_workers)
        self._changed.notify_all()
        return pb.JoinReply(outcome=pb.JoinReply.JOINED, worker_id=worker_id)

    def _settle_rivals(self, job: Job, request: pb.JoinRequest, spec: JobSpec, same: bool) -> bool:
        """Refuses a worker that clashes with a live one. False while that one may yet be dead."""
        rivals, error = _clash(job, request, spec, same)
        rivals = [rival for rival in rivals if rival != request.worker]
        now = time.monotonic()
        first_asked = self._first_asked.setdefault(request.worker, now)
        if (
            rivals
            and now - first_asked < _RIVAL_SECONDS
            and all(job.roster.last_heard[rival] <= first_asked for rival in rivals)
        ):
            return False
        del self._first_asked[request.worker]
        if any(job.roster.last_heard[rival] > first_asked for rival in rivals):
            raise error
        for rival in rivals:
            job.drop(rival)
        return True


def _clash(
    job: Job, request: pb.JoinRequest, spec: JobSpec, same: bool
) -> tuple[list[str], ShardwalkError]:
    """The workers that cannot share the job with this one, and what to say if they are alive."""
    everyone, place = list(job.roster.last_heard), f"job {job.job_id}"
    if not same:
        changes = spec.differences(job.spec, "in the job")
        cause = changes or f"task_name is {spec.task} here but {job.spec.task} in the job"
        return everyone, UserError(
            place, cause, "Use the running job's config, or wait for its end."
        )
    if request.run and job.run and request.run != job.run:
        return everyone, JobError(place, "another run is training it", "Wait for its end.")
    twins = job.roster.with_id(request.worker_id) if request.HasField("worker_id") else []
    hosts = ", ".join(job.roster.records[twin].host for twin in twins)
    cause = f"worker {request.worker_id} is already at work on {hosts}"
    return twins, UserError(place, cause, "Give each worker its own --worker_id, or leave it out.")


def _units(job: Job) -> int:
    alive = len(job.roster.last_heard)
    gathering = time.monotonic() - job.opened < _GATHER_SECONDS
    if gathering and len(job.roster.records) < job.expected_workers:
        return 0
    return units_for(job.spec.plan, alive, job.roster.speeds)


def _describe(job: Job, board: LeaseScheduler, held: ActiveLease) -> pb.Lease:
    at = board.position
    restoring = held.kind == pb.Lease.SET_UP and job.restore_from
    return pb.Lease(
        kind=held.kind,
        generation=job.generation,
        number=held.number,
        min_valid_token=board.min_valid_token,
        first=at.first,
        count=at.count,
        total=board.total,
        is_cut_short=board.total < at.total,
        output_shift=board.plan.output_shift if at.units > 1 else 0,
        unit=held.unit,
        units=at.units,
        next_count=board.episode_size(at.first + at.count),
        workers=len(job.roster.last_heard),
        notes=at.notes,
        manifest=msgspec.json.encode(job.restore_from) if restoring else b"",
    )
