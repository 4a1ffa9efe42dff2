"""The base class of every model's trainer, and what a trainer is built from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from shardwalk.config.settings import Config
from shardwalk.errors import JobError
from shardwalk.formats.job import Plan, TableSpec
from shardwalk.graph.client import GraphClient
from shardwalk.models.meter import Meter
from shardwalk.models.numbering import Numbering
from shardwalk.models.warm_start import WarmStartPolicy
from shardwalk.models.work import PhaseResult, Tables, Work
from shardwalk.parallel import Pool


@dataclass(frozen=True)
class WorkerContext:
    """What a trainer is built from. It stays the same for the whole job."""

    config: Config
    graph: GraphClient
    pool: Pool
    table_specs: list[TableSpec]
    """The tables that the model's spec declares."""
    expected_workers: int = 1
    is_shared: bool = False
    """Whether other workers may train the same tables at the same time."""


class Trainer(ABC):
    """Trains one model. Every worker builds one, and the training loop calls its methods.

    A worker can die at any time, and another then repeats its work. So anything that must last
    belongs in the tables or in `PhaseResult.state`, and not in the trainer.
    """

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.numbering = Numbering(context.graph)
        """What each row of the tables stands for."""
        self.facts: dict[str, str] = {}
        """Whatever decides the result beside the config and the graph, as JSON values.

        A checkpoint is resumed only if these are unchanged.
        """
        self.warm_start = WarmStartPolicy(context.table_specs[0].name, bool(context.config.epochs))

    @abstractmethod
    def plan(self) -> Plan:
        """Return the job's length, and the size of its episodes."""

    def initialise(self, work: Work, tables: Tables) -> PhaseResult:
        """Fill new tables, where random values are not enough.

        One worker does this, before any warm start. A resumed job skips it.
        """
        return PhaseResult()

    def start(self, work: Work, tables: Tables, is_warm: bool) -> PhaseResult:
        """Finish what `initialise` began, once any warm start has filled the tables.

        In a group, every member does this. Only member 0 has the state, and gives the result.
        """
        return PhaseResult(work.state)

    @abstractmethod
    def train(self, work: Work, tables: Tables, meter: Meter) -> None:
        """Train one part of an episode, and return once all its updates are in the tables."""

    def validate(self, work: Work, tables: Tables, meter: Meter) -> PhaseResult:
        """Score the model after an episode. One worker does this, if `Plan.reviewed` is set."""
        return PhaseResult(work.state)

    def close(self) -> None:  # noqa: B027
        """Stop any threads that the trainer has started."""


class Diverged(JobError):
    """The loss has become infinite or NaN. It ends the job for every worker."""

    def __init__(self) -> None:
        remedy = "Lower lr. The last good checkpoint, if there is one, is kept."
        super().__init__("training", "the loss is no longer finite", remedy)
