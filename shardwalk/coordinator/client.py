"""Reads a coordinator's status into the form that `shardwalk status` prints."""

from typing import Literal

from shardwalk.coordinator.stats import stats_from
from shardwalk.formats.job import JobStatus, WorkerRecord
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.services import CoordinatorApi

_STATES: dict[int, Literal["running", "finished", "stopped"]] = {
    pb.JobStatus.RUNNING: "running",
    pb.JobStatus.FINISHED: "finished",
    pb.JobStatus.STOPPED: "stopped",
}


def job_status(coordinator: CoordinatorApi) -> JobStatus | None:
    """Describe the latest job, or return None before the first one."""
    status = coordinator.status(Empty())
    if not status.job_id:
        return None
    return JobStatus(
        job_id=status.job_id,
        task=status.task,
        state=_STATES[status.state],
        share_done=status.share_done,
        pairs=status.pairs,
        loss=status.loss if status.HasField("loss") else None,
        workers=[
            WorkerRecord(one.worker_id, one.host, one.threads, stats_from(one.stats))
            for one in status.workers
        ],
        heartbeats=status.heartbeats,
        notices=list(status.notices),
    )
