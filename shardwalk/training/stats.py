"""Tells the user who joined a job, and where its time went."""

from shardwalk.events import log
from shardwalk.formats.checkpoint import Manifest
from shardwalk.models.base import WorkerContext
from shardwalk.training.session import Session
from shardwalk.units import count_text, duration_text, plural

# Waiting for less than this share of the time is not worth another machine.
_WORTH_MENDING = 0.25
_SHORT_JOB_SECONDS = 10.0


def say_who_joined(bench: WorkerContext, session: Session) -> None:
    status = session.start_progress()
    if bench.graph.is_local:
        return
    param_servers = (
        ["parameters in this process"] if bench.parameters.local else bench.parameters.servers
    )
    workers = [
        f"worker {worker.worker_id} on {worker.host} ({plural(worker.threads, 'thread')})"
        for worker in status.workers
    ]
    members = "".join(
        f"\n  {member}" for member in [*bench.graph.servers, *param_servers, *workers]
    )
    log.info(
        "Joined job %s as worker %d. The cluster:%s", status.job_id, session.worker_id, members
    )


def say_where_time_went(manifest: Manifest, is_local: bool) -> None:
    records = sorted(manifest.workers.values(), key=lambda record: record.worker_id)
    for record in records:
        tally = record.tally
        log.info(
            "Worker %d on %s trained %s pairs: arithmetic %s, sampling %s, "
            "waiting for rows %s, waiting for others %s",
            record.worker_id,
            record.host,
            count_text(tally.pairs),
            *map(duration_text, (tally.arithmetic_seconds, tally.sampling_seconds)),
            *map(duration_text, (tally.transfer_seconds, tally.idle_seconds)),
        )
    if not is_local:
        log.info("%s", advice(manifest))


def advice(manifest: Manifest) -> str:
    tallies = [record.tally for record in manifest.workers.values()]
    waits = {
        "walks and samples. Add a graph server, or give them more threads": sum(
            tally.sampling_seconds for tally in tallies
        ),
        "rows. Add a parameter server, or a faster network": sum(
            tally.transfer_seconds for tally in tallies
        ),
        "each other. Add no worker, and look for a slow one above": sum(
            tally.idle_seconds for tally in tallies
        ),
    }
    total = sum(waits.values()) + sum(tally.arithmetic_seconds for tally in tallies)
    if total < _SHORT_JOB_SECONDS * len(tallies):
        return "Add no machine: a job this short is as fast in one process."
    cause, seconds = max(waits.items(), key=lambda entry: entry[1])
    if seconds < _WORTH_MENDING * total:
        return "Workers spent most of their time on arithmetic. To go faster, add a worker."
    return f"Workers spent {seconds / total:.0%} of their time waiting for {cause}."
