"""Finds the nodes nearest to a few, among vectors that come a piece at a time."""

from shardwalk.arrays import inverse_lengths, unit_rows
from shardwalk.formats.embeddings import Vectors
from shardwalk.serving.ranking import search
from shardwalk.serving.results import Neighbour, RankedLists


class Nearest:
    """Within a type it ranks by cosine, and across types by dot product, as training does."""

    def __init__(self, queries: Vectors, k: int) -> None:
        self.queries, self._k = queries, k
        self.lists: list[list[Neighbour]] = [[] for _ in range(len(queries.ids))]

    def look_at(self, piece: Vectors) -> None:
        alike = piece.node_type == self.queries.node_type
        queries = unit_rows(self.queries.values) if alike else self.queries.values
        scales = inverse_lengths(piece.values) if alike else None
        best, scores = search(queries, piece.values, self._k + 1, scales=scales)
        found = RankedLists.of(piece.node_type, piece.ids, best, scores, self.queries.ids)
        for kept, ranked in zip(self.lists, found, strict=True):
            kept += [one for one in ranked if not (alike and one.id == ranked.query)]
            kept[:] = sorted(kept, key=lambda one: (-one.score, one.id))[: self._k]
