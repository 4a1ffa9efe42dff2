"""Holds lists of node ids as packed text, and finds ids in them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray, unpack


@dataclass(frozen=True)
class Ids:
    """A list of ids. Id i is the UTF-8 in text[offsets[i]:offsets[i + 1]], and offsets[0] is 0."""

    text: NDArray[np.uint8]
    offsets: NDArray[np.uint64]

    @staticmethod
    def of(ids: Iterable[str]) -> "Ids":
        encoded = [one.encode() for one in ids]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.uint64)
        return Ids(unpack(b"".join(encoded), np.uint8), offsets)

    @staticmethod
    def unpack(text: bytes, offsets: bytes) -> "Ids":
        ids = Ids(unpack(text, np.uint8), unpack(offsets, np.uint64))
        ends = ids.offsets
        if not len(ends) or ends[0] or ends[-1] != len(text) or (ends[1:] < ends[:-1]).any():
            raise ValueError("the id offsets do not fit the text")
        return ids

    @staticmethod
    def join(pieces: Sequence["Ids"]) -> "Ids":
        starts = np.cumsum([0, *(len(piece.text) for piece in pieces)], dtype=np.uint64)
        ends = [piece.offsets[1:] + start for piece, start in zip(pieces, starts, strict=False)]
        text = np.concatenate([np.empty(0, np.uint8), *(piece.text for piece in pieces)])
        return Ids(text, np.concatenate([starts[:1], *ends]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[str]:
        text = self.text.tobytes()
        return (text[begin:end].decode() for begin, end in pairwise(self.offsets.tolist()))

    def slice(self, begin: int, end: int) -> "Ids":
        offsets = self.offsets[begin : end + 1]
        return Ids(self.text[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, positions: NDArray[np.integer]) -> "Ids":
        return Ids(*_native.take_ids(self.text, self.offsets, positions.astype(np.uint32)))

    def positions_of(self, wanted: "Ids") -> RowArray:
        """Returns the position of each wanted id in this list, or NO_ROW."""
        return IdIndex(self).positions_of(wanted)

    def distinct(self) -> tuple["Ids", RowArray]:
        """Returns the distinct ids in order of first appearance, and each id's index among them."""
        places = _native.IdTable().add_ids(self.text, self.offsets)
        return self.take(np.unique(places, return_index=True)[1]), places

    def beside(self, others: "Ids", mark: str = "\t") -> "Ids":
        """Joins each id to the other list's id at the same position, with `mark` between."""
        count = len(self)
        order = np.stack(
            [np.arange(count), np.full(count, count), count + 1 + np.arange(count)], axis=1
        )
        mixed = Ids.join([self, Ids.of([mark]), others]).take(order.ravel())
        return Ids(mixed.text, mixed.offsets[::3].copy())

    def at(self, position: int) -> str:
        return self.text[self.offsets[position] : self.offsets[position + 1]].tobytes().decode()

    def lines(self) -> bytes:
        return np.insert(self.text, self.offsets[1:].astype(np.intp), ord("\n")).tobytes()


class IdIndex:
    """A hash index of distinct ids, for repeated look-ups in one list."""

    def __init__(self, ids: Ids) -> None:
        self._table = _native.IdTable()
        self._table.add_ids(ids.text, ids.offsets)
        if len(self._table) != len(ids):
            raise ValueError("an id is listed twice")

    def positions_of(self, wanted: Ids) -> RowArray:
        return self._table.find(wanted.text, wanted.offsets)
