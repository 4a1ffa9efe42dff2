"""The record of a task's runs: which one is published, and which were held back or rolled back.

The gate, infer, rollback, warm starts and clean-up all decide by it. The rules here do no I/O.
publishing.py keeps the record beside the output, and `remember` keeps a copy beside the
checkpoints, for a coordinator and workers that cannot see the output.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from shardwalk.durable import locked, write_synced, writing_to
from shardwalk.errors import UserError
from shardwalk.formats.manifest import EmbeddingsManifest, require_known_format

FORMAT_VERSION = 1
HELD_BACK = "held-back"
# The number of a folder of earlier outputs, or the one folder for a rejected output.
Slot = Annotated[str, Meta(pattern=rf"^(\d*|{HELD_BACK})\Z")]
_COPY = "outputs.json"
_MAX_RUNS = 50
# A task that writes to a new folder each night must not keep every night's checkpoint.
_MAX_OUTPUTS = 4


class Run(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One output of one job, and what became of it."""

    job_id: str
    checkpoint: str = ""
    state: Literal["published", "held_back", "rolled_back"]
    nodes: dict[str, int] = {}
    edges: dict[str, int] = {}
    rows_left_out: dict[str, int] = {}
    scores: dict[str, float] = {}
    reasons: list[str] = []
    """Why the gate held it back."""
    new_data: str = ""
    slot: Slot = ""
    """Where its files are kept, if they are kept and are not the published ones."""
    is_refresh: bool = False
    """Whether infer made it from the job that was published already."""

    @staticmethod
    def of(manifest: EmbeddingsManifest) -> "Run":
        return Run(
            job_id=manifest.job_id,
            checkpoint=manifest.checkpoint,
            state="published",
            nodes={str(name): count for name, count in manifest.nodes.items()},
            edges=manifest.edges,
            rows_left_out=manifest.rows_left_out,
            scores=manifest.scores,
            new_data=manifest.new_data,
        )


class Switch(msgspec.Struct, frozen=True):
    """A change of the published output that has begun. It has happened once the manifest has."""

    source: Slot
    backup: Slot
    """Where the output that was published goes."""
    digest: str
    """Of the new manifest."""
    runs: list[Run]
    """The record's runs once it has happened."""


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The runs of one output folder, oldest first."""

    format_version: int = FORMAT_VERSION
    output: str = ""
    """A digest of the folder's location."""
    updated: float = 0.0
    runs: list[Run] = []
    switch: Switch | None = None

    @property
    def current(self) -> Run | None:
        return next((run for run in reversed(self.runs) if run.state == "published"), None)

    @property
    def held_back(self) -> Run | None:
        """The latest run that the gate held back, unless another has been published since."""
        last = next((run for run in reversed(self.runs) if run.state != "rolled_back"), None)
        return last if last and last.state == "held_back" else None

    @property
    def last_scores(self) -> dict[str, float]:
        """The scores of the latest published run that has any."""
        published = (run for run in reversed(self.runs) if run.state == "published")
        return next((run.scores for run in published if run.scores), {})

    @property
    def rollback_target(self) -> Run | None:
        kept = (run for run in reversed(self.runs) if run.state == "published" and run.slot)
        return next(kept, None)

    @property
    def runs_in_use(self) -> list[Run]:
        """The runs that are published or could be again, whose checkpoints must be kept."""
        needed = (self.current, self.held_back)
        return [run for run in self.runs if run.slot or any(run is one for one in needed)]

    def after_publishing(
        self, run: Run, backup: str, keep: int | None, same_vectors: bool
    ) -> list[Run]:
        """`keep` counts earlier jobs. With None, no earlier output is added and none is dropped."""
        runs, current = list(self.runs), self.current
        if current:
            at = _position(runs, current)
            if current.job_id == run.job_id:
                # The next night is compared with what was trained, and not with what was added.
                run = replace(
                    current,
                    checkpoint=run.checkpoint,
                    new_data=run.new_data,
                    scores=current.scores or run.scores,
                    slot="",
                    is_refresh=current.is_refresh or not same_vectors,
                )
            if current.job_id == run.job_id and (current.is_refresh or same_vectors):
                del runs[at]
            elif keep and backup:
                runs[at] = replace(current, slot=backup)
        return _trimmed([*(runs if keep is None else _with_slots(runs, run.job_id, keep)), run])

    def after_holding_back(self, run: Run) -> list[Run]:
        return _trimmed([*_without_held_back_files(self.runs), run])

    def after_rolling_back(self, target: Run) -> list[Run]:
        runs, at = _without_held_back_files(self.runs), _position(self.runs, target)
        later = [
            replace(run, state="rolled_back", slot=HELD_BACK * (run is self.current))
            if run.state == "published"
            else run
            for run in runs[at + 1 :]
        ]
        return [*runs[:at], replace(target, slot=""), *later]

    def stamped(self, runs: list[Run], switch: Switch | None = None) -> "RunRecord":
        return replace(
            self, runs=runs, switch=switch, updated=max(time.time(), self.updated + 1e-3)
        )


