"""Tells the user who joined a job, and where its time went."""

import logging

from shardwalk.events import log
from shardwalk.formats.checkpoint import Manifest
from shardwalk.graph.client import GraphClient
from shardwalk.params.client import ParameterClient
from shardwalk.training.session import Session
from shardwalk.units import count_text, duration_text, plural

# Waiting for less than this share of the time is not worth another machine.
_MIN_WAITING_SHARE = 0.25
_SHORT_JOB_SECONDS = 10.0


def log_members(graph: GraphClient, parameters: ParameterClient, session: Session) -> None:
    """Start the progress display, and on a cluster list the job's processes."""
    status = session.start_progress()
    if graph.is_local:
        return
    param_servers = ["parameters in this process"] if parameters.local else parameters.servers
    workers = [
        f"worker {worker.worker_id} on {worker.host} ({plural(worker.threads, 'thread')})"
        for worker in status.workers
    ]
    members = "".join(f"\n  {member}" for member in [*graph.servers, *param_servers, *workers])
    log.info(
        "Joined job %s as worker %d. The cluster:%s", status.job_id, session.worker_id, members
    )


def log_time_spent(manifest: Manifest, is_local: bool) -> None:
    """Log what each worker did, and on a cluster what would make the job faster."""
    for record in sorted(manifest.workers.values(), key=lambda record: record.worker_id):
        stats = record.tally
        log.log(
            logging.DEBUG if is_local else logging.INFO,
            "Worker %d on %s trained %s pairs: arithmetic %s, sampling %s, "
            "waiting for rows %s, waiting for others %s",
            record.worker_id,
            record.host,
            count_text(stats.pairs),
            *map(duration_text, (stats.arithmetic_seconds, stats.sampling_seconds)),
            *map(duration_text, (stats.transfer_seconds, stats.idle_seconds)),
        )
    if not is_local:
        log.info("%s", advice(manifest))


def advice(manifest: Manifest) -> str:
    """Say which kind of machine to add, from what the workers waited for."""
    workers = [record.tally for record in manifest.workers.values()]
    sampling = sum(stats.sampling_seconds for stats in workers)
    transfer = sum(stats.transfer_seconds for stats in workers)
    idle = sum(stats.idle_seconds for stats in workers)
    total = sampling + transfer + idle + sum(stats.arithmetic_seconds for stats in workers)
    if total < _SHORT_JOB_SECONDS * len(workers):
        return "Add no machine: a job this short is as fast in one process."
    for_rows = "rows. Add a parameter server, or a faster network"
    if manifest.job.plan.grouped:
        for_rows = "each other's rows. Add no worker unless memory is short"
    seconds, cause = max(
        (sampling, "walks and samples. Add a graph server, or give them more threads"),
        (transfer, for_rows),
        (idle, "each other. Add no worker, and look for a slow one above"),
    )
    if seconds < _MIN_WAITING_SHARE * total:
        return "Workers spent most of their time on arithmetic. To go faster, add a worker."
    return f"Workers spent {seconds / total:.0%} of their time waiting for {cause}."
