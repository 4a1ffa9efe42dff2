"""Serves the coordinator's calls on parameter server 0. proto/params.proto has their contracts."""

import contextlib
import threading
import time
from collections.abc import Sequence

import msgspec

from shardwalk.coordinator.job import Job
from shardwalk.coordinator.workers import HEARTBEAT_SECONDS
from shardwalk.errors import StaleError
from shardwalk.formats.job import JobSpec
from shardwalk.params.client import ParameterClient
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Busy, checking_request, require
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.services import CoordinatorApi

# A call that waits for something to come free returns after this long.
_POLL_SECONDS = 1.0
# This must stay below the shortest deadline of a call.
_ALIVE_SECONDS = 5 * HEARTBEAT_SECONDS


class CoordinatorService(CoordinatorApi):
    """Runs one job at a time. It takes the lock, does the waiting, and leaves the rules to Job."""

    def __init__(self, save_dir: str, servers: ParameterClient) -> None:
        self._save_dir, self._servers = save_dir, servers
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting: list[tuple[pb.ClaimRequest, threading.Condition]] = []
        self._job: Job | None = None
        self._is_shut_down = False

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        with checking_request():
            spec = msgspec.json.decode(request.job, type=JobSpec)
        require(bool(request.worker), "a worker needs a name")
        with self._changed:
            if self._is_shut_down:
                raise Busy("it is stopping")
            if (job := self._latest()) and (reply := job.join(request, spec)) is not None:
                return reply
            self._job = Job(spec, self._save_dir, self._servers, self._changed)
            return self._job.start(request)

    def next(self, request: pb.NextRequest) -> pb.Lease:
        deadline = time.monotonic() + _POLL_SECONDS
        with self._changed:
            while (lease := self._current().lease(request)) is None:
                if not self._changed.wait(deadline - time.monotonic()):
                    return pb.Lease(kind=pb.Lease.WAIT)
            return lease

    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply:
        with self._changed:
            claim = self._current().claim(request)
            self._pass_on(request.released)
            if claim is None and request.wanted:
                self._waiting.append(waiting := (request, threading.Condition(self._lock)))
                waiting[1].wait(_POLL_SECONDS)
                self._waiting = [other for other in self._waiting if other is not waiting]
                claim = self._current().claim(request)
        if claim is None:
            return pb.ClaimReply(granted=False)
        return pb.ClaimReply(granted=True, partition=claim[0], number=claim[1])

    def complete(self, request: pb.CompleteRequest) -> Empty:
        with self._changed:
            self._current().complete(request)
        return Empty()

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.JobStatus:
        with self._changed:
            return self._current().heartbeat(request)

    def status(self, _: Empty) -> pb.JobStatus:
        with self._changed:
            return job.status() if (job := self._latest()) else pb.JobStatus()

    def is_alive(self, _: Empty) -> pb.IsAliveReply:
        asked = time.monotonic()
        with self._changed:
            while (job := self._latest()) and job.is_running and (heard := job.last_heartbeat):
                if heard > asked or time.monotonic() > asked + _ALIVE_SECONDS:
                    return pb.IsAliveReply(alive=heard > asked)
                self._changed.wait(HEARTBEAT_SECONDS / 10)
        return pb.IsAliveReply(alive=False)

    def metrics(self) -> dict[str, float]:
        status = self.status(Empty())
        found = {"job_share_done": status.share_done, "job_workers": len(status.workers)}
        return found if status.job_id else {}

    def shut_down(self, save: bool, seconds: float) -> None:
        """End the job, and wait up to that long for it to save what it has."""
        with self._changed:
            self._is_shut_down = True
            if (job := self._job) is None:
                return
            if job.is_running:
                job.end(save)
            self._changed.wait_for(lambda: not job.has_tables, seconds)
        # With no tables there is nothing to save, and the thread may be waiting for a lost server.
        job.wait_for_thread(_POLL_SECONDS)

    def _pass_on(self, released: Sequence[int]) -> None:
        """Give released partitions to claims that wait, and wake only those. All may be waiting."""
        free = set(released)
        for request, woken in self._waiting:
            with contextlib.suppress(StaleError):
                if not free.isdisjoint(request.wanted) and (
                    claim := self._current().claim(request)
                ):
                    free.discard(claim[0])
                    woken.notify()

    def _latest(self) -> Job | None:
        if self._job:
            self._job.drop_silent_workers()
        return self._job

    def _current(self) -> Job:
        if (job := self._latest()) is None:
            raise StaleError("this worker is not in the job")
        return job
