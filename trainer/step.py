"""What the one training loop needs from a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from graph_server.client import Graph
from param_server.client import Parameters
from shardwalk_core import params_pb2 as pb
from shardwalk_core.embeddings import Vectors
from shardwalk_core.errors import JobError
from shardwalk_core.job import Plan, TableSpec, WarmStart
from shardwalk_core.parallel import Pool
from shardwalk_core.settings import Config
from trainer.numbering import Numbering
from trainer.session import Session

if TYPE_CHECKING:
    from trainer.export import Export
    from trainer.gradient.team import Team
    from trainer.warm.heir import Heir


@dataclass(frozen=True)
class Bench:
    """What a worker has to work with."""

    config: Config
    graph: Graph
    parameters: Parameters
    pool: Pool
    expected_workers: int
    team: "Team | None" = None
    """The processes that split the columns with this one."""


@dataclass(frozen=True)
class Verdict:
    notes: str
    total: int = 0
    """The job's new length, or 0 to keep it."""
    notice: str = ""
    """For every worker's log."""
    warm_start: WarmStart | None = None


class Diverged(JobError):
    def __init__(self) -> None:
        remedy = "Lower lr. The last good checkpoint, if there is one, is kept."
        super().__init__("training", "the loss is no longer finite", remedy)


class Step(Protocol):
    @property
    def numbering(self) -> Numbering: ...

    @property
    def facts(self) -> dict[str, str]:
        """What decides the result beside the settings and the graph."""

    @property
    def tables(self) -> list[TableSpec]: ...

    @property
    def plan(self) -> Plan: ...

    @property
    def heir(self) -> "Heir": ...

    def set_up(self, lease: pb.Lease) -> Verdict:
        """Writes what new tables need beyond their random values."""

    def train(self, lease: pb.Lease, session: Session) -> None:
        """Trains the leased unit, and returns once its rows are all back on the servers."""

    def review(self, lease: pb.Lease, session: Session) -> Verdict: ...

    def close(self) -> None: ...


GraphOpener = Callable[[], AbstractContextManager[Graph]]


@dataclass(frozen=True)
class Model:
    make_step: Callable[[Bench], Step]
    export: Callable[["Export"], Iterator[Vectors]]
    """Turns a checkpoint into vectors whose dot product ranks them."""