def decode_record(data: bytes, place: object) -> RunRecord:
    try:
        record = msgspec.json.decode(data, type=RunRecord)
    except msgspec.DecodeError as error:
        remedy = "Delete it. It is then rebuilt from the manifests of the outputs."
        raise UserError(place, f"the record of runs is damaged ({error})", remedy) from None
    require_known_format(place, record.format_version, FORMAT_VERSION)
    return record


def accepted_job(finished: Sequence[str], records: Sequence[RunRecord]) -> str | None:
    """Chooses the job that infer and warm starts take, among finished jobs, newest first.

    That is a job that is newer than any that reached the gate, or else the published one. The
    first record is of the output in question. The others count for jobs that it does not know.
    """
    known = {run.job_id for record in records for run in record.runs}
    own = records[0]
    if finished and finished[0] not in known:
        return finished[0]
    published = [record.current.job_id for record in records if record.current]
    ours = {run.job_id for run in own.runs}
    for job in finished:
        if job in ours:
            break
        if job in published:
            return job
    return next((job for job in published[:1] if job in finished), None)


def remember(task_folder: Path, record: bytes) -> bytes:
    """Stores a copy of an output's record, if one is given, and returns all the task's copies."""
    if record:
        new = decode_record(record, "the record of runs")
        with writing_to(task_folder, "save_dir"):
            task_folder.mkdir(parents=True, exist_ok=True)
            with locked(task_folder / f".{_COPY}.lock", lambda: None):
                records = remembered(task_folder)
                # A machine may have an old copy of the output under the same name.
                same = [new, *(one for one in records if one.output == new.output)]
                others = [one for one in records if one.output != new.output]
                kept = [max(same, key=lambda one: one.updated), *others][:_MAX_OUTPUTS]
                if kept != records:
                    write_synced(task_folder / _COPY, msgspec.json.encode(kept))
    return msgspec.json.encode(remembered(task_folder))


def remembered(task_folder: Path) -> list[RunRecord]:
    """Reads the copies beside a task's checkpoints. Damaged ones are replaced by the next job."""
    try:
        return msgspec.json.decode((task_folder / _COPY).read_bytes(), type=list[RunRecord])
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return []


def _position(runs: list[Run], wanted: Run) -> int:
    return next(at for at, run in enumerate(runs) if run is wanted)


def _without_held_back_files(runs: list[Run]) -> list[Run]:
    return [replace(run, slot="") if run.slot == HELD_BACK else run for run in runs]


def _with_slots(runs: list[Run], current_job: str, keep: int) -> list[Run]:
    """Keeps the last output of `keep` earlier jobs, and the current job's from before a refresh."""
    last = {run.job_id: run for run in runs if run.state == "published" and run.slot}
    earlier = [run for run in runs if last.get(run.job_id) is run and run.job_id != current_job]
    kept = [*earlier[-keep:], last.get(current_job)] if keep else []
    return [
        run
        if run.state != "published" or any(run is one for one in kept)
        else replace(run, slot="")
        for run in runs
    ]


def _trimmed(runs: list[Run]) -> list[Run]:
    record = RunRecord(runs=runs)
    scored = [run for run in runs if run.state == "published" and run.scores][-1:]
    needed = [*record.runs_in_use, *scored, *runs[-_MAX_RUNS:]]
    return [run for run in runs if any(run is one for one in needed)]
