"""Finds the checkpoint to infer from, on this machine's disk or on the parameter servers'."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import Role
from shardwalk.config.settings import Config
from shardwalk.errors import JobError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import MANIFEST, Checkpoint, list_checkpoints, open_checkpoint
from shardwalk.params.client import ParameterClient
from shardwalk.rpc.calls import Unreachable

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector


@contextlib.contextmanager
def locate_checkpoint(
    config: Config, network: "ClusterConnector | None", source: Path | None
) -> Iterator[Checkpoint]:
    """`source` is a checkpoint's folder or a task's. By default it is the config's task's."""
    task_folder = Path(config.save_dir, config.task_name)
    folder = source.absolute() if source else task_folder
    named = (folder / MANIFEST).exists()
    try:
        found = [open_checkpoint(folder)] if named else list_checkpoints(folder)
    except JobError as error:
        raise UserError(error.place, error.cause, error.remedy) from None
    with contextlib.ExitStack() as stack:
        if network and network.cluster.of(Role.PARAMETERS):
            whole = bool(found) and found[0].is_all_here
            try:
                # Servers know best which job is the newest, but are not needed for one on disk.
                asked = dataclasses.replace(network, retry_seconds=0) if whole else network
                servers = stack.enter_context(ParameterClient.connect(asked))
                held = servers.checkpoints(config.task_name)
            except Unreachable as error:
                if not whole:
                    raise
                log.info("%s does not answer, so only %s is searched.", error.place, folder)
                held = []
            if same_name := [one for one in held if one.folder.name == folder.name]:
                named, found = True, [dataclasses.replace(same_name[0], folder=folder)]
            elif held and folder == task_folder:
                found = held
        yield _choose(found, folder, named)


def _choose(found: list[Checkpoint], folder: Path, named: bool) -> Checkpoint:
    if not found:
        remedy = "Train first, or pass --infer_from, or --ip_config if the servers hold it."
        raise UserError(folder, "there is no checkpoint here", remedy)
    # An older job's result is never passed off as the newest job's.
    if not (named or found[0].manifest.finished):
        remedy = (
            f"Train again to finish it, or take it as it is with --infer_from {found[0].folder}"
        )
        raise UserError(folder, "the newest job is unfinished", remedy)
    return found[0]
