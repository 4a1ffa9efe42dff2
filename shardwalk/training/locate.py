"""Chooses the checkpoint that infer or a warm start takes, by the task's record of runs.

The checkpoints may be on this machine's disk or on the parameter servers'.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from shardwalk.cluster.ip_list import Role
from shardwalk.config.settings import Config
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import MANIFEST, Checkpoint, list_checkpoints, open_checkpoint
from shardwalk.formats.folders import folder_at
from shardwalk.formats.publishing import Output
from shardwalk.formats.run_record import Run, RunRecord, accepted_job, remember, remembered
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient
from shardwalk.rpc.calls import Unreachable

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector


def output_folder(config: Config) -> Path:
    return folder_at(config.output_dir, config.task_name)


def task_folder(config: Config) -> Path:
    return Path(config.save_dir, config.task_name)


def share_record(
    config: Config, servers: CheckpointClient | None, output: Output | None = None
) -> list[RunRecord]:
    """Copies the output's record to where the checkpoints are, so that its own are not deleted.

    Returns the records of all the task's outputs, with this one's first.
    """
    try:
        output = output or Output(output_folder(config))
        own = output.record()
    except (ShardwalkError, OSError):
        # A worker need not have access to the output. Whoever publishes it shares its record.
        own = RunRecord()
    data = msgspec.json.encode(own) if own.runs else b""
    if servers:
        shared = servers.share_record(config.task_name, data)
    else:
        is_writable = os.access(task_folder(config), os.W_OK)
        shared = remember(task_folder(config), data if is_writable else b"")
    records = msgspec.json.decode(shared, type=list[RunRecord])
    same = [one for one in (own, *records) if one.output == own.output]
    others = [one for one in records if one.output != own.output]
    return [max(same, key=lambda one: one.updated), *others]


def share_record_with(
    config: Config, network: "ClusterConnector | None", output: Output | None = None
) -> None:
    """Shares the record with this machine's checkpoints, and with a cluster's coordinator."""
    own = share_record(config, None, output)[0]
    if own.runs and network and network.cluster.of(Role.PARAMETERS):
        with ParameterClient.connect(network) as parameters:
            share_record(config, CheckpointClient(parameters.servers), output)


def accepted_checkpoint(found: list[Checkpoint], records: list[RunRecord]) -> Checkpoint | None:
    """The newest finished job that was not rejected. `found` has the newest first."""
    current = records[0].current
    # --infer_from can publish a job that is unfinished.
    usable = [
        one
        for one in found
        if one.manifest.finished or (current and one.manifest.name == current.checkpoint)
    ]
    job = accepted_job([one.manifest.job_id for one in usable], records)
    return next((one for one in usable if one.manifest.job_id == job), None)


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in a folder, newest first, and the records that judge them."""

    folder: Path
    found: list[Checkpoint]
    records: list[RunRecord]
    is_named: bool
    """Whether the folder is itself one checkpoint."""

    def newest(self) -> Checkpoint:
        """An unfinished job is refused, so that an older result is never passed off as its own."""
        if not self.found:
            remedy = "Train first, or pass --infer_from, or --ip_config if the servers hold it."
            raise UserError(self.folder, "there is no checkpoint here", remedy)
        newest = self.found[0]
        if not (self.is_named or newest.manifest.finished):
            remedy = (
                f"Train again to finish it, or take it as it is with --infer_from {newest.folder}"
            )
            raise UserError(self.folder, "the newest job is unfinished", remedy)
        return newest

    def has_reached_gate(self, checkpoint: Checkpoint) -> bool:
        return any(run.job_id == checkpoint.manifest.job_id for run in self.records[0].runs)

    @property
    def held_back(self) -> Run | None:
        """The run that the gate held back, unless a newer job has yet to reach the gate."""
        accepted = accepted_checkpoint(self.found, self.records)
        is_waiting = accepted and not self.has_reached_gate(accepted)
        return None if is_waiting else self.records[0].held_back

    def for_infer(self, takes_held_back: bool, adds_data: bool) -> Checkpoint:
        """Chooses the job to export. New data can be added while tonight's job is unfinished."""
        newest = self.found[0] if adds_data and self.found else self.newest()
        if self.is_named:
            return newest
        chosen = accepted_checkpoint(self.found, self.records)
        if takes_held_back and (run := self.held_back):
            chosen = next((one for one in self.found if one.manifest.job_id == run.job_id), chosen)
        if chosen is None:
            cause = "no finished job here is published, or has yet to reach the gate"
            remedy = f"Train again, or take the newest with --infer_from {newest.folder}"
            raise UserError(self.folder, cause, f"{remedy} --set gate=null")
        if chosen is not newest and newest.manifest.finished:
            log.info(
                "Taking job %s, because the newer job %s was held back or rolled back.",
                chosen.manifest.job_id,
                newest.manifest.job_id,
            )
        return chosen


@contextlib.contextmanager
def find_checkpoints(
    config: Config, network: "ClusterConnector | None", output: Output, source: Path | None = None
) -> Iterator[Checkpoints]:
    """`source` is a checkpoint's folder or a task's. By default it is the config's task's."""
    folder = source.absolute() if source else task_folder(config)
    is_named = (folder / MANIFEST).exists()
    try:
        found = [open_checkpoint(folder)] if is_named else list_checkpoints(folder)
    except JobError as error:
        raise UserError(error.place, error.cause, error.remedy) from None
    own = output.record()
    records = remembered(folder)
    with contextlib.ExitStack() as stack:
        if network and network.cluster.of(Role.PARAMETERS):
            whole = bool(found) and found[0].is_all_here
            try:
                # Servers know best which job is the newest, but are not needed for one on disk.
                asked = network.retrying_for(0) if whole else network
                servers = CheckpointClient(
                    stack.enter_context(ParameterClient.connect(asked)).servers
                )
                held, records = servers.checkpoints(config.task_name), share_record(config, servers)
            except Unreachable as error:
                if not whole:
                    raise
                log.info("%s does not answer, so only %s is searched.", error.place, folder)
                held = []
            if same_name := [one for one in held if one.folder.name == folder.name]:
                is_named, found = True, [dataclasses.replace(same_name[0], folder=folder)]
            elif held and folder == task_folder(config):
                found = held
        others = [one for one in records if one.output != own.output or not own.runs]
        yield Checkpoints(folder, found, [own, *others], is_named)
