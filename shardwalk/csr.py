"""Neighbour lists in plain arrays: a sparse matrix in CSR form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray


@dataclass(frozen=True)
class Lists:
    """List i is members[offsets[i]:offsets[i + 1]]."""

    offsets: NDArray[np.int64]
    members: RowArray
    weights: Floats | None = None

    @staticmethod
    def of_sizes(
        sizes: NDArray[np.integer], members: RowArray, weights: Floats | None = None
    ) -> "Lists":
        return Lists(np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]), members, weights)

    @staticmethod
    def of_pairs(owners: NDArray[np.integer], members: NDArray[np.integer], count: int) -> "Lists":
        """Sorted lists, without repeats."""
        keys = _keys(owners, members)
        keys.sort()
        keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
        sizes = np.bincount((keys >> np.uint64(32)).astype(np.intp), minlength=count)
        return Lists.of_sizes(sizes, keys.astype(np.uint32))

    @staticmethod
    def join(pieces: Sequence["Lists"]) -> "Lists":
        weights = [piece.weights for piece in pieces if piece.weights is not None]
        return Lists.of_sizes(
            np.concatenate([np.empty(0, np.int64), *(piece.sizes for piece in pieces)]),
            np.concatenate([np.empty(0, np.uint32), *(piece.members for piece in pieces)]),
            np.concatenate(weights) if weights else None,
        )

    def with_pairs(self, owners: NDArray[np.integer], members: RowArray) -> "Lists":
        """Sorted, and with these too, but for any member that is NO_ROW."""
        real = members != NO_ROW
        return Lists.of_pairs(
            np.append(self.owners, owners[real]), np.append(self.members, members[real]), len(self)
        )

    def renumbered(self, numbers: RowArray) -> "Lists":
        """Sorted, with numbers[m] for each member m, and without those whose number is NO_ROW."""
        members = numbers[self.members]
        return Lists.of_pairs(self.owners[members != NO_ROW], members[members != NO_ROW], len(self))

    def holds(self, owners: NDArray[np.integer], members: NDArray[np.integer]) -> NDArray[np.bool_]:
        """For sorted lists. The arguments are broadcast against each other."""
        keys, asked = _keys(self.owners, self.members), _keys(owners, members)
        if not len(keys):
            return np.zeros(asked.shape, bool)
        return keys[np.searchsorted(keys, asked).clip(max=len(keys) - 1)] == asked

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def owners(self) -> RowArray:
        """For each member, the list that it is in."""
        return np.repeat(np.arange(len(self), dtype=np.uint32), self.sizes)

    def take(self, wanted: NDArray[np.integer]) -> "Lists":
        begins = self.offsets[wanted]
        sizes = self.offsets[wanted + 1] - begins
        places = np.repeat(begins - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        weights = None if self.weights is None else self.weights[places]
        return Lists.of_sizes(sizes, self.members[places], weights)


def _keys(owners: NDArray[np.integer], members: NDArray[np.integer]) -> NDArray[np.uint64]:
    return owners.astype(np.uint64) << np.uint64(32) | members.astype(np.uint64)
