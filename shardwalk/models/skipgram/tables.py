"""Skip-gram's tables, the embeddings that they give, and the way back for a warm start.

Training scores a source's input vector against a destination's output vector. A type that plays
neither role against another type gets the sum of its two, which suits neighbours and labels.
"""

from collections.abc import Callable

import numpy as np

from shardwalk.arrays import Floats, RowArray, inverse_lengths
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.formats.job import TableSpec
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.warm_start import PUBLISHED, WarmStartPolicy

INPUT, OUTPUT, VISITS = "input", "output", "visits"
# Popular destinations get slightly longer vectors, which puts back what negative sampling removes.
_POPULARITY_POWER = np.float32(0.15)
# Vectors grow as training goes on. At one fixed length, a classifier's defaults suit any job.
_PLAIN_LENGTH = 2
# Training adds up from night to night, so each warm start shrinks the rows by this share.
_SHRINKAGE, _USUAL_RATE = 0.25, 0.025


def table_specs(config: Config) -> list[TableSpec]:
    """Declare each node's input vector, output vector and visit rate."""
    columns = config.embed_size
    return [
        TableSpec(INPUT, columns, init_scale=1 / columns, padded=True),
        TableSpec(OUTPUT, columns, padded=True),
        TableSpec(VISITS, 1),
    ]


def published_tables(summary: GraphSummary, node_type: NodeType) -> tuple[str, ...]:
    """Name the tables that a type's embeddings are made from."""
    ranked_for, ranked = summary.roles()
    if node_type in ranked:
        return (OUTPUT,)
    return (INPUT,) if node_type in ranked_for else (INPUT, OUTPUT)


def embeddings_of(summary: GraphSummary, node_type: NodeType, tables: dict[str, Floats]) -> Floats:
    """Turn some rows of one type into its embeddings."""
    published = published_tables(summary, node_type)
    if published == (OUTPUT,):
        return tables[OUTPUT] * tables[VISITS] ** _POPULARITY_POWER
    if published == (INPUT,):
        return tables[INPUT]
    sums = tables[INPUT] + tables[OUTPUT]
    sums *= _PLAIN_LENGTH * inverse_lengths(sums)[:, None]
    return sums


class SkipGramWarmStart(WarmStartPolicy):
    """Starts both tables so that they give the earlier embeddings under today's visit rates."""

    def __init__(self, config: Config, summary: GraphSummary, visits: Callable[[], Floats]) -> None:
        super().__init__(INPUT, has_fixed_length=bool(config.walk_times or config.epochs))
        self.tables = (INPUT, OUTPUT)
        self.shrinkage = _SHRINKAGE * min(1, (config.lr or _USUAL_RATE) / _USUAL_RATE)
        self._summary, self._visits = summary, visits

    def published_table(self, node_type: NodeType) -> str:
        return published_tables(self._summary, node_type)[0]

    def init_from(
        self, node_type: NodeType, rows: RowArray, earlier: dict[str, Floats]
    ) -> dict[str, Floats]:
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
