"""Holds out some edges of the first few sources of each relation, for validation.

Rows are in hash order, so those sources are a random sample. Whether an edge is held out follows
from its two rows alone, so every worker agrees without being told.
"""

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import RowArray
from shardwalk.config.schema import Relation
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.seeds import derive_seed, pick_pairs

HELD_SHARE = 0.15
MAX_SOURCES = 4000
MAX_EDGES = 250_000
# Fewer held-out edges than this say too little to steer by.
_MIN_HELD = 200


class ValidationSplit:
    """Tells which edges are held out. A relation with too few edges holds none out."""

    def __init__(self, summary: GraphSummary, seed: int, holds_out: bool = True) -> None:
        self._summary, self._seed = summary, seed
        self.sources: dict[Relation, int] = {}
        """How many sources of each relation hold edges out."""
        for counted in summary.relations if holds_out else ():
            available = summary.type(counted.relation.source).count
            degree = counted.edges / available
            count = max(1, int(min(available * 0.6, MAX_SOURCES, MAX_EDGES / degree)))
            if count * degree * HELD_SHARE >= _MIN_HELD:
                self.sources[counted.relation] = count

    def is_held(
        self, direction: Relation, sources: RowArray, targets: RowArray
    ) -> NDArray[np.bool_]:
        """Flag the edges that are held out. An edge is held out in both of its directions."""
        forwards = self._is_held_as(direction, sources, targets)
        return forwards | self._is_held_as(direction.reversed, targets, sources)

    def _is_held_as(
        self, relation: Relation, sources: RowArray, targets: RowArray
    ) -> NDArray[np.bool_]:
        if relation not in self.sources:
            return np.zeros(len(sources), bool)
        held = sources < self._summary.type(relation.source).first + self.sources[relation]
        asked = np.flatnonzero(held)
        seed = derive_seed(self._seed, self._summary.direction_number(relation))
        held[asked] = pick_pairs(sources[asked], targets[asked], seed, HELD_SHARE)
        return held
