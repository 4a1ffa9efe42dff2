"""Finds the ids that an earlier job stored among the nodes of today's graph."""

import numpy as np

from shardwalk._native import NO_ROW
from shardwalk.arrays import RowArray
from shardwalk.data.float_ids import canonical_ids
from shardwalk.ids import IdIndex, Ids


class StoredIdMatcher:
    """Matches stored ids to one type's ids, exactly or as the same whole number.

    Stored files may spell an id `1304.0` where the readers give `1304`. If they have both
    spellings, the exact one must win, so callers apply the matches in the order of the calls.
    """

    def __init__(self, ids: Ids) -> None:
        self._index = IdIndex(ids)
        self._has_exact_match = np.zeros(len(ids), bool)

    def positions_of(self, stored: Ids) -> RowArray:
        """Return each stored id's position among today's ids, or NO_ROW."""
        positions = self._index.positions_of(stored)
        self._has_exact_match[positions[positions != NO_ROW]] = True
        missing = np.flatnonzero(positions == NO_ROW)
        respelt = self._index.positions_of(canonical_ids(stored.take(missing)))
        is_free = respelt != NO_ROW
        is_free[is_free] = ~self._has_exact_match[respelt[is_free]]
        positions[missing[is_free]] = respelt[is_free]
        return positions
