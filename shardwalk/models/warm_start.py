"""What a warm start needs from a model, and the tables that it adds."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import TableSpec
from shardwalk.models.base import PhaseResult, WorkerContext
from shardwalk.models.numbering import Numbering
from shardwalk.rpc import params_pb2 as pb
from shardwalk.sizing.limits import ORIGIN_COLUMNS

PUBLISHED = "published"
"""Stands for a table's name where the earlier values are embeddings."""
KEPT, ORIGIN = "kept", "origin"


class WarmStartPolicy(Protocol):
    @property
    def tables(self) -> tuple[str, ...]:
        """Those that carry over from a checkpoint, and that new nodes take from neighbours."""

    @property
    def propagates(self) -> bool:
        """Whether a node's embedding depends on other nodes' rows."""

    def published_table(self, node_type: NodeType) -> str:
        """The table that most shapes this type's embeddings."""

    def inherit(
        self, node_type: NodeType, rows: RowArray, earlier: dict[str, Floats]
    ) -> dict[str, Floats]:
        """First values for these rows, from an earlier job's tables or from PUBLISHED."""

    def shortened(self, lease: pb.Lease, share: float, earlier: Manifest | None) -> PhaseResult:
        """The set-up's verdict for a job that needs this share of a cold start's training."""


def warm_tables(config: Config) -> list[TableSpec]:
    """Whether each node was kept, and the first values of its row at the start."""
    origin = TableSpec(ORIGIN, min(ORIGIN_COLUMNS, config.embed_size))
    return [TableSpec(KEPT, 1), origin] if config.warm_start_from else []


def frozen_nodes(bench: WorkerContext, numbering: Numbering, lease: pb.Lease) -> NDArray[np.bool_]:
    """A flag for each row. A frozen type's new nodes have nothing to keep, and are trained."""
    summary = bench.graph.summary
    flags = np.zeros(summary.nodes, bool)
    for of_type in (one for one in summary.types if one.name in bench.config.freeze):
        rows = np.arange(of_type.first, of_type.rows.stop, dtype=np.uint32)
        kept = np.empty((len(rows), 1), np.float32)
        bench.parameters.gather(KEPT, lease, numbering.count, rows, kept)
        flags[rows] = kept[:, 0] > 0
    return flags
