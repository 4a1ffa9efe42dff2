"""The training loop. It takes a lease, hands the trainer that work, and reports the result."""

import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from shardwalk.errors import StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint, Manifest
from shardwalk.formats.job import WarmStart
from shardwalk.models.base import Diverged, Trainer
from shardwalk.models.work import PhaseResult, Tables, Work
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient, Partition
from shardwalk.params.group import Group, Link
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training import stats
from shardwalk.training.session import Session
from shardwalk.training.tables import TableAccess
from shardwalk.training.warm.start import start_warm

_REJOIN_PAUSE_SECONDS = 0.2


def run_leases(trainer: Trainer, access: TableAccess, session: Session) -> Checkpoint | None:
    """Work until the job ends, and return its last checkpoint, or None if it had already ended."""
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


def _work_of(lease: pb.Lease, seed: int) -> Work:
    """Return the part of a lease that a trainer sees."""
    return Work(
        first=lease.first,
        count=lease.count,
        total=lease.total,
        seed=seed ^ lease.salt,
        part=0 if lease.members else lease.unit,
        parts=1 if lease.members else lease.units,
        workers=lease.workers,
        state=lease.notes,
        next_count=lease.next_count,
        is_cut_short=lease.is_cut_short,
        output_shift=lease.output_shift,
    )


def _carry_out(lease: pb.Lease, trainer: Trainer, access: TableAccess, session: Session) -> None:
    # A claim of nothing raises StaleError once the group has lost a member.
    link = Link(access.parameters, lease, partial(session.claim, lease), session.timing)
    work = _work_of(lease, trainer.context.config.seed)
    tables = access.under(lease, Group(link if lease.members else None))
    result, warm_start = PhaseResult(), None
    if lease.kind == lease.TRAIN:
        trainer.train(work, tables, session)
    elif lease.kind == lease.VALIDATE:
        result = trainer.validate(work, tables, session)
    else:
        if tables.group.rank == 0:
            result, warm_start = _fill(lease, trainer, work, tables, access.parameters)
        if not lease.manifest:
            is_warm = bool(tables.group.sum(np.array([int(warm_start is not None)]))[0])
            result = result.then(trainer.start(result.applied_to(work), tables, is_warm))
    notice = "" if tables.group.rank else result.notice
    session.complete(result.total, result.state, notice, warm_start)


def _fill(
    lease: pb.Lease, trainer: Trainer, work: Work, tables: Tables, parameters: ParameterClient
) -> tuple[PhaseResult, WarmStart | None]:
    """Give new tables their ids, and the rows of a checkpoint, a warm start or the model's own."""
    config = trainer.context.config
    parameters.put_ids(lease.generation, trainer.numbering.count, trainer.numbering.ids)
    if lease.manifest:
        _restore(lease, parameters, config.save_dir)
        return PhaseResult(), None
    cold = trainer.initialise(work, tables)
    if not config.warm_start_from:
        return cold, None
    return start_warm(trainer, work, tables, CheckpointClient(parameters.servers), cold)


def _restore(lease: pb.Lease, parameters: ParameterClient, save_dir: str) -> None:
    """Load a checkpoint. The same graph numbers its rows alike, on any number of servers."""
    manifest = msgspec.json.decode(lease.manifest, type=Manifest)
    for rows in CheckpointClient(parameters.servers).checkpoint(save_dir, manifest):
        for table, values in rows.tables.items():
            partition = Partition(table, lease, lease.number, rows.part.first_row)
            parameters.overwrite(partition, manifest.job.layout.nodes, values)
