"""A gradient model's tables. Nodes, feature values and dense weights are all rows of these."""

import math

from shardwalk.config.settings import Config
from shardwalk.formats.job import TableSpec, moments_of

EMBEDDING = "embedding"
BEST = "best"
"""A copy of `EMBEDDING` from the epoch with the best validation score."""
# Uniform values within this bound have a standard deviation of 0.1.
_INIT_SCALE = 0.1 * math.sqrt(3)


def table_specs(config: Config) -> list[TableSpec]:
    """Declare the embeddings, Adam's two moments and the best embeddings so far."""
    others = [TableSpec(name, config.embed_size) for name in (*moments_of(EMBEDDING), BEST)]
    return [TableSpec(EMBEDDING, config.embed_size, init_scale=_INIT_SCALE), *others]
