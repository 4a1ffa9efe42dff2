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

# Lengthens the vectors of popular destinations a little, which ranks better.
_POPULARITY_POWER = 0.15
# Vectors grow as training goes on. At one fixed length, a classifier's defaults suit any job.
_PLAIN_LENGTH = 2


def export(checkpoint: Checkpoint, _: GraphOpener, pool: Pool) -> Iterator[Vectors]:
    """Training scores a source's input vector against a destination's output vector.

    A type that plays neither role against another type gets the sum of its two, which serves
    neighbours and labels best.
    """
    ranked_for, ranked = checkpoint.manifest.job.graph.roles()
    for rows in checkpoint:
        inputs, outputs, visits = (rows.tables[name] for name in (INPUT, OUTPUT, VISITS))
        if rows.part.node_type in ranked:
            values = outputs * visits ** np.float32(_POPULARITY_POWER)
        elif rows.part.node_type in ranked_for:
            values = inputs
        else:
            values = _PLAIN_LENGTH * unit_rows(inputs + outputs)
        walked = np.flatnonzero(visits)
        yield Vectors(rows.part.node_type, rows.ids.take(walked), values[walked])


MODEL = Model(SkipGramStep, export)
