"""The one training loop: take a lease, do it, report it."""

import time
from pathlib import Path

import msgspec

from shardwalk.errors import StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint, Manifest
from shardwalk.models.base import Diverged, PhaseResult, Trainer, WorkerContext
from shardwalk.params.client import Partition
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training import stats
from shardwalk.training.session import Session
from shardwalk.training.warm.start import start_warm

_REJOIN_PAUSE_SECONDS = 0.2


def work(bench: WorkerContext, step: Trainer, session: Session) -> Checkpoint | None:
    """Returns the job's last checkpoint, or None if others had finished the job already."""
    if not session.join():
        return None
    started = False
    with session.beating():
        while True:
            try:
                lease = session.next_lease()
                if lease.kind == lease.FINISHED:
                    break
                if lease.kind != lease.SET_UP and not started:
                    started = True
                    stats.say_who_joined(bench, session)
                _do(lease, bench, step, session)
            except (Diverged, UserError) as error:
                session.fail_job(error)
                raise
            except StaleError as change:
                log.info("Joining again, because of %s", change)
                time.sleep(_REJOIN_PAUSE_SECONDS)
                bench.graph.confirm()
                if not session.join():
                    return None
        session.end_progress()
    return Checkpoint(Path(lease.folder), msgspec.json.decode(lease.manifest, type=Manifest))


def _do(lease: pb.Lease, bench: WorkerContext, step: Trainer, session: Session) -> None:
    verdict = PhaseResult(notes="")
    if lease.kind == lease.TRAIN:
        step.train(lease, session)
    elif lease.kind == lease.REVIEW:
        verdict = step.review(lease, session)
    else:
        bench.parameters.put_ids(lease.generation, step.numbering.count, step.numbering.ids)
        if lease.manifest:
            _restore(lease, bench)
        else:
            verdict = step.set_up(lease)
            if bench.config.warm_start_from:
                verdict = start_warm(bench, step, lease, verdict)
    session.complete(verdict.total, verdict.notes, verdict.notice, verdict.warm_start)


def _restore(lease: pb.Lease, bench: WorkerContext) -> None:
    """The same graph numbers its nodes the same way, so the servers may be any in number."""
    manifest = msgspec.json.decode(lease.manifest, type=Manifest)
    for rows in bench.parameters.checkpoint(bench.config.save_dir, manifest):
        for table, values in rows.tables.items():
            partition = Partition(table, lease, lease.number, rows.part.first_row)
            bench.parameters.overwrite(partition, manifest.job.layout.nodes, values)
