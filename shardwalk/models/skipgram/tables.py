"""Skip-gram's tables, the embeddings that they give, and the way back for a warm start.

Training scores a source's input vector against a destination's output vector. A type that plays
neither role against another type gets the sum of its two, which serves neighbours and labels best.
"""

import math
from collections.abc import Callable

import numpy as np

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.base import PhaseResult
from shardwalk.models.warm_start import PUBLISHED
from shardwalk.rpc import params_pb2 as pb
from shardwalk.serving.ranking import unit_rows

INPUT, OUTPUT, VISITS = "input", "output", "visits"
# Lengthens the vectors of popular destinations a little, which ranks better.
_POPULARITY_POWER = np.float32(0.15)
# Vectors grow as training goes on. At one fixed length, a classifier's defaults suit any job.
_PLAIN_LENGTH = 2


def published_tables(summary: GraphSummary, node_type: NodeType) -> tuple[str, ...]:
    ranked_for, ranked = summary.roles()
    if node_type in ranked:
        return (OUTPUT,)
    return (INPUT,) if node_type in ranked_for else (INPUT, OUTPUT)


def embeddings_of(summary: GraphSummary, node_type: NodeType, tables: dict[str, Floats]) -> Floats:
    published = published_tables(summary, node_type)
    if published == (OUTPUT,):
        return tables[OUTPUT] * tables[VISITS] ** _POPULARITY_POWER
    if published == (INPUT,):
        return tables[INPUT]
    return _PLAIN_LENGTH * unit_rows(tables[INPUT] + tables[OUTPUT])


class SkipGramWarmStart:
    tables = (INPUT, OUTPUT)
    propagates = False

    def __init__(self, config: Config, summary: GraphSummary, visits: Callable[[], Floats]) -> None:
        self._config, self._summary, self._visits = config, summary, visits

    def published_table(self, node_type: NodeType) -> str:
        return published_tables(self._summary, node_type)[0]

    def inherit(
        self, node_type: NodeType, rows: RowArray, earlier: dict[str, Floats]
    ) -> dict[str, Floats]:
        """The rows give the same embeddings as before, though the visits have changed."""
        published = published_tables(self._summary, node_type)
        if PUBLISHED in earlier:
            vectors = earlier[PUBLISHED]
            tables = dict.fromkeys(published, vectors / np.float32(len(published)))
        else:
            vectors = embeddings_of(self._summary, node_type, earlier)
            tables = {name: earlier[name] for name in self.tables}
        if published == (OUTPUT,):
            visits = self._visits()[rows, None]
            tables[OUTPUT] = vectors / np.where(visits > 0, visits, 1) ** _POPULARITY_POWER
        return tables

    def shortened(self, lease: pb.Lease, share: float, earlier: Manifest | None) -> PhaseResult:
        has_length = self._config.walk_times or self._config.epochs
        return PhaseResult(notes="", total=0 if has_length else math.ceil(share * lease.total))
