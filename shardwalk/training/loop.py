"""The training loop. It takes a lease, hands the trainer that work, and reports the result."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from shardwalk.errors import StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint, Manifest
from shardwalk.models.base import Diverged, Trainer
from shardwalk.models.work import PhaseResult, Work
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient, Partition
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training import stats
from shardwalk.training.session import Session
from shardwalk.training.tables import TableAccess
from shardwalk.training.warm.start import start_warm

_REJOIN_PAUSE_SECONDS = 0.2


def run_leases(
    trainer: Trainer,
    access: TableAccess,
    session: Session,
    announce: Callable[[pb.Lease], None] | None = None,
) -> Checkpoint | None:
    """Work until the job ends, and return its last checkpoint, or None if it had already ended.

    `announce` is given each lease before this worker starts on it.
    """
    if not session.join():
        return None
    graph, has_started = trainer.context.graph, False
    with session.heartbeats():
        while True:
            try:
                lease = session.next_lease()
                if lease.kind == lease.FINISHED:
                    break
                if lease.kind != lease.SET_UP and not has_started:
                    has_started = True
                    stats.log_members(graph, access.parameters, session)
                if announce:
                    announce(lease)
                _carry_out(lease, trainer, access, session)
            except (Diverged, UserError) as error:
                session.fail_job(error)
                raise
            except StaleError as change:
                log.info("Joining again, because of %s", change)
                time.sleep(_REJOIN_PAUSE_SECONDS)
                graph.confirm()
                if not session.join():
                    return None
        session.end_progress()
    return Checkpoint(Path(lease.folder), msgspec.json.decode(lease.manifest, type=Manifest))


def work_of(lease: pb.Lease) -> Work:
    """Return the part of a lease that a trainer sees."""
    return Work(
        first=lease.first,
        count=lease.count,
        total=lease.total,
        part=lease.unit,
        parts=lease.units,
        workers=lease.workers,
        state=lease.notes,
        next_count=lease.next_count,
        is_cut_short=lease.is_cut_short,
        output_shift=lease.output_shift,
    )


def _carry_out(lease: pb.Lease, trainer: Trainer, access: TableAccess, session: Session) -> None:
    config, parameters = trainer.context.config, access.parameters
    work, tables = work_of(lease), access.under(lease)
    result, warm_start = PhaseResult(), None
    if lease.kind == lease.TRAIN:
        trainer.train(work, tables, session)
    elif lease.kind == lease.VALIDATE:
        result = trainer.validate(work, tables, session)
    else:
        parameters.put_ids(lease.generation, trainer.numbering.count, trainer.numbering.ids)
        if lease.manifest:
            _restore(lease, parameters, config.save_dir)
        else:
            result = trainer.initialise(work, tables)
            if config.warm_start_from:
                checkpoints = CheckpointClient(parameters.servers)
                result, warm_start = start_warm(trainer, work, tables, checkpoints, result)
            is_warm = warm_start is not None
            result = result.then(trainer.start(result.applied_to(work), tables, is_warm))
    session.complete(result.total, result.state, result.notice, warm_start)


def _restore(lease: pb.Lease, parameters: ParameterClient, save_dir: str) -> None:
    """Load a checkpoint. The same graph numbers its rows alike, on any number of servers."""
    manifest = msgspec.json.decode(lease.manifest, type=Manifest)
    for rows in CheckpointClient(parameters.servers).checkpoint(save_dir, manifest):
        for table, values in rows.tables.items():
            partition = Partition(table, lease, lease.number, rows.part.first_row)
            parameters.overwrite(partition, manifest.job.layout.nodes, values)
