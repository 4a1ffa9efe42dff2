"""A worker's membership of a job: joining, leases and heartbeats."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from shardwalk import machine
from shardwalk.coordinator.workers import HEARTBEAT_SECONDS
from shardwalk.errors import ShardwalkError, StaleError
from shardwalk.events import Progress, log, measure
from shardwalk.formats.job import JobSpec, JobStatus, WarmStart, WorkerStats
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Direct, Endpoint
from shardwalk.units import count_text

Activity = Literal["sampling", "transfer", "idle", "arithmetic"]

_MEASURE_EVERY_SHARE = 0.002


@dataclass(frozen=True)
class WorkerOptions:
    """How a worker was started."""

    worker_id: int | None = None
    expected_workers: int = 1
    run: str = ""


def job_status(coordinator: Endpoint) -> JobStatus | None:
    status = coordinator.call("Status", pb.Empty()).status
    return msgspec.json.decode(status, type=JobStatus) if status else None


class Meter:
    """What a step reports as it goes."""

    def __init__(self) -> None:
        self.tally = WorkerStats()
        self.share_done = 0.0
        """Of the lease in hand."""

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Books the time that the worker's main thread spends in the block."""
        started, field = time.monotonic(), f"{activity}_seconds"
        try:
            yield
        finally:
            setattr(self.tally, field, getattr(self.tally, field) + time.monotonic() - started)


class Session(Meter):
    def __init__(
        self, coordinator: Endpoint, spec: JobSpec, seat: WorkerOptions, threads: int
    ) -> None:
        self._coordinator = coordinator
        self._name = secrets.token_hex(8)
        self._joining = pb.JoinRequest(
            worker=self._name,
            worker_id=seat.worker_id,
            host=socket.gethostname(),
            threads=threads,
            expected_workers=seat.expected_workers,
            run=seat.run,
            job=msgspec.json.encode(spec),
        )
        self.worker_id = 0
        super().__init__()
        self._lease = pb.Lease()
        self._requests = 0
        self._progress: Progress | None = None
        self._pairs_before = self._notices_shown = 0
        self._showing = threading.Lock()
        self._leaving = threading.Event()
        self._failure = b""
        self._next_measure = 0.0
        self._job_figures: dict[str, float] = {}

    def join(self) -> bool:
        """False if this very job has already finished."""
        while (reply := self._coordinator.call("Join", self._joining)).outcome == reply.ASK_AGAIN:
            time.sleep(0.1)
        self.worker_id = reply.worker_id
        return bool(reply.outcome == reply.JOINED)

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """Sends heartbeats, and at the end says goodbye so that nobody waits for this worker."""
        heart = threading.Thread(target=self._beat_until_leaving, daemon=True)
        heart.start()
        try:
            yield
        finally:
            self._leaving.set()
            heart.join(timeout=1)

    def fail_job(self, error: ShardwalkError) -> None:
        """Has the goodbye end the job for every worker."""
        self._failure = msgspec.json.encode(error.failure())

    def next_lease(self) -> pb.Lease:
        self._requests += 1
        request = pb.NextRequest(worker=self._name, request=self._requests)
        with self.timing("idle"):
            while (lease := self._coordinator.call("Next", request)).kind == lease.WAIT:
                pass
        self._lease, self.share_done = lease, 0.0
        return self._lease

    def claim(
        self, lease: pb.Lease, wanted: Sequence[int] = (), released: Sequence[int] = ()
    ) -> pb.ClaimReply:
        """Gives back output partitions, and waits for one of those wanted. Any thread may call."""
        request = pb.ClaimRequest(
            worker=self._name,
            generation=lease.generation,
            lease=lease.number,
            released=released,
            wanted=wanted,
        )
        while True:
            reply: pb.ClaimReply = self._coordinator.call("Claim", request)
            if reply.granted or not wanted:
                return reply

    def complete(self, total: int, notes: str, notice: str, warm_start: WarmStart | None) -> None:
        request = pb.CompleteRequest(
            worker=self._name,
            generation=self._lease.generation,
            lease=self._lease.number,
            tally=self._encoded_tally(),
            total=total,
            notes=notes,
            notice=notice,
            warm_start=msgspec.json.encode(warm_start) if warm_start else b"",
        )
        self._coordinator.call("Complete", request)

    def figures(self) -> dict[str, float]:
        times = {
            f"{name}_seconds_total": getattr(self.tally, f"{name}_seconds")
            for name in get_args(Activity)
        }
        return times | {"pairs_total": self.tally.pairs, **self._job_figures}

    def start_progress(self) -> JobStatus:
        status = self._beat()
        self._pairs_before, self._progress = status.pairs, Progress("Training", status.share_done)
        return status

    def end_progress(self) -> None:
        with contextlib.suppress(ShardwalkError, StaleError):
            self._beat()
        with self._showing:
            if self._progress:
                self._progress.end()
            self._progress = None

    def _encoded_tally(self) -> bytes:
        self.tally.usage = machine.usage()
        return msgspec.json.encode(self.tally)

    def _beat_until_leaving(self) -> None:
        leaving = False
        while not leaving:
            leaving = self._leaving.wait(HEARTBEAT_SECONDS)
            # The main thread meets the same trouble on its next call, and deals with it.
            with contextlib.suppress(ShardwalkError, StaleError):
                self._beat(leaving)

    def _beat(self, leaving: bool = False) -> JobStatus:
        request = pb.HeartbeatRequest(
            worker=self._name,
            tally=self._encoded_tally(),
            lease=self._lease.number,
            share_done=self.share_done,
            leaving=leaving,
            failure=self._failure if leaving else b"",
        )
        reply = self._coordinator.call("Heartbeat", request)
        status = msgspec.json.decode(reply.status, type=JobStatus)
        with self._showing:
            self._show(status)
        return status

    def _show(self, status: JobStatus) -> None:
        # A coordinator in this process has logged its notices itself.
        if not isinstance(self._coordinator, Direct):
            for notice in status.notices[self._notices_shown :]:
                log.info("%s", notice)
            self._notices_shown = len(status.notices)
        if self._progress and status.loss is not None:
            speed = max(0, status.pairs - self._pairs_before) / self._progress.seconds
            detail = f"loss {status.loss:.4f}, {count_text(speed)} pairs/s"
            self._progress.update(status.share_done, detail)
            self._job_figures = {"loss": status.loss, "share_done": status.share_done}
            is_first = self.worker_id == min((one.worker_id for one in status.workers), default=0)
            if is_first and status.share_done >= self._next_measure:
                self._next_measure = min(1.0, status.share_done + _MEASURE_EVERY_SHARE)
                measure(status.pairs, loss=status.loss, pairs_per_second=speed)
