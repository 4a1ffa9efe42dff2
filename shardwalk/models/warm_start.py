"""How a model starts from an earlier job's vectors, and the tables that a warm start adds."""

import math

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import TableSpec
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.work import PhaseResult, Tables, Work

PUBLISHED = "published"
"""Stands for a table's name where the earlier values are embeddings, and not a checkpoint."""
KEPT = "kept"
"""The table that holds 1 for each node that the warm start found."""
ORIGIN = "origin"
"""The table that holds the first columns of each row at the start, to measure drift."""
# Over all the nodes of a type, a few columns drift as much as any others.
_ORIGIN_COLUMNS = 4


class WarmStartPolicy:
    """A model's part in a warm start. By default one table is copied, and the job is shortened."""

    propagates = False
    """Whether a node's embedding depends on other nodes' rows."""
    shrinkage = 0.0
    """The share by which the rows are shortened as they are copied, unless they are frozen."""

    def __init__(self, table: str, has_fixed_length: bool = False) -> None:
        self.tables: tuple[str, ...] = (table,)
        """The tables that are taken from a checkpoint. New nodes get their neighbours' mean."""
        self._has_fixed_length = has_fixed_length

    def published_table(self, node_type: NodeType) -> str:
        """Name the table that contributes most to this type's embeddings."""
        return self.tables[0]

    def init_from(
        self, node_type: NodeType, rows: RowArray, earlier: dict[str, Floats]
    ) -> dict[str, Floats]:
        """Return first values for the rows, from an earlier job's tables or from `PUBLISHED`."""
        return {name: earlier[PUBLISHED if PUBLISHED in earlier else name] for name in self.tables}

    def shorten_schedule(self, work: Work, share: float, earlier: Manifest | None) -> PhaseResult:
        """Plan a job that needs only `share` of a cold start's training.

        `work.state` is what `Trainer.initialise` returned. `earlier` is None for embeddings.
        """
        total = 0 if self._has_fixed_length else math.ceil(share * work.total)
        return PhaseResult(work.state, total)


def warm_tables(config: Config) -> list[TableSpec]:
    """Return the tables that a warm start adds to a model's own."""
    origin = TableSpec(ORIGIN, min(_ORIGIN_COLUMNS, config.embed_size))
    return [TableSpec(KEPT, 1), origin] if config.warm_start_from else []


def frozen_nodes(config: Config, summary: GraphSummary, tables: Tables) -> NDArray[np.bool_]:
    """Flag the nodes whose vectors must not change. A frozen type's new nodes are still trained."""
    flags = np.zeros(summary.nodes, bool)
    for of_type in summary.types:
        if of_type.name in config.freeze:
            flags[of_type.first : of_type.rows.stop] = tables.read(KEPT, of_type.rows)[:, 0] > 0
    return flags
