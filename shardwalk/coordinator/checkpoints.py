"""A task's checkpoints, as the coordinator finds, commits and prunes them."""

import contextlib
import fcntl
from collections.abc import Callable
from pathlib import Path

from shardwalk.durable import writing_to
from shardwalk.errors import JobError, StaleError
from shardwalk.formats import checkpoint
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import JobSpec, Position, WorkerRecord
from shardwalk.params.client import ParameterClient

_KEPT_OF_A_JOB = 2


class CheckpointManager(contextlib.ExitStack):
    """Holds the task's lock until it is closed, so two runs cannot write over each other."""

    def __init__(self, save_dir: str, spec: JobSpec, servers: ParameterClient) -> None:
        super().__init__()
        self.folder = Path(save_dir, spec.task)
        self._spec, self._servers = spec, servers
        with writing_to(self.folder, "save_dir"):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self.enter_context((self.folder / ".lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                remedy = "Wait for it to end, or give this one another task_name."
                raise JobError(
                    self.folder, "another run of this task is under way", remedy
                ) from None

    def manifests(self) -> list[Manifest]:
        return [found.manifest for found in checkpoint.list_checkpoints(self.folder)]

    def resumable(self, say: Callable[[str], None]) -> Manifest | None:
        """The newest sound checkpoint of the newest job, if that job is this one and unfinished."""
        manifests = self.manifests()
        if not manifests:
            return None
        newest = manifests[0]
        if newest.finished:
            say(f"Training anew, because the last job, {newest.job_id}, has finished.")
            return None
        if newest.fingerprint != self._spec.fingerprint:
            changes = self._spec.differences(newest.job, "there")
            say(f"Training anew, because the unfinished job {newest.job_id} differs: {changes}.")
            return None
        for manifest in manifests:
            if manifest.job_id != newest.job_id:
                break
            if not (lost := self._servers.lost_parts(manifest)):
                say(f"Resuming from {self.folder / manifest.name}.")
                return manifest
            say(f"Passing over checkpoint {manifest.name}: {lost[0].file} is damaged or missing.")
        say("Training anew, because no checkpoint of the unfinished job is whole.")
        return None

    def commit(
        self,
        generation: str,
        job_id: str,
        run: str,
        position: Position,
        workers: dict[str, WorkerRecord],
        finished: bool,
    ) -> Manifest:
        earlier = self.manifests()
        serial = earlier[0].serial + 1 if earlier else 1
        name = f"{job_id}-{serial:04}"
        try:
            manifest = Manifest(
                format_version=checkpoint.FORMAT_VERSION,
                name=name,
                job_id=job_id,
                run=run,
                serial=serial,
                fingerprint=self._spec.fingerprint,
                finished=finished,
                job=self._spec,
                position=position,
                workers=workers,
                parts=self._servers.save(generation, self._spec.task, name),
            )
            with writing_to(self.folder, "save_dir"):
                checkpoint.write_manifest(self.folder / name, manifest)
        except JobError:
            # On a full disk, the parts written so far would keep it full.
            with contextlib.suppress(JobError):
                self._servers.prune(generation, self._spec.task, [one.name for one in earlier])
            raise
        ours = [manifest, *(one for one in earlier if one.job_id == job_id)]
        last_result = [one for one in earlier if one.finished][:1]
        keep = [one.name for one in ours[:_KEPT_OF_A_JOB] + last_result]
        # The checkpoint is whole, whatever has happened to a server since.
        with contextlib.suppress(StaleError, JobError):
            self._servers.prune(generation, self._spec.task, keep)
        return manifest
