"""Describes a job and its progress, in the form that checkpoints store."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from shardwalk.config.keys import FOLDER_NAME
from shardwalk.config.settings import differences
from shardwalk.formats.summary import GraphSummary, TypeRows, digest
from shardwalk.machine import Usage

MAX_UNITS = 4096


class TableSpec(msgspec.Struct, frozen=True):
    """A table with one row for each node."""

    name: Annotated[str, Meta(pattern=r"^\w[\w.]{0,99}\Z")]
    columns: Annotated[int, Meta(ge=1, le=65_536)]
    init_scale: float = 0.0
    """Rows start uniform within plus and minus this."""
    padded: bool = False
    """Whether rows are padded to the width that the native kernels need."""


def moments_of(table: str) -> tuple[str, str]:
    """Names the two tables that hold Adam's state for a table."""
    return f"{table}.mean", f"{table}.square"


class TableLayout(msgspec.Struct, frozen=True):
    """The tables of a job, and which rows belong to which node type."""

    types: list[TypeRows]
    tables: list[TableSpec]
    seed: Annotated[int, Meta(ge=0)]

    @property
    def nodes(self) -> int:
        return sum(rows.count for rows in self.types)


class Plan(msgspec.Struct, frozen=True):
    """A job's length, in walks or steps, and how it is cut into episodes for the workers."""

    total: Annotated[int, Meta(ge=1)]
    episode_size: Annotated[int, Meta(ge=1)]
    least_units: Annotated[int, Meta(ge=1, le=MAX_UNITS)] = 1
    output_shift: Annotated[int, Meta(ge=0, le=1)] = 0
    """With 1, output partitions are halved, so that one can travel while another is trained."""
    probe_size: Annotated[int, Meta(ge=1)] = 1
    """Under a time limit, the size of a first episode that measures the speed."""
    reviewed: bool = False
    """Whether one worker validates the model after each episode, and may change the total."""
    grouped: bool = False
    """Whether all workers, and at least `least_units`, do each piece of work together."""


class JobSpec(msgspec.Struct, frozen=True):
    """Everything that workers must agree on to train one job together."""

    task: Annotated[str, Meta(pattern=FOLDER_NAME)]
    settings: dict[str, str]
    graph: GraphSummary
    layout: TableLayout
    plan: Plan
    save_seconds: Annotated[float, Meta(gt=0)]
    max_seconds: Annotated[float, Meta(gt=0)] | None = None
    inputs: dict[str, str] = {}
    """A quick digest of each relation's files."""

    @property
    def fingerprint(self) -> str:
        return digest([self.settings, self.graph.fingerprint])

    def differences(self, other: "JobSpec", where: str) -> str:
        ours, theirs = (job.settings | job.graph.contents() for job in (self, other))
        return differences(ours, theirs, where)


class NodeChanges(msgspec.Struct, frozen=True):
    """Counts one type's nodes against those that a warm start found."""

    kept: int
    new: int
    dropped: int
    table: str
    """The table that this type's drift is measured in."""


class WarmStart(msgspec.Struct, frozen=True):
    """Where a warm start came from, and how each type's nodes had changed."""

    source: str
    types: dict[str, NodeChanges]
    salt: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """A hash of the first rows. It changes the seed, or each night would repeat the last one's
    samples, and learn those by heart."""


class Position(msgspec.Struct):
    """How far a job has come, which is what a resumed job needs to know."""

    total: int
    first: int = 0
    """Items before this are done."""
    count: int = 0
    """The size of the episode under way, or 0 between episodes."""
    units: int = 0
    units_done: set[int] = set()
    notes: str = ""
    """The trainer's own state, such as its validation scores, as JSON."""
    warm_start: WarmStart | None = None
    losses: list[tuple[int, float]] = []
    """Pairs trained and the loss then, at up to a few hundred points."""


class WorkerStats(msgspec.Struct):
    """One worker process's totals."""

    pairs: int = 0
    loss_sum: float = 0.0
    loss_count: int = 0
    sampling_seconds: float = 0.0
    transfer_seconds: float = 0.0
    idle_seconds: float = 0.0
    arithmetic_seconds: float = 0.0
    usage: Usage = Usage()


class WorkerRecord(msgspec.Struct):
    """One worker process, and what it has done."""

    worker_id: int
    host: str
    threads: int
    tally: WorkerStats


class JobStatus(msgspec.Struct, frozen=True):
    """A running or ended job, as `shardwalk status` shows it."""

    job_id: str
    task: str
    state: Literal["running", "finished", "stopped"]
    share_done: float
    pairs: int
    loss: float | None
    workers: list[WorkerRecord]
    """The workers that are alive."""
    heartbeats: int
    notices: list[str]
    """What the coordinator has had to say, such as that the job resumes."""
