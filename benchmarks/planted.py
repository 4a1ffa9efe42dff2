"""A generated log on disk, with further edges held out, and the scores of vectors against them."""

from pathlib import Path

import numpy as np
from generator import BATCH_EDGES, FIRST_SHORT_ID, Shop, short_lines
from numpy.typing import NDArray

from shardwalk.arrays import Floats, unit_rows
from shardwalk.csr import Csr
from shardwalk.formats.embeddings import read_vectors
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool, chunks
from shardwalk.serving.ranking import score_lists, search

K, QUERIES, JUDGED = 20, 10_000, 4000
_HELD_PER_USER = 10
_SPAN_EDGES = 4 * BATCH_EDGES
Pairs = tuple[NDArray[np.int32], NDArray[np.int32]]


class PlantedLog:
    """Tables have a row for each node's number, and zeros for a node that has no edge."""

    def __init__(self, shop: Shop, path: Path) -> None:
        """Write the log, and keep the edges of some random users."""
        self.shop = shop
        self._is_query = np.zeros(shop.users, bool)
        self._is_query[np.random.default_rng(0).permutation(shop.users)[:QUERIES]] = True

        def lines(span: range) -> tuple[bytes, Pairs]:
            users, items, _ = shop.numbers(span)
            return short_lines(users, items), self._of_queries(users, items)

        def later(span: range) -> Pairs:
            return self._of_queries(*shop.numbers(span)[:2])

        end = shop.edges + _HELD_PER_USER * shop.users
        with path.open("wb") as file, Pool(allowed_cores()) as pool:
            kept = []
            for text, pairs in pool.stream(lines, chunks(0, shop.edges, _SPAN_EDGES)):
                file.write(text)
                kept.append(pairs)
            users, items = np.hstack(list(pool.stream(later, chunks(shop.edges, end, _SPAN_EDGES))))
        seen = Csr.of_pairs(*np.hstack(kept), shop.users)
        is_new = ~seen.holds(users, items) & (seen.sizes > 0)[users]
        held = Csr.of_pairs(users[is_new], items[is_new], shop.users)
        self.queries = np.flatnonzero(held.sizes)
        self.seen, self.held = seen.take(self.queries), held.take(self.queries)

    def _of_queries(self, users: NDArray[np.int32], items: NDArray[np.int32]) -> Pairs:
        kept = np.flatnonzero(self._is_query.take(users))
        return users[kept], items[kept]

    def pairs(self) -> NDArray[np.int32]:
        """Draw the log's edges again, as a row of users and a row of items."""
        spans = chunks(0, self.shop.edges, _SPAN_EDGES)
        return np.hstack([self.shop.numbers(span)[:2] for span in spans])

    def tables(self, output: Path) -> tuple[Floats, Floats]:
        """Read a job's users and items."""

        def table(name: str, count: int) -> Floats:
            vectors = read_vectors(output, name)
            values = np.zeros((count, vectors.values.shape[1]), np.float32)
            values[vectors.ids.text.view("S8").astype(np.int64) - FIRST_SHORT_ID] = vectors.values
            return values

        return table("user", self.shop.users), table("item", self.shop.items)

    def recall(self, queries: Floats, items: Floats) -> float:
        """Score a vector for each of `self.queries`."""
        return score_lists(search(queries, items, K, self.seen)[0], self.held).recall

    def best_recall(self) -> float:
        """Score the generator's own rule: the most popular items of the user's group."""
        groups = self.shop.communities
        length = min(K + self.seen.sizes.max(), self.shop.items // groups)
        lists = (self.queries % groups)[:, None] + groups * np.arange(length)
        is_seen = self.seen.holds(np.arange(len(lists))[:, None], lists)
        best = np.take_along_axis(lists, np.argsort(is_seen, axis=1, kind="stable")[:, :K], 1)
        return score_lists(best.astype(np.uint32), self.held).recall

    def groups_found(self, table: Floats) -> float:
        """Return how often a random node's nearest other node is of its own group."""
        nodes = np.random.default_rng(0).permutation(np.flatnonzero(table.any(axis=1)))[:JUDGED]
        nearest = search(unit_rows(table[nodes]), unit_rows(table), 2)[0]
        others = np.where(nearest[:, 0] == nodes, nearest[:, 1], nearest[:, 0])
        return float(np.mean((others - nodes) % self.shop.communities == 0))
