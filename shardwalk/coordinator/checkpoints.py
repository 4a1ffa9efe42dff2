"""Finds, commits and prunes a task's checkpoints for the coordinator."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from shardwalk.config.settings import differences, with_absent_keys
from shardwalk.durable import locked, writing_to
from shardwalk.errors import JobError, StaleError
from shardwalk.formats import checkpoint
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import JobSpec, Position, WorkerRecord
from shardwalk.formats.run_record import remembered
from shardwalk.params.checkpoint_client import CheckpointClient

_KEPT_OF_A_JOB = 2


class CheckpointManager(contextlib.ExitStack):
    """Holds the task's lock until it is closed, so two runs cannot write over each other."""

    def __init__(self, save_dir: str, spec: JobSpec, servers: CheckpointClient) -> None:
        super().__init__()
        self.folder = Path(save_dir, spec.task)
        self._spec, self._servers = spec, servers

        def refuse() -> None:
            remedy = "Wait for it to end, or give this one another task_name."
            raise JobError(self.folder, "another run of this task is under way", remedy)

        with writing_to(self.folder, "save_dir"):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(locked(self.folder / ".lock", refuse))

    def manifests(self) -> list[Manifest]:
        """Lists the task's checkpoints, the newest first."""
        return [found.manifest for found in checkpoint.list_checkpoints(self.folder)]

    def unpublished(self, say: Callable[[str], None]) -> Manifest | None:
        """Finds this very job, if it finished earlier but its result never reached the gate."""
        newest = next(iter(self.manifests()), None)
        judged = {run.job_id for record in remembered(self.folder) for run in record.runs}
        if not newest or not newest.finished or newest.job_id in judged:
            return None
        if self._changes(newest) or newest.job.max_seconds != self._spec.max_seconds:
            return None
        if self._servers.lost_parts(newest):
            return None
        say(f"Job {newest.job_id} finished but was never published, so it is not trained again.")
        return newest

    def resumable(self, say: Callable[[str], None]) -> Manifest | None:
        """Finds the newest whole checkpoint of the newest job, if that is this one, unfinished."""
        manifests = self.manifests()
        if not manifests:
            return None
        newest = manifests[0]
        if newest.finished:
            return None
        if changes := self._changes(newest):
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
        """Has the servers write their parts, writes the manifest, and then deletes older ones."""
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
        keep = [one.name for one in ours[:_KEPT_OF_A_JOB] + self._in_use(earlier)]
        # The checkpoint is whole, whatever has happened to a server since.
        with contextlib.suppress(StaleError, JobError):
            self._servers.prune(generation, self._spec.task, keep)
        return manifest

    def _in_use(self, manifests: list[Manifest]) -> list[Manifest]:
        """The last finished job's result, and that of each output that is or could be published."""
        runs = [run for record in remembered(self.folder) for run in record.runs_in_use]
        jobs, names = {run.job_id for run in runs}, {run.checkpoint for run in runs}
        return [one for one in manifests if one.finished][:1] + [
            one for one in manifests if one.name in names or (one.finished and one.job_id in jobs)
        ]

    def _changes(self, stored: Manifest) -> str:
        """Says how a stored job differs from this one, or gives "" if it does not."""
        ours, theirs = self._spec, stored.job
        changes = differences(
            ours.settings | ours.graph.contents(),
            with_absent_keys(theirs.settings, ours.settings) | theirs.graph.contents(),
            "there",
        )
        if not changes and ours.graph.fingerprint != theirs.graph.fingerprint:
            return "its edges were stored differently"
        tables = [[(one.name, one.columns) for one in job.layout.tables] for job in (ours, theirs)]
        return changes or "another release trained it" * (tables[0] != tables[1])
