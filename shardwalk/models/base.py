"""What the one training loop needs from a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from shardwalk.config.settings import Config
from shardwalk.errors import JobError
from shardwalk.formats.embeddings import Vectors
from shardwalk.formats.job import Plan, TableSpec, WarmStart
from shardwalk.graph.client import GraphClient
from shardwalk.models.numbering import Numbering
from shardwalk.parallel import Pool
from shardwalk.params.client import ParameterClient
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.session import Session

if TYPE_CHECKING:
    from shardwalk.models.export import Export
    from shardwalk.models.gnn.column_group import ColumnGroup
    from shardwalk.models.warm_start import WarmStartPolicy


@dataclass(frozen=True)
class WorkerContext:
    """What a worker has to work with."""

    config: Config
    graph: GraphClient
    parameters: ParameterClient
    pool: Pool
    expected_workers: int
    team: "ColumnGroup | None" = None
    """The processes that split the columns with this one."""


@dataclass(frozen=True)
class PhaseResult:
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


class Trainer(Protocol):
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
    def heir(self) -> "WarmStartPolicy": ...

    def set_up(self, lease: pb.Lease) -> PhaseResult:
        """Writes what new tables need beyond their random values."""

    def train(self, lease: pb.Lease, session: Session) -> None:
        """Trains the leased unit, and returns once its rows are all back on the servers."""

    def review(self, lease: pb.Lease, session: Session) -> PhaseResult: ...

    def close(self) -> None: ...


GraphOpener = Callable[[], AbstractContextManager[GraphClient]]


@dataclass(frozen=True)
class Model:
    make_step: Callable[[WorkerContext], Trainer]
    export: Callable[["Export"], Iterator[Vectors]]
    """Turns a checkpoint into vectors whose dot product ranks them."""
