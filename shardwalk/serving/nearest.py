"""The nodes nearest to a few, among vectors that come a piece at a time."""

from collections.abc import Iterable

import msgspec
import numpy as np

from shardwalk.arrays import Floats
from shardwalk.formats.embeddings import Vectors
from shardwalk.serving.ranking import unit_rows


class Neighbour(msgspec.Struct, frozen=True):
    type: str
    id: str
    score: float
    name: str | None = None


class Nearest:
    """Within a type it ranks by cosine, and across types by dot product, as training does."""

    def __init__(self, queries: Vectors, k: int) -> None:
        self.queries, self._k = queries, k
        self.lists: list[list[Neighbour]] = [[] for _ in range(len(queries.ids))]

    def look_at(self, piece: Vectors) -> None:
        alike = piece.node_type == self.queries.node_type
        scores = (unit_rows(self.queries.values) if alike else self.queries.values) @ piece.values.T
        if alike:
            scores /= np.maximum(_lengths(piece.values), np.finfo(np.float32).tiny)
        for own_id, row, best in zip(self.queries.ids, scores, self.lists, strict=True):
            rows = np.argpartition(-row, min(self._k, len(row) - 1))[: self._k + 1]
            found = (Neighbour(piece.node_type, piece.ids.at(at), float(row[at])) for at in rows)
            best += [one for one in found if not (alike and one.id == own_id)]
            best[:] = sorted(best, key=lambda one: (-one.score, one.id))[: self._k]


def nearest(query: Vectors, pieces: Iterable[Vectors], k: int) -> list[Neighbour]:
    search = Nearest(query, k)
    for piece in pieces:
        search.look_at(piece)
    return search.lists[0]


def _lengths(values: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", values, values))
