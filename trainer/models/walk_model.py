"""deepwalk, node2vec and metapath2vec: skip-gram over walks that differ only in their plan."""

from collections.abc import Iterator

import numpy as np

from shardwalk_core.checkpoint import Checkpoint
from shardwalk_core.embeddings import Vectors
from shardwalk_core.parallel import Pool
from trainer.skipgram import SkipGramStep
from trainer.skipgram_rows import VISITS, embeddings_of
from trainer.step import GraphOpener, Model


def export(checkpoint: Checkpoint, _: GraphOpener, pool: Pool) -> Iterator[Vectors]:
    for rows in checkpoint:
        values = embeddings_of(checkpoint.manifest.job.graph, rows.part.node_type, rows.tables)
        walked = np.flatnonzero(rows.tables[VISITS])
        yield Vectors(rows.part.node_type, rows.ids.take(walked), values[walked])


MODEL = Model(SkipGramStep, export)
