"""The lists that `recommend`, `similar` and `explain` return."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.ids import Ids


class Neighbour(msgspec.Struct, frozen=True):
    """One node of a ranked list."""

    type: str
    id: str
    score: float
    name: str | None = None


class RankedList(list[Neighbour]):
    """One query's nodes, the best first."""

    def __init__(
        self, nodes: Iterable[Neighbour] = (), query: str | None = None, is_popular: bool = False
    ) -> None:
        super().__init__(nodes)
        self.query = query
        self.is_popular = is_popular
        """Whether nothing was known of the query, so that these are the most popular items."""

    def to_frame(self) -> Any:
        return RankedLists([self]).to_frame()


class RankedLists(list[RankedList]):
    """A list for each query of a batch."""

    @staticmethod
    def of(
        node_type: str, ids: Ids, best: RowArray, scores: Floats, queries: Iterable[str | None]
    ) -> "RankedLists":
        """Takes the rows and scores that `search` found among `ids`."""
        is_real = best != NO_ROW
        found = zip(ids.take(best[is_real]), scores[is_real].tolist(), strict=True)
        nodes = [Neighbour(node_type, name, score) for name, score in found]
        ends = np.cumsum([0, *is_real.sum(axis=1)]).tolist()
        return RankedLists(
            RankedList(nodes[ends[at] : ends[at + 1]], query) for at, query in enumerate(queries)
        )

    def to_frame(self) -> Any:
        """Returns a pandas frame with a row for each node of each list."""
        import pandas as pd

        rows = [
            (ranked.query, rank, one.type, one.id, one.score, ranked.is_popular)
            for ranked in self
            for rank, one in enumerate(ranked, 1)
        ]
        return pd.DataFrame(rows, columns=["query", "rank", "type", "id", "score", "is_popular"])
