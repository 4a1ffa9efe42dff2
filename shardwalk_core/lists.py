"""Neighbour lists in plain arrays: a sparse matrix in CSR form."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk_core.arrays import Floats, RowArray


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
        keys = owners.astype(np.uint64) << np.uint64(32) | members.astype(np.uint64)
        keys.sort()
        keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
        sizes = np.bincount((keys >> np.uint64(32)).astype(np.intp), minlength=count)
        return Lists.of_sizes(sizes, keys.astype(np.uint32))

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
