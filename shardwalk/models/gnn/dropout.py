"""Dropout whose choices follow from a step and a row, so that they are the same on any team."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.models.skipgram.walk_loader import derive_seed


@dataclass(frozen=True)
class DropoutRng:
    key: int
    first_row: int = 0

    def lots(self, rows: int, columns: int, purpose: int) -> torch.Tensor:
        """Uniform from 0 to 1."""
        lots = np.empty((rows, columns), np.float32)
        if rows:
            _native.randomise_rows(lots, self.first_row, derive_seed(self.key, purpose), 0.5)
        return torch.from_numpy(lots).add_(0.5)

    def kept_pairs(self, rows: RowArray, others: RowArray, rate: float) -> NDArray[np.bool_]:
        bits = ((rows + np.uint64(self.first_row)) << np.uint64(32) | others) ^ np.uint64(self.key)
        for _ in range(2):
            bits *= np.uint64(0x9E3779B97F4A7C15)
            bits ^= bits >> np.uint64(29)
        return bits >= np.uint64(rate * 2**64)
