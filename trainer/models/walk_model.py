"""deepwalk, node2vec and metapath2vec: skip-gram over walks that differ only in their plan."""

from collections.abc import Iterator

import numpy as np

from shardwalk_core.checkpoint import Checkpoint
from shardwalk_core.embeddings import Vectors
from shardwalk_core.parallel import Pool
from shardwalk_core.ranking import unit_rows
from trainer.carousel import INPUT, OUTPUT
from trainer.skipgram import VISITS, SkipGramStep
from trainer.step import GraphOpener, Model


def export(checkpoint: Checkpoint, _: GraphOpener, pool: Pool) -> Iterator[Vectors]:
    for rows in checkpoint:
        walked = np.flatnonzero(rows.tables[VISITS])
        values = unit_rows(rows.tables[INPUT] + rows.tables[OUTPUT])
        yield Vectors(rows.part.node_type, rows.ids.take(walked), values[walked])


MODEL = Model(SkipGramStep, export)
