"""Chooses how many of each node's visits are dropped from the walks before they are cut."""

import numpy as np

from shardwalk.arrays import Floats, pack
from shardwalk.formats.summary import GraphSummary

# As in word2vec, a node with a share f of the visits is kept with the chance sqrt(threshold / f).
_THRESHOLD = 2.5e-5
# In a tiny graph every node has a large share, so the threshold stays near the mean.
_MIN_VISIT_RATE = 0.25


def keep_chances(summary: GraphSummary, visits: Floats) -> bytes:
    """Return PairsRequest.keep_chances. Where one type ranks another, popularity is kept whole."""
    if any(summary.roles()):
        return b""
    threshold = np.float32(max(_MIN_VISIT_RATE, _THRESHOLD * summary.nodes))
    chances = np.sqrt(threshold / np.maximum(visits, threshold))
    return pack((np.ceil(256 * chances) - 1).astype(np.uint8))
