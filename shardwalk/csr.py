"""Holds adjacency lists in plain arrays, as a sparse matrix in compressed sparse row form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray


@dataclass(frozen=True)
class Csr:
    """A sparse matrix. Row i has entries in the columns indices[offsets[i]:offsets[i + 1]]."""

    offsets: NDArray[np.int64]
    indices: RowArray
    weights: Floats | None = None
    times: NDArray[np.uint16] | None = None
    """Each entry's time, in the compact form that the graph's store keeps."""

    @staticmethod
    def of_sizes(
        sizes: NDArray[np.integer],
        indices: RowArray,
        weights: Floats | None = None,
        times: NDArray[np.uint16] | None = None,
    ) -> "Csr":
        """Build it from the number of entries in each row."""
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        return Csr(offsets, indices, weights, times)

    @staticmethod
    def of_pairs(rows: NDArray[np.integer], indices: NDArray[np.integer], count: int) -> "Csr":
        """Build `count` sorted rows from (row, index) pairs, and drop repeated pairs."""
        keys = _keys(rows, indices)
        keys.sort()
        keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
        sizes = np.bincount((keys >> np.uint64(32)).astype(np.intp), minlength=count)
        return Csr.of_sizes(sizes, keys.astype(np.uint32))

    @staticmethod
    def join(pieces: Sequence["Csr"]) -> "Csr":
        """Stack the pieces' rows."""
        weights = [piece.weights for piece in pieces if piece.weights is not None]
        times = [piece.times for piece in pieces if piece.times is not None]
        return Csr.of_sizes(
            np.concatenate([np.empty(0, np.int64), *(piece.sizes for piece in pieces)]),
            np.concatenate([np.empty(0, np.uint32), *(piece.indices for piece in pieces)]),
            np.concatenate(weights) if weights else None,
            np.concatenate(times) if times else None,
        )

    def with_pairs(self, rows: NDArray[np.integer], indices: RowArray) -> "Csr":
        """Return a sorted copy that also has these pairs. An index of NO_ROW is left out."""
        real = indices != NO_ROW
        return Csr.of_pairs(
            np.append(self.rows, rows[real]), np.append(self.indices, indices[real]), len(self)
        )

    def renumbered(self, numbers: RowArray) -> "Csr":
        """Return a sorted copy with numbers[i] for each index i. NO_ROW drops the entry."""
        indices = numbers[self.indices]
        return Csr.of_pairs(self.rows[indices != NO_ROW], indices[indices != NO_ROW], len(self))

    def holds(self, rows: NDArray[np.integer], indices: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Tell which pairs a sorted matrix has. The arguments are broadcast against each other."""
        keys, asked = _keys(self.rows, self.indices), _keys(rows, indices)
        if not len(keys):
            return np.zeros(asked.shape, bool)
        return keys[np.searchsorted(keys, asked).clip(max=len(keys) - 1)] == asked

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def rows(self) -> RowArray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self), dtype=np.uint32), self.sizes)

    def take(self, wanted: NDArray[np.integer]) -> "Csr":
        """Return the wanted rows, in that order."""
        begins = self.offsets[wanted]
        sizes = self.offsets[wanted + 1] - begins
        places = np.repeat(begins - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        weights = None if self.weights is None else self.weights[places]
        times = None if self.times is None else self.times[places]
        return Csr.of_sizes(sizes, self.indices[places], weights, times)


def _keys(rows: NDArray[np.integer], indices: NDArray[np.integer]) -> NDArray[np.uint64]:
    return rows.astype(np.uint64) << np.uint64(32) | indices.astype(np.uint64)


def empty_lists(count: int) -> Csr:
    return Csr(np.zeros(count + 1, np.int64), np.empty(0, np.uint32))


def merged(lists: Csr) -> Csr:
    """Make one entry of each pair in sorted lists, with its total weight and its latest time."""
    is_first = np.ones(len(lists.indices) + 1, bool)
    np.not_equal(lists.indices[1:], lists.indices[:-1], out=is_first[1:-1])
    is_first[lists.offsets] = True
    if is_first.all():
        return lists
    starts = np.flatnonzero(is_first)
    weights = (
        np.diff(starts).astype(np.float32)
        if lists.weights is None
        else np.add.reduceat(lists.weights, starts[:-1])
    )
    times = None if lists.times is None else np.minimum.reduceat(lists.times, starts[:-1])
    return Csr(np.searchsorted(starts, lists.offsets), lists.indices[starts[:-1]], weights, times)


def sliced(lists: Csr, rows: range) -> Csr:
    """Return consecutive rows, which share the arrays of `lists`."""
    offsets = lists.offsets[rows.start : rows.stop + 1]
    return _picked(lists, offsets - offsets[0], slice(offsets[0], offsets[-1]))


def filtered(lists: Csr, is_kept: NDArray[np.bool_]) -> Csr:
    """Return the same rows with only some of their entries."""
    kept = np.flatnonzero(is_kept)
    return _picked(lists, np.searchsorted(kept, lists.offsets), kept)


def transposed(lists: Csr, columns: int) -> Csr:
    return grouped(lists.indices, lists.rows, lists.weights, columns)


def grouped(rows: RowArray, indices: RowArray, weights: Floats | None, count: int) -> Csr:
    """Group fewer than 2^32 entries by row. Within a row they keep their order."""
    keys = rows.astype(np.uint64) << np.uint64(32) | np.arange(len(rows), dtype=np.uint32)
    keys.sort()
    order = keys.astype(np.uint32)
    sizes = np.bincount(rows, minlength=count)
    return Csr.of_sizes(sizes, indices[order], None if weights is None else weights[order])


def _picked(lists: Csr, offsets: NDArray[np.int64], at: slice | NDArray[np.intp]) -> Csr:
    weights = None if lists.weights is None else lists.weights[at]
    return Csr(
        offsets, lists.indices[at], weights, None if lists.times is None else lists.times[at]
    )
