"""Seeded user-item graphs of any size, with skew, planted communities and scattered 64-bit ids.

    python benchmarks/generator.py edges.tsv --edges 10M --nodes 1M

Edges are drawn one by one, so some repeat, and in a sparse graph some nodes get none.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import EdgeBatch
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool, chunks
from shardwalk.units import parse_count

Numbers = NDArray[np.uint64]

BATCH_EDGES = 1 << 15
FIRST_SHORT_ID = 10_000_000
# Any odd multiplier permutes the 64-bit integers, so an id can be turned back into its number.
_SCATTER = 0x9E3779B97F4A7C15
_GATHER = pow(_SCATTER, -1, 1 << 64)
_QUADS = np.frombuffer(b"".join(b"%04d" % n for n in range(10_000)), np.uint32)
_POWERS = np.array([10**n for n in range(1, 20)], np.uint64)


@dataclass(frozen=True)
class Shop:
    """An EdgeSource. Node number n is in community n % communities, and low numbers are hubs."""

    edges: int
    users: int
    items: int
    communities: int = 20
    loyalty: float = 0.9
    """The chance that an edge is made to stay within its user's community."""
    user_skew: float = 1.5
    item_skew: float = 3.0
    """Popularity falls as rank ** (1 / skew - 1), so 1 is uniform."""
    weighted: bool = False
    left_out = 0
    timed = False
    seed: int = 0

    @classmethod
    def of(cls, edges: int, nodes: int, **others: Any) -> Self:
        """Four users to an item."""
        return cls(edges, nodes - nodes // 5, nodes // 5, **others)

    @property
    def size(self) -> int:
        return self.edges

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        return ((len(span), partial(self.batch, span)) for span in self.chunks())

    def chunks(self) -> Iterator[range]:
        return chunks(0, self.edges, BATCH_EDGES)

    def draw(self, span: range) -> tuple[Numbers, Numbers, NDArray[np.float32]]:
        """One of chunks() as user ids, item ids and weights. It depends on no other span."""
        users, items, weights = self.numbers(span)
        return id_of(users.astype(np.uint64)), id_of(items.astype(np.uint64)), weights

    def numbers(
        self, span: range
    ) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
        """The same edges, with the nodes' numbers in place of their ids."""
        rng = np.random.Generator(np.random.SFC64([self.seed, span.start]))
        user, item, stay = rng.random((3, len(span)), np.float32)
        # float32 has 24 bits, so the place in a community and the community are drawn apart.
        home, away = rng.integers(0, self.communities, (2, len(span)), np.uint16)
        away = np.where(stay < self.loyalty, home, away)
        users = self._nodes(user, self.user_skew, self.users, home)
        items = self._nodes(item, self.item_skew, self.items, away)
        return users, items, rng.integers(1, 6, len(span) * self.weighted).astype(np.float32)

    def community(self, ids: Numbers) -> NDArray[np.int64]:
        return (number_of(ids) % np.uint64(self.communities)).astype(np.int64)

    def write(self, path: Path) -> Path:
        with path.open("wb") as file, Pool(allowed_cores()) as pool:
            file.writelines(pool.stream(self._lines, self.chunks()))
        return path

    def _nodes(
        self, uniform: NDArray[np.float32], skew: float, nodes: int, community: NDArray[np.uint16]
    ) -> NDArray[np.int32]:
        places = nodes // self.communities
        place = np.minimum((uniform**skew * places).astype(np.int32), places - 1)
        return place * self.communities + community

    def batch(self, span: range) -> EdgeBatch:
        batch = EdgeBatch()
        batch.add_numbers(*self.draw(span))
        return batch

    def _lines(self, span: range) -> bytes:
        users, items, weights = self.draw(span)
        tab = np.full((len(span), 1), ord("\t"), np.uint8)
        columns = [_digits(users), tab, _digits(items)]
        if self.weighted:
            columns += [tab, weights.astype(np.uint8)[:, None] + ord("0")]
        return np.hstack([*columns, np.full_like(tab, ord("\n"))]).tobytes().replace(b"\0", b"")


def id_of(numbers: Numbers) -> Numbers:
    return (numbers + np.uint64(1)) * np.uint64(_SCATTER)


def number_of(ids: Numbers) -> Numbers:
    return ids * np.uint64(_GATHER) - np.uint64(1)


def short_lines(users: NDArray[np.int32], items: NDArray[np.int32]) -> bytes:
    """Lines of 18 bytes, in which a node's id is its number plus FIRST_SHORT_ID."""
    lines = np.empty(len(users), "u4,u4,S1,u4,u4,S1")
    for numbers, fields in ((users, ("f0", "f1")), (items, ("f3", "f4"))):
        high = numbers // 10_000
        lines[fields[0]] = _QUADS.take(high + FIRST_SHORT_ID // 10_000)
        lines[fields[1]] = _QUADS.take(numbers - high * 10_000)
    lines["f2"], lines["f5"] = b"\t", b"\n"
    return lines.tobytes()


def _digits(numbers: Numbers) -> NDArray[np.uint8]:
    """Twenty characters for each, with zero bytes in place of leading zeros."""
    quads, rest = np.empty((len(numbers), 5), np.uint32), numbers
    for column in range(4, -1, -1):
        higher = rest // np.uint64(10_000)
        quads[:, column] = _QUADS[(rest - higher * np.uint64(10_000)).view(np.int64)]
        rest = higher
    digits = quads.view(np.uint8)
    for column, power in enumerate(_POWERS[::-1]):
        short = numbers < power
        if not short.any():
            break
        digits[:, column] *= ~short
    return digits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--edges", type=parse_count, required=True)
    parser.add_argument("--nodes", type=parse_count, required=True)
    parser.add_argument("--communities", type=int, default=Shop.communities)
    parser.add_argument("--weighted", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    flags = vars(parser.parse_args())
    path = flags.pop("path")
    Shop.of(**flags).write(path)
