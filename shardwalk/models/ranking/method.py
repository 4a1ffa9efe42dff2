"""`Method`: the arithmetic of one ranking model, which knows nothing of leases or servers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, aligned_zeros, padded_width
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.formats.job import TableSpec
from shardwalk.machine import instruction_set
from shardwalk.models.dense import by_rows
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.search import Trial
from shardwalk.models.ranking.split import Split, column_slices, step_bytes
from shardwalk.models.ranking.state import RankingState
from shardwalk.params.group import Group, cut
from shardwalk.sizing.graph_size import GraphSize

EMBEDDING = "embedding"
DEGREE = "degree"
"""The table that holds each source's count of target edges, by which infer sees new edges."""
# Some rows are far more popular than others, so this is more than a usual cache.
_CACHED_BYTES = 40 << 20
_SHORT_LIST = 100


def embedding_table(config: Config) -> TableSpec:
    return TableSpec(EMBEDDING, config.embed_size, 0.5 / math.sqrt(config.embed_size), padded=True)


def product_cost(graph: GraphSize, config: Config, share: float = 1) -> float:
    """Estimate the nanoseconds of a product with a share of the edges.

    Rows that miss the cache take the most. Long lists, which pass through a table in order and
    have more repeats, miss it less.
    """
    row = 4 * padded_width(config.embed_size)
    miss = 0.13 * min(1, math.sqrt(_SHORT_LIST * graph.nodes / (share * graph.stored_edges)))
    return share * sum(
        one.edges * row * (0.03 + miss * max(0, 1 - _CACHED_BYTES / (row * one.destinations)))
        for one in graph.directions.values()
    )


def rate_share(number: int, total: int) -> float:
    """The learning rate runs down over the second half of a job."""
    return min(1, 2 * (1 - number / total))


class Method(ABC):
    """One model on one graph. The same object trains a job, and tries settings on a sample.

    In a group, every member makes the same calls, and `tables` have only its own rows.
    """

    name: ClassVar[str]
    steps: ClassVar[int]
    """The longest that a cold job is by default."""
    min_warm_steps: ClassVar[int]
    trial_steps: ClassVar[int]
    """About how many steps' time it takes to tune."""
    propagates: ClassVar[bool] = False
    """Whether a node's vector depends on other nodes' rows."""
    fold_in_ridge: ClassVar[float] = 0.3
    """The further its vectors are from a least-squares fit, the more a fold-in must be damped."""
    starts_untuned: ClassVar[bool] = False
    """Whether `start` has work to do that needs none of the settings that `tune` chooses."""
    learns_time: ClassVar[bool] = False
    """Whether training takes time into the rows, so that the export need not."""

    def __init__(
        self,
        graph: GraphMatrix,
        config: Config,
        state: RankingState,
        frozen: NDArray[np.bool_] | None = None,
        split: Split | None = None,
    ) -> None:
        self.graph, self.config, self.state, self.frozen = graph, config, state, frozen
        self.target = graph.target
        self.seed = config.seed
        """What the steps draw their samples from."""
        self.split = split or Split(graph.types, padded_width(config.embed_size), Group())

    @staticmethod
    def tables(config: Config) -> list[TableSpec]:
        """Declare the tables that `step` takes. The first holds the model."""
        return [embedding_table(config)]

    @staticmethod
    @abstractmethod
    def working_bytes(graph: GraphSize, row: int) -> float:
        """Estimate the memory of a step beside the tables. A vector takes `row` bytes."""

    @classmethod
    def member_bytes(cls, graph: GraphSize, row: int, members: int, room: float) -> float:
        """Estimate the arrays that one of several members holds. `room` is as in `Split`."""
        return step_bytes(graph.nodes, column_slices(graph.nodes, row // 4, members, room), members)

    @staticmethod
    @abstractmethod
    def step_cost(graph: GraphSize, config: Config) -> float:
        """Estimate the nanoseconds that a step takes one core."""

    @staticmethod
    def fixed_cost(graph: GraphSize, config: Config) -> float:
        """Estimate the same for `start` and `vectors` together."""
        return 0

    @classmethod
    def steps_for(cls, edges: int) -> int:
        """Return the length of a cold job."""
        return cls.steps

    @staticmethod
    def suits(target: Relation, counts: Mapping[NodeType, int], row: int, memory: int) -> bool:
        """Tell whether it is worth trying beside other models, by workers with so much memory."""
        return True

    @classmethod
    def defaults(cls, graph: GraphMatrix, config: Config, state: RankingState) -> RankingState:
        """Put the config's settings into the state, and fill in any that are still open."""
        return state

    @classmethod
    @abstractmethod
    def tune(cls, trial: Trial, rival: float) -> tuple[RankingState, float]:
        """Return the best settings, and the recall to expect. `rival` is the best so far."""

    def start(self, table: Floats) -> None:  # noqa: B027
        """Turn random rows into those that a cold job starts from."""

    def restart(self, table: Floats) -> None:  # noqa: B027
        """Turn an earlier job's rows into those that a warm job starts from."""

    @abstractmethod
    def step(self, tables: Sequence[Floats], number: int, total: int) -> float:
        """Pass over all edges once, and return the mean loss."""

    @abstractmethod
    def vectors(self, table: Floats, is_new: NDArray[np.bool_]) -> Floats:
        """Return the vectors, before time is applied. New nodes' rows are zeros, and may change."""

    def new_tables(self) -> list[Floats]:
        """Make tables as a parameter server would, for a run that is not the job's own."""
        specs, runs = self.tables(self.config), self.split.rows
        tables = [
            aligned_zeros(
                sum(map(len, runs)), padded_width(one.columns) if one.padded else one.columns
            )
            for one in specs
        ]
        for run, values in zip(
            runs, cut(tables[0][:, : self.config.embed_size], runs), strict=True
        ):
            _native.randomise_rows(values, run.start, self.config.seed, specs[0].init_scale)
        return tables


class AdamMethod(Method):
    """A method that takes full-batch steps of Adam, with one second moment for each row."""

    momentum: ClassVar[float]
    square_decay: ClassVar[float]

    @staticmethod
    def tables(config: Config) -> list[TableSpec]:
        return [
            embedding_table(config),
            TableSpec("momentum", config.embed_size, padded=True),
            TableSpec("gradient_square", 1),
        ]

    def apply(
        self, tables: Sequence[Floats], gradient: Floats, rates: Floats, number: int, total: int
    ) -> None:
        """Move each of this member's rows by about its rate."""
        (values, means, squares), kernels = tables, instruction_set()
        decays = self.momentum, self.square_decay
        unbias = math.sqrt(1 - decays[1] ** (number + 1)) / (1 - decays[0] ** (number + 1))
        rates = rates * np.float32(unbias * rate_share(number, total))
        if self.frozen is not None:
            rates[self.split.own(self.frozen)] = 0
        by_rows(
            self.graph.pool,
            values,
            lambda at: _native.row_adam(
                gradient[at], rates[at], *decays, values[at], means[at], squares[at, 0], kernels
            ),
        )
