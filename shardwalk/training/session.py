"""A worker's membership of a job: it joins, takes leases, and sends heartbeats."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import msgspec

from shardwalk import machine
from shardwalk.coordinator.stats import stats_message
from shardwalk.coordinator.workers import HEARTBEAT_SECONDS
from shardwalk.errors import ShardwalkError, StaleError
from shardwalk.events import Progress, log, measure
from shardwalk.formats.job import JobSpec, WarmStart
from shardwalk.models.meter import Activity, Meter
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import failure_message
from shardwalk.rpc.common_pb2 import Failure
from shardwalk.rpc.services import CoordinatorApi
from shardwalk.units import count_text

_MEASURE_EVERY_SHARE = 0.002


@dataclass(frozen=True)
class WorkerOptions:
    """How a worker was started. `run` is shared by the workers of one `shardwalk run`."""

    worker_id: int | None = None
    expected_workers: int = 1
    run: str = ""


class Session(Meter):
    """One worker's side of its calls to the coordinator. It also shows the job's progress."""

    def __init__(
        self, coordinator: CoordinatorApi, spec: JobSpec, options: WorkerOptions, threads: int
    ) -> None:
        self._coordinator = coordinator
        self._name = secrets.token_hex(8)
        self._joining = pb.JoinRequest(
            worker=self._name,
            worker_id=options.worker_id,
            host=socket.gethostname(),
            threads=threads,
            expected_workers=options.expected_workers,
            run=options.run,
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
        self._failure: Failure | None = None
        self._next_measure = 0.0
        self._job_metrics: dict[str, float] = {}

    def join(self) -> bool:
        """Join the job, or start it. Return False if this very job has already finished."""
        while (reply := self._coordinator.join(self._joining)).outcome == reply.ASK_AGAIN:
            time.sleep(0.1)
        self.worker_id = reply.worker_id
        return reply.outcome == reply.JOINED

    @contextlib.contextmanager
    def heartbeats(self) -> Iterator[None]:
        """Send heartbeats during the block. The last one says that this worker is leaving."""
        heart = threading.Thread(target=self._beat_until_leaving, daemon=True)
        heart.start()
        try:
            yield
        finally:
            self._leaving.set()
            heart.join(timeout=1)

    def fail_job(self, error: ShardwalkError) -> None:
        """Send the error with the last heartbeat, which then ends the job for every worker."""
        self._failure = failure_message(error)

    def next_lease(self) -> pb.Lease:
        self._requests += 1
        request = pb.NextRequest(worker=self._name, request=self._requests)
        with self.timing("idle"):
            while (lease := self._coordinator.next(request)).kind == lease.WAIT:
                pass
        self._lease, self.share_done = lease, 0.0
        return self._lease

    def claim(
        self, lease: pb.Lease, wanted: Sequence[int] = (), released: Sequence[int] = ()
    ) -> pb.ClaimReply:
        """Release output partitions, and wait for one of those wanted. Any thread may call."""
        request = pb.ClaimRequest(
            worker=self._name,
            generation=lease.generation,
            lease=lease.number,
            released=released,
            wanted=wanted,
        )
        while True:
            reply = self._coordinator.claim(request)
            if reply.granted or not wanted:
                return reply

    def complete(self, total: int, notes: str, notice: str, warm_start: WarmStart | None) -> None:
        request = pb.CompleteRequest(
            worker=self._name,
            generation=self._lease.generation,
            lease=self._lease.number,
            stats=self._stats_message(),
            total=total,
            notes=notes,
            notice=notice,
            warm_start=msgspec.json.encode(warm_start) if warm_start else b"",
        )
        self._coordinator.complete(request)

    def metrics(self) -> dict[str, float]:
        times = {
            f"{name}_seconds_total": getattr(self.stats, f"{name}_seconds")
            for name in get_args(Activity)
        }
        return times | {"pairs_total": self.stats.pairs, **self._job_metrics}

    def start_progress(self) -> pb.JobStatus:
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

    def _stats_message(self) -> pb.WorkerStats:
        self.stats.usage = machine.usage()
        return stats_message(self.stats)

    def _beat_until_leaving(self) -> None:
        leaving = False
        while not leaving:
            leaving = self._leaving.wait(HEARTBEAT_SECONDS)
            # The main thread gets the same error on its next call, and deals with it.
            with contextlib.suppress(ShardwalkError, StaleError):
                self._beat(leaving)

    def _beat(self, leaving: bool = False) -> pb.JobStatus:
        request = pb.HeartbeatRequest(
            worker=self._name,
            stats=self._stats_message(),
            lease=self._lease.number,
            share_done=self.share_done,
            leaving=leaving,
            failure=self._failure if leaving else None,
        )
        status = self._coordinator.heartbeat(request)
        with self._showing:
            self._show(status)
        return status

    def _show(self, status: pb.JobStatus) -> None:
        # A coordinator in this process has logged its notices itself.
        if not self._coordinator.is_local:
            for notice in status.notices[self._notices_shown :]:
                log.info("%s", notice)
            self._notices_shown = len(status.notices)
        if self._progress and status.HasField("loss"):
            speed = max(0, status.pairs - self._pairs_before) / self._progress.seconds
            detail = f"loss {status.loss:.4f}, {count_text(speed)} pairs/s"
            self._progress.update(status.share_done, detail)
            self._job_metrics = {"loss": status.loss, "share_done": status.share_done}
            is_first = self.worker_id == min((one.worker_id for one in status.workers), default=0)
            if is_first and status.share_done >= self._next_measure:
                self._next_measure = min(1.0, status.share_done + _MEASURE_EVERY_SHARE)
                measure(status.pairs, loss=status.loss, pairs_per_second=speed)
