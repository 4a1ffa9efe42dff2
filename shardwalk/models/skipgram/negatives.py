"""Chooses how skip-gram draws its negatives."""

import threading

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.walk_service import native_grid
from shardwalk.rpc.graph_pb2 import PairGrid

DEFAULT_NEGATIVES = 5
# This is below word2vec's 0.75, so that scores keep more of a node's popularity.
NEGATIVE_POWER = 0.4


class Samplers:
    """Makes the sampler of negatives for each output partition of one grid, when it is needed."""

    def __init__(self, summary: GraphSummary, visits: Floats, grid: PairGrid) -> None:
        self.grid = grid
        self._weights = visits ** np.float32(NEGATIVE_POWER)
        for of_type in summary.types:
            weights = self._weights[of_type.first : of_type.rows.stop]
            weights /= np.float32(weights.sum(dtype=np.float64) or 1)
        self._made: dict[int, _native.NegativeSampler] = {}
        self._lock = threading.Lock()

    def __getitem__(self, partition: int) -> _native.NegativeSampler:
        with self._lock:
            if partition not in self._made:
                grid = native_grid(self.grid)
                self._made[partition] = _native.NegativeSampler(self._weights, grid, partition)
            return self._made[partition]
