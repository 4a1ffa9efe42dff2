"""Dropout whose choices follow from the step and the row, however workers split the rows."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.models.seeds import derive_seed, pick_pairs


@dataclass(frozen=True)
class DropoutRng:
    """The random numbers of one step, for a worker whose rows start at `first_row`."""

    seed: int
    first_row: int = 0

    def uniform(self, rows: int, columns: int, stream: int) -> torch.Tensor:
        """Draw numbers from 0 to 1. Each use within a step passes its own `stream`."""
        values = np.empty((rows, columns), np.float32)
        if rows:
            _native.randomise_rows(values, self.first_row, derive_seed(self.seed, stream), 0.5)
        return torch.from_numpy(values).add_(0.5)

    def kept_pairs(self, rows: RowArray, others: RowArray, rate: float) -> NDArray[np.bool_]:
        """Drop each pair of a row and another number with probability `rate`."""
        return ~pick_pairs(rows + np.uint64(self.first_row), others, self.seed, rate)
